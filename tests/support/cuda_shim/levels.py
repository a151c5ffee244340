"""What the GPU's tests share: the choice of a level, and small sizes for the workloads."""

import os
import shutil

import pytest

from tests.support.cuda_shim import StandIn

SMALL_ARGUMENTS = {
    "rosenbrock": lambda x: (x[:50],),
    "garch": lambda p, returns: (p, returns[:40]),
    "logistic": lambda w, features, labels: (w, features[:40], labels[:40]),
    "lennard_jones": lambda x: (x[:24],),
    "advection": lambda q, steps: (q[:12], 5),
    "predator_prey": lambda p, steps: (p, 5),
}


def need(level, is_present, what):
    """FLATTAPE_TEST_LEVELS names the levels that must not be skipped."""
    if not is_present:
        is_required = level in os.environ.get("FLATTAPE_TEST_LEVELS", "").split(",")
        (pytest.fail if is_required else pytest.skip)(f"The {level} tests need {what}.")


def install_shim(monkeypatch, **options):
    need("shim", shutil.which("g++"), "g++")
    stand_in = StandIn(**options)
    monkeypatch.setattr("flattape.device.import_module", {"cupy": stand_in}.__getitem__)
    monkeypatch.setattr("flattape.device.modules", {"cupy": stand_in})
    monkeypatch.setattr("flattape.device._warned_lines", set())
    return stand_in
