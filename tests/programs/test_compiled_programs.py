"""Realistic `@njit` programs: our own, and functions from published packages."""

import numpy as np
import pytest

import flattape as ft
from compiled_programs import own, published
from tests.support.checks import close


def slope(f, x, args, i):
    """Extrapolated central differences, at a step that is short of the nearest kink."""
    v = np.eye(len(x))[i] * max(abs(x[i]), 0.1)
    wide, narrow = ((f(x + h * v, *args) - f(x - h * v, *args)) / (2 * h) for h in (2e-6, 1e-6))
    return (4 * narrow - wide) / 3 / v[i]


@pytest.mark.slow
@pytest.mark.parametrize("program", own.PROGRAMS + published.PROGRAMS, ids=lambda p: p.name)
def test_program(program):
    f, x, args = program.f, program.x, program.args
    value, gradient = ft.value_and_grad(f)(x, *args)
    close(value, f(x, *args), rtol=1e-10)
    expected = [slope(f, x, args, i) for i in range(len(x))]
    close(gradient, expected, rtol=1e-5, atol=1e-6 * np.abs(expected).max())
