"""The examples in the manual and in `examples/` run."""

import re
import runpy
from pathlib import Path

import pytest

import flattape as ft

ROOT = Path(__file__).parent.parent
BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
}


@pytest.mark.parametrize("page", BLOCKS)
def test_page(page):
    source = "\n".join(BLOCKS[page])
    assert "assert" in source
    exec(compile(source, page, "exec"), {"__name__": "__main__"})


def test_the_enso_fit_finds_the_known_periods():
    fit = runpy.run_path(str(ROOT / "examples/fit_enso.py"))["fit"]
    assert fit.x[[3, 6]] == pytest.approx([44.3, 26.9], abs=0.3)  # NIST's least-squares values


def test_the_sampler_finds_the_true_coefficients():
    truth, chain = runpy.run_path(str(ROOT / "examples/hmc.py"))["main"]()
    assert (abs(chain.mean(axis=0) - truth) < 2 * chain.std(axis=0)).all()
    assert (chain.std(axis=0) < 0.3).all()


def test_the_standard_errors_cover_the_truth():
    example = runpy.run_path(str(ROOT / "examples/standard_errors.py"))
    estimates, errors = example["main"]()
    assert (abs(estimates - example["TRUTH"]) < 3 * errors).all() and (errors < 0.02).all()


def test_the_constrained_fit_finds_the_pendulum():
    fit = runpy.run_path(str(ROOT / "examples/constrained_fit.py"))["main"]()
    assert fit.success and fit.constr_violation < 1e-8
    assert fit.x[:2] == pytest.approx([9.0, 0.3], rel=0.01)


def test_every_public_name_is_documented():
    manual = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    assert [name for name in ft.__all__ if f"`{name}" not in manual] == []
