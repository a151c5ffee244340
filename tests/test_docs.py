"""The examples in the manual and in `examples/` run."""

import re
import runpy
from pathlib import Path

import numpy as np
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


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example in `tmp_path`. Returns what `main` does, and the example's globals."""
    monkeypatch.chdir(tmp_path)

    def run(name, **sizes):
        example = runpy.run_path(str(ROOT / f"examples/{name}.py"))
        result = example["main"](**sizes)
        assert [path.name for path in tmp_path.iterdir()] == [f"{name}.png"]
        assert f"{name}.png" in capsys.readouterr().out
        return result, example

    return run


def test_the_enso_fit_finds_the_known_periods(run):
    fit, _ = run("fit_enso")
    assert fit.x[[3, 6]] == pytest.approx([44.3, 26.9], abs=0.3)  # NIST's least-squares values


@pytest.mark.slow
def test_the_sampler_finds_the_true_coefficients(run):
    (truth, chain), _ = run("hmc")
    assert (abs(chain.mean(axis=0) - truth) < 2 * chain.std(axis=0)).all()
    assert (chain.std(axis=0) < 0.3).all()


def test_the_standard_errors_cover_the_truth(run):
    (estimates, errors), example = run("standard_errors")
    assert (abs(estimates - example["TRUTH"]) < 3 * errors).all() and (errors < 0.02).all()


def test_the_constrained_fit_finds_the_pendulum(run):
    fit, _ = run("constrained_fit")
    assert fit.success and fit.constr_violation < 1e-8
    assert fit.x[:2] == pytest.approx([9.0, 0.3], rel=0.01)


def test_the_plates_conductivity_is_recovered(run):
    (truth, field), _ = run("heat_field", size=15, iterations=40)
    assert np.linalg.norm(field - truth) < 0.15 * np.linalg.norm(truth)


@pytest.mark.slow
def test_the_trial_finds_the_drugs_constants(run):
    (estimates, errors), example = run("drug_trial", size=201)
    assert (abs(estimates - example["TRUTH"]) < 3 * errors).all()
    assert (errors < 0.03 * estimates).all()


def test_the_simulated_greeks_agree_with_the_formula(run):
    (found, errors, exact), _ = run("option_greeks", paths=20_000)
    assert (abs(found - exact) < 4 * errors).all()
    assert (errors < 0.05 * abs(exact).max(axis=0)).all()


def test_every_example_is_listed():
    page = (ROOT / "docs/examples.md").read_text(encoding="utf-8")
    assert [path.name for path in ROOT.glob("examples/*.py") if path.name not in page] == []


def test_every_public_name_is_documented():
    manual = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    assert [name for name in ft.__all__ if f"`{name}" not in manual] == []
