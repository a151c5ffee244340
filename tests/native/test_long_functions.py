"""Long functions, such as generated code, are recorded in pieces."""

import math
import random

import numpy as np
import pytest
from numba import njit, typeof

import flattape as ft
from flattape.native.llvm import ir
from flattape.native.rewrite import pieces, rewrite
from flattape.native.twins.twin import Twin
from tests.support import loop_fuzzing
from tests.support.checks import close

X = np.linspace(0.3, 1.1, 5)


def generated(count):
    pick = random.Random(0).randrange
    lines = ["def f(x):"] + [f"    v{i} = x[{i}]" for i in range(5)]
    for i in range(5, count):
        a, b, c, d = (f"v{pick(i)}" for _ in range(4))
        lines.append(f"    v{i} = math.tanh({a} * {b}) + {c} / (1 + {d} ** 2) - math.sin(v{i - 1})")
    lines.append("    return " + " + ".join(f"v{i}" for i in range(count)))
    exec("\n".join(lines), scope := {"math": math})
    return scope["f"]


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setenv("FLATTAPE_CACHE_BYTES", "0")
    monkeypatch.setattr(pieces, "_LONG", 12)
    monkeypatch.setattr(pieces, "_FULL", 8)


@pytest.mark.slow
def test_a_product_of_generated_code(monkeypatch):
    monkeypatch.setattr(rewrite, "_MOST_OPTIMISED", 5)
    f = generated(50)
    close(ft.hvp(njit(f))(X, X), ft.hvp(f)(X, X), rtol=1e-8)


@pytest.mark.slow
def test_no_part_of_a_twin_grows_with_the_function():
    def longest(count):
        text = Twin(njit(generated(count)), (typeof(X),), (4,)).ir.text
        twins = [x for name, x in ir.parse(text).functions.items() if ".twin" in name]
        return max(len(x.basic_blocks) for x in twins)

    assert longest(260) < 1.3 * longest(130)


def winding(x, n):
    a, b, work = x[0], x[1], np.zeros(3)
    for i in range(n):
        a, b = b * math.cos(a), a + x[2] / b  # the values change places
        if a > 0.6 and i % 2:
            continue
        for j in range(len(x)):
            b += 0.1 * x[j] * a
        work[i % 3] += math.exp(-a * b) * x[3] + math.sin(work[0]) * math.tanh(a - x[4])
        if work[2] > 1e3 or i == 7:
            return a * work[1], i
    return a * b + work.sum(), n


def test_loops_and_branches_across_pieces(tiny_pieces):
    ours, theirs = ft.grad(njit(winding), has_aux=True), ft.grad(winding, has_aux=True)
    for n in (0, 1, 5, 20):
        close(ours(X, n)[0], theirs(X, n)[0], rtol=1e-10)
        assert ours(X, n)[1] == min(n, 7)
    with pytest.raises(ZeroDivisionError):
        ours(0 * X, 3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_loops_in_pieces(seed, tiny_pieces):
    loop_fuzzing.check(loop_fuzzing.generate(seed), second_order=seed == 1)
