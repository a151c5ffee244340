"""What no import error would report: paths and names in strings, and rules that never register."""

import ast
import os
import pickle
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flattape as ft
from flattape.eager.values import dispatch
from flattape.lifting.bytecode import tables
from flattape.lifting.hooks import calls
from flattape.lifting.substitutes import for_methods
from flattape.native.runtime import requests
from flattape.replay.capture import callees
from flattape.replay.capture.substitutes.table import SUBSTITUTES
from flattape.replay.symbols import symbol

PACKAGE = Path(ft.__file__).parent
TABLES = {
    "eager rules": dispatch.RULES,
    "choosers by callable": calls.BY_CALLABLE,
    "choosers by type": calls.BY_TYPE,
    "choosers by owner": for_methods.BY_OWNER,
    "hooks": tables.HOOKS,
    "shortcuts": tables.SHORTCUTS,
    "symbolic rules": symbol.RULES,
    "symbolic substitutes": SUBSTITUTES,
    "symbolic transforms": callees.TRANSFORMS,
}


def name_of_key(key):
    if isinstance(key, tuple):
        return ".".join(map(name_of_key, key))
    return (key if isinstance(key, str) else key.__name__).replace(" ", "-")


def pinned_keys():
    text = (Path(__file__).parent / "support/rule_keys.txt").read_text(encoding="utf-8")
    return {table: set(keys.split()) for table, keys in re.findall(r"\[(.*)\]([^[]*)", text)}


def run(code, folder, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True)


@pytest.mark.parametrize("table", TABLES)
def test_no_table_has_lost_a_key(table):
    assert pinned_keys()[table] - set(map(name_of_key, TABLES[table])) == set()


def test_importing_flattape_registers_every_rule():
    """No module that is loaded later, or never, has an entry for one of the tables."""
    code = """if True:
        import importlib, pkgutil, flattape
        from tests.test_wiring import TABLES
        before = list(map(len, TABLES.values()))
        for module in pkgutil.walk_packages(flattape.__path__, "flattape."):
            importlib.import_module(module.name)
        print(before == list(map(len, TABLES.values())))
    """
    assert run(code, Path(__file__).parents[1]) == "True\n"


def test_every_request_has_a_handler():
    assert set(requests.handlers) == set(requests.Request)


def test_every_module_that_a_string_names_exists():
    files = [*PACKAGE.rglob("*.py"), *Path(__file__).parent.rglob("*.py")]
    strings = {
        node.value
        for path in files
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    names = {name for text in strings for name in re.findall(r"\bflattape(?:\.\w+)+", text)}
    assert len(names) > 3
    for name in names:
        pkgutil.resolve_name(name)


def test_a_changed_derivative_changes_the_key_of_the_disk_cache(tmp_path):
    """The key covers the whole package, however deep the file that computes it lies."""
    copy = shutil.copytree(PACKAGE, tmp_path / "flattape")
    code = """if True:
        import numba
        from flattape.native.sources import Sources
        print(Sources(numba.njit(lambda: 1.0), ()).key())
    """
    before = run(code, tmp_path)
    assert len(before.strip()) == 64 and run(code, tmp_path) == before
    with open(copy / "ops/phrases.py", "a", encoding="utf-8") as file:
        file.write("# An edit.\n")
    assert run(code, tmp_path) != before


def test_cloudpickle_is_told_from_pickle_however_deep_the_call(tmp_path):
    """Only cloudpickle sends a script's function whole, so only its bytes load in this process."""
    code = """if True:
        import cloudpickle, pickle, flattape as ft
        @ft.grad
        def slope(x):
            return x * x
        @ft.custom_vjp
        def double(x):
            return 2 * x
        assert pickle.loads(pickle.dumps(slope)) is slope
        assert pickle.loads(pickle.dumps(double)) is double
        print(cloudpickle.dumps((slope, double)).hex())
    """
    slope, double = pickle.loads(bytes.fromhex(run(code, tmp_path)))
    assert (slope(3.0), double(4.0)) == (6.0, 8.0)
