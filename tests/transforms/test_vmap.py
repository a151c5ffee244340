"""`vmap` equals a loop, by itself, on a tape and within `jit`."""

import math

import numpy as np
import optree
import pytest
from hypothesis import given, settings
from numba import njit

import flattape as ft
from tests.programs.test_random_programs import build, programs, seeds
from tests.support.checks import check_replays, entries, same

RNG = np.random.default_rng(0)
XS, ROWS, W = RNG.normal(size=50), RNG.normal(size=(7, 3)), RNG.normal(size=(3, 3))


def looped(f, in_axes=0):
    def function(*args):
        axes = in_axes if type(in_axes) is tuple else (in_axes,) * len(args)
        count = next(x.shape[a] for x, a in zip(args, axes, strict=True) if a is not None)
        pairs = list(zip(args, axes, strict=True))
        results = [
            f(*[x if a is None else np.take(x, i, a) for x, a in pairs]) for i in range(count)
        ]
        return optree.tree_map(lambda *leaves: np.array(leaves), *results)

    return function


def two_branches(x):
    if x > 0:
        return math.sqrt(x) * math.sin(x)
    return 0 if x < -1 else x**3


def newton(a):
    x = 1.0
    while abs(x * x - (1 + a * a)) > 1e-12:
        x = 0.5 * (x + (1 + a * a) / x)
    return x


def layer(W, x):
    return np.sum(np.tanh(W @ x) ** 2) if x[0] > 0 else np.sum(W * x)


CASES = [
    (two_branches, 0, (XS,)),
    (ft.value_and_grad(two_branches), 0, (XS,)),
    (ft.grad(newton), 0, (XS,)),
    (ft.grad(layer, (0, 1)), (None, 0), (W, ROWS)),
    (ft.hessian(layer, 1), (None, 1), (W, ROWS.T)),
    (lambda x, y: {"sum": x + y, "flags": [x > 0, 3], "ones": np.ones(2)}, (0, -1), (ROWS, ROWS.T)),
    (lambda i, x: W[i] * x[i] + [1.0, 2.0, 3.0][i], 0, (np.arange(7) % 3, ROWS)),
    (lambda x: np.linalg.solve(W + np.diag(x), x), 0, (ROWS,)),
    (ft.vmap(two_branches), 0, (ROWS,)),
    (lambda n: n - 2**60, 0, (2**60 + np.arange(3),)),
]


@pytest.mark.parametrize(("f", "in_axes", "args"), CASES)
def test_it_equals_a_loop(f, in_axes, args):
    mapped = ft.vmap(f, in_axes)
    for given_args in (args, [x[::-1].copy() for x in args]):
        same(mapped(*given_args), looped(f, in_axes)(*given_args))


@pytest.mark.parametrize(("f", "in_axes", "args"), CASES[:-1])
def test_it_is_replayed_within_jit(f, in_axes, args):
    jitted = ft.jit(ft.vmap(f, in_axes))
    same(jitted(*args), looped(f, in_axes)(*args))
    same(jitted(*args), looped(f, in_axes)(*args))
    assert (jitted.cache.n_traces, jitted.cache.obstacle) == (1, None)


def test_lanes_regroup_by_branch_and_each_branch_is_traced_once():
    mapped = ft.vmap(ft.grad(two_branches))
    assert entries(two_branches, lambda: mapped(XS)) == 3
    more = np.random.default_rng(1).normal(size=5000)
    assert entries(two_branches, lambda: mapped(more)) == 0
    same(mapped(more)[::50], looped(ft.grad(two_branches))(more[::50]))
    check_replays(ft.vmap(two_branches), (XS,), (-XS,), (abs(XS),))


def test_lanes_that_all_differ_go_one_by_one():
    def f(x):
        return x * int(x)

    mapped, xs = ft.vmap(f), np.arange(300.0)
    same(mapped(xs), xs**2)
    assert mapped.cache.n_traces < 8


@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("transform", [ft.grad, ft.hessian])
def test_derivatives_of_a_vmap(wrap, transform):
    def loss(over):
        return lambda W, rows: np.sum(
            over(lambda x: layer(W, x))(rows) * over(layer, (None, 0))(W, rows)
        )

    same(wrap(transform(loss(ft.vmap), (0, 1)))(W, ROWS), transform(loss(looped), (0, 1))(W, ROWS))


@settings(max_examples=20)
@given(programs, seeds)
def test_random_programs(source, seed):
    f, *_ = build(source, seed)
    points = np.random.default_rng(seed).uniform(-1.5, 1.5, (9, 4))
    same(ft.vmap(ft.grad(f))(points), looped(ft.grad(f))(points), rtol=1e-9, atol=1e-11)


def test_the_lanes_of_a_compiled_function_loop_in_compiled_code():
    f = njit(layer)
    gradient = ft.value_and_grad(f, 1)
    for function in (f, gradient):
        same(ft.vmap(function, (None, 0))(W, ROWS), looped(function, (None, 0))(W, ROWS))
    assert entries(gradient.func, lambda: ft.vmap(gradient, (None, 0))(W, ROWS)) == 0
    total = ft.grad(lambda W: np.sum(ft.vmap(f, (None, 0))(W, ROWS)))
    same(total(W), ft.grad(lambda W: np.sum(looped(layer, (None, 0))(W, ROWS)))(W))


def test_axes_may_be_pytrees_and_keywords_are_mapped():
    def f(p, *, shift):
        return p["w"] @ p["x"] + shift, p["w"].sum()

    found = ft.vmap(f, ({"w": None, "x": 0},), (1, None))({"w": W, "x": ROWS}, shift=XS[:7])
    same(found, (W @ ROWS.T + XS[:7], W.sum()))


def test_no_lanes():
    same(ft.vmap(ft.grad(layer, 1), (None, 0))(W, ROWS[:0]), ROWS[:0])

    def collatz(n):
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1

    with pytest.raises(ft.ArgumentError, match="no lanes"):
        ft.vmap(collatz)(np.arange(0))


def test_each_lane_draws_its_own_numbers():
    rng = np.random.default_rng(5)
    with pytest.warns(ft.ReplayWarning, match="random"):
        found = ft.vmap(lambda x: x + rng.random())(XS)
    same(found, XS + np.random.default_rng(5).random(len(XS)))


def test_a_plan_for_more_lanes_that_does_not_fit_is_done_without():
    mapped = ft.vmap(lambda x: np.tanh(x) * x)
    mapped(XS[:1])
    with ft.config(max_bytes=20_000):
        same(mapped(np.ones(1000)), np.full(1000, np.tanh(1.0)))


def test_an_error_in_one_lane_is_raised():
    with pytest.raises(ValueError, match=r"domain|positive"):
        ft.vmap(math.log)(np.array([1.0, -1.0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ft.vmap(np.add)(XS, ROWS), r"lengths \[7, 50\]"),
        (lambda: ft.vmap(np.sin, None)(XS), "No axis"),
        (lambda: ft.vmap(np.sin, 1)(XS), r"axis 1 for a value of shape \(50,\)"),
        (lambda: ft.vmap(np.add)(XS, 2.0), r"shape \(\)"),
        (lambda: ft.vmap(np.add, (0,))(XS, XS), "2 positional"),
        (lambda: ft.vmap(np.sin, "rows"), "in_axes"),
        (lambda: ft.vmap(np.sin, 0, 3)(XS), "out_axes"),
        (lambda: ft.vmap(np.sin, 0, None)(np.array([1.0, np.nan])), "differs between lanes"),
        (
            lambda: ft.vmap(lambda x: np.ones(2) if x > 0 else x)(XS),
            "different structures or shapes",
        ),
        (lambda: ft.vmap(lambda x: "text")(XS), "cannot stack"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ft.FlattapeError, match=rf"(?s){message}.*{__file__}"):
        call()


def with_own_generator(xs):
    rng = np.random.default_rng(0)
    return ft.vmap(lambda x: x + rng.normal())(xs)


def with_a_running_total(xs):
    total = 0.0

    def add(x):
        nonlocal total
        total += x
        return total

    return ft.vmap(add)(xs)


def with_one_array(xs):
    total = np.zeros(1)
    ft.vmap(lambda x: np.add(total, x, out=total)[0])(xs)
    return total


def with_an_iterator(xs):
    weights = iter(range(len(xs)))
    return ft.vmap(lambda x: x * next(weights))(xs)


@pytest.mark.filterwarnings("ignore::flattape.ReplayWarning")
@pytest.mark.parametrize(
    "f", [with_own_generator, with_a_running_total, with_one_array, with_an_iterator]
)
def test_lanes_that_share_state_take_turns_within_jit_too(f):
    jitted = ft.jit(f)
    for xs in (XS[:4], XS[4:8]):
        same(jitted(xs), f(xs))
