"""The source stays easy to find one's way in: small folders that explain themselves, real types."""

import ast
import re
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

import flattape as ft

ROOT = Path(__file__).parents[1]
SOURCE = [path for top in ("flattape", "kernels") for path in (ROOT / top).rglob("*.py")]
FOLDERS = sorted({path.parent for path in SOURCE})


def test_no_folder_has_more_than_20_files():
    folders = {*FOLDERS, *(path.parent for path in (ROOT / "tests").rglob("*.py"))}
    assert [folder for folder in folders if len(list(folder.glob("*.py"))) > 20] == []


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: str(folder.relative_to(ROOT)))
def test_a_folder_says_where_to_start(folder):
    text = " ".join(ast.get_docstring(ast.parse((folder / "__init__.py").read_bytes())).split())
    first = re.search(r"[Ss]tart with [^`]*`([\w.]+?)(\.cu)?`", text)[1].split(".")
    places = [base.joinpath(*first) for base in (folder, ROOT, ROOT / "kernels")]
    assert any(place.is_dir() or any(place.parent.glob(f"{place.name}.*")) for place in places)


def test_each_package_has_a_contract_of_layers():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    contracts = settings["tool"]["importlinter"]["contracts"]
    containers = {name for contract in contracts for name in contract.get("containers", ())}
    packages = {f"flattape.{path.parent.name}" for path in ROOT.glob("flattape/*/__init__.py")}
    assert containers == {"flattape", *packages}


def test_few_annotations_are_a_bare_any():
    nodes = [node for path in SOURCE for node in ast.walk(ast.parse(path.read_bytes()))]
    found = [getattr(node, field, None) for node in nodes for field in ("annotation", "returns")]
    annotations = [ast.unparse(annotation) for annotation in found if annotation is not None]
    assert annotations.count("Any") <= 0.15 * len(annotations)


def test_the_version_is_the_installed_one():
    assert ft.__version__ == metadata.version("flattape")
