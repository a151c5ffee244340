"""The plan cache, the guards on values, and transforms within and around `jit`."""

import bisect
import copy
import functools
import gc
import heapq
import io
import math
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optree
import pytest
from numba import njit
from scipy import interpolate, linalg, sparse, stats

import flattape as ft
from flattape.replay import cache
from tests.support.checks import check_replays, close, entries, same

X, Y = np.array([0.3, -1.2, 2.0]), np.array([1.5, 0.4, -0.7])


def smooth(x):
    return np.sum(np.exp(x[1:] * x[:-1])) + math.sin(x[0]) ** 3


def field(x):
    return np.sin(x[1:]) * x[:-1] + x @ x


def test_a_replay_does_not_enter_the_function():
    g = ft.jit(ft.grad(smooth))
    assert entries(smooth, lambda: g(X)) == 1
    assert entries(smooth, lambda: g(Y)) == 0
    close(g(Y), ft.grad(smooth)(Y))


def test_plans_are_keyed_by_structure_shapes_and_dtypes():
    def f(tree):
        return optree.tree_map(lambda leaf: 2 * leaf, tree)

    kinds = [X, X[:2], X.astype(np.float32), np.arange(3), X > 0, 1.5, np.float64(2), (X, Y)]
    kinds += [[X, Y], {"a": X}, {"b": X}, np.outer(X, Y).T, X[::-1], np.array(2.0), X[:0]]
    check_replays(f, *[(kind,) for kind in kinds], traces=len(kinds))


def test_each_choice_of_differentiated_arguments_has_its_plan():
    f = ft.jit(lambda x, y: np.sum(x * np.sin(y)))
    close(ft.grad(f, 0)(X, Y), np.sin(Y))
    close(ft.grad(f, 1)(X, Y), X * np.cos(Y))
    close(ft.grad(lambda x: 2 * f(x, Y) + f(Y, x))(X), 2 * np.sin(Y) + Y * np.cos(X))


def test_one_array_passed_twice_is_not_taken_for_two():
    check_replays(ft.grad(lambda a, b: np.sum(a * b**2), (0, 1)), (X, X), (X, Y), traces=2)
    check_replays(lambda a, b: a if a is b else a - b, (X, Y), (X, X), traces=2)


def test_results_are_not_overwritten_and_do_not_feed_back():
    for size in (3, 5000):
        g, x = ft.jit(lambda x: (2 * x, 2 * x, x, np.ones(len(x)))), np.arange(float(size))
        first = g(x)
        for array in g(x + 1):
            array[:] = -1
        same(first, (2 * x, 2 * x, x, np.ones(size)))
        same(g(x), first)


def test_the_cache_is_bounded_and_keeps_what_is_used():
    g = ft.jit(lambda x: x + 1)
    for size in range(1, 3 * cache.MOST_PLANS):
        for length in (size, 1, 1):
            g(np.ones(length))
    assert len(g.cache.paths) == cache.MOST_PLANS
    assert g.cache.n_traces == 3 * cache.MOST_PLANS - 1


def test_threads_build_a_plan_once_and_run_it_together():
    g, start = ft.jit(ft.grad(smooth)), threading.Barrier(8)
    points = np.random.default_rng(0).normal(size=(8, 3000))

    def work(x):
        start.wait()
        return [g(x) for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        for x, results in zip(points, pool.map(work, points), strict=True):
            same(results, [ft.grad(smooth)(x)] * 20)
    assert g.cache.n_traces == 1


@pytest.mark.parametrize(
    "options", [{"batching": "fast"}, {"batching": None}, {"optimize": "no"}, {"device": "tpu"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ft.ArgumentError, match=rf"(?s){next(iter(options))}.*{__file__}.*Pass"):
        ft.jit(smooth, **options)


def test_methods_keywords_and_names():
    class Model:
        scale = 2.0

        @ft.jit
        def predict(self, x, *, shift=0.0):
            """Its documentation."""
            return self.scale * x + shift

    close(Model().predict(X, shift=1.0), 2 * X + 1)
    close(Model().predict(x=Y), 2 * Y)
    assert (Model.predict.__name__, Model.predict.__doc__) == ("predict", "Its documentation.")


# Guards on values


def test_plans_for_earlier_branches_are_kept():
    def f(x):
        return x[0] * x[1] if x[0] < x[1] else x[0] ** 3

    check_replays(ft.value_and_grad(f), (X,), (-X,), (Y,), (-Y,), traces=2)


def test_a_loop_count_follows_the_input():
    def halvings(x):
        while x > 1.0:
            x = x / 2
        return sum(x**k for k in range(int(4 * x)))

    check_replays(ft.grad(halvings), (3.1,), (3.2,), (9.0,), (2.1,), traces=3)


def test_a_changed_mask_leads_to_another_plan():
    check_replays(ft.grad(lambda x: np.sum(x[x > 0] ** 2)), (X,), (2 * X,), (Y,), traces=2)
    check_replays(lambda x: np.unique(np.round(x)), (X,), (0 * X,), traces=2)


def relus(x):
    y = x.copy()
    y[y < 0] = 0.0
    scalars = max(x[0], 0) + min(x[1], x[2], 1.0) + abs(x[1]) + (x[0] > 0.5) * x[1]
    arrays = np.maximum(x, 0) + np.where(x > 0, x, 0.1 * x) + np.clip(x, -1, 1) + y
    return scalars + arrays @ np.sort(x) + x.max() + x[np.argmin(x)]


def test_kinks_selections_and_sorts_need_no_new_trace():
    check_replays(ft.value_and_grad(relus), (X,), (Y,), (-X,))


def classifier(weights, tokens, labels):
    scores = weights[tokens].sum(axis=1) + weights[tokens[0, 0], ...] + weights.T[:, tokens[1]].T[0]
    hot, counts = np.zeros(scores.shape), np.zeros(3)
    hot[np.arange(len(labels)), labels] = 1.0
    np.add.at(counts, labels, scores[:, 0])
    counts[labels[0]] += scores[1, 1]
    chosen = scores[np.arange(len(labels)), labels] + np.take(scores[0], labels - 1)
    return np.sum(hot * np.tanh(scores)) + chosen @ (2 * labels - 1) + counts @ counts


def test_a_new_minibatch_needs_no_new_trace():
    rng = np.random.default_rng(0)
    batches = [
        (rng.normal(size=(7, 3)), rng.integers(-7, 7, (5, 2)), rng.integers(0, 3, 5))
        for _ in range(4)
    ]
    g = check_replays(ft.value_and_grad(classifier), *batches)
    with pytest.raises(IndexError):
        g(batches[0][0], batches[0][1] + 20, batches[0][2])


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x: 1 / (x + 1), ZeroDivisionError),
        (lambda x: math.log(x), ValueError),
        (lambda x: 0 * math.exp(-1000 * x), OverflowError),
        (lambda x: np.linalg.cholesky(x * np.eye(2)) is None or x, np.linalg.LinAlgError),
    ],
)
def test_a_replay_raises_what_the_plain_call_would(f, error):
    g = ft.jit(f)
    same(g(2.0), f(2.0))
    with pytest.raises(error):
        g(-1.0)
    same(g(3.0), f(3.0))


def test_a_handled_error_takes_the_plain_calls_way():
    def f(x):
        try:
            return math.sqrt(x)
        except ValueError:
            return -x

    g = ft.jit(ft.grad(f))
    assert [g(x) for x in (4.0, -1.0, 16.0, -2.0)] == [0.25, -1.0, 0.125, -1.0]


def test_floating_point_errors_are_raised_where_they_are_asked_for():
    g = ft.jit(lambda x: np.log(x))
    g(abs(X))
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
        g(X)


@pytest.mark.parametrize("transform", [ft.jit, ft.vmap, lambda f: ft.jit(ft.grad(f))])
def test_floating_point_errors_reach_a_handler_or_a_log(transform):
    g, seen, log = transform(lambda x: np.sum(np.log(x))), [], io.StringIO()
    g(np.array([1.0, 2.0]))
    with np.errstate(divide="call", call=lambda kind, flags: seen.append(kind)):
        g(np.array([0.0, 2.0]))
    with np.errstate(divide="log", call=log):
        g(np.array([0.0, 2.0]))
    assert seen == ["divide by zero"] and "divide by zero" in log.getvalue()


def test_wide_integers_stay_exact():
    g, small = ft.jit(lambda n: n * n + 1), np.array([2, 3])
    for n in (small, small << 28, small):
        same(g(n), n * n + 1)


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x: np.sum(x.astype(np.float32)), ft.LostDerivativeError),
        (lambda x: np.sum(x, dtype="f4"), ft.LostDerivativeError),
        (lambda x: x, ft.NonScalarOutputError),
        (lambda x: np.sum(np.fft.rfft(x).real), ft.NoRuleError),
        (lambda x: np.linalg.eigh(np.eye(3) + 0 * x)[1][0, 0], ft.NoRuleError),
    ],
)
def test_what_a_gradient_refuses_is_refused_under_jit(f, error):
    with pytest.raises(error):
        ft.jit(ft.grad(f))(X)


def test_a_plan_obeys_max_bytes():
    with ft.config(max_bytes=100_000), pytest.raises(ft.TapeMemoryError):
        ft.jit(ft.grad(smooth))(np.ones(100_000))


# Transforms


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x - 0.1 * ft.grad(smooth)(x),
        lambda x: ft.value_and_grad(lambda y: (smooth(y), {"y": y > 0, "n": 3}), has_aux=True)(x),
        lambda x: ft.grad(lambda p: smooth(p["a"]) * p["b"])({"a": x, "b": 2.0}),
        lambda x: ft.grad(lambda y: np.sum(x * y * y))(x),
        lambda x: ft.grad(lambda y: smooth(y * ft.stop_gradient(y)))(x),
        lambda x: ft.grad(smooth)(x.astype(np.float32)),
        lambda x: ft.jvp(field, (x,), (x * x,)),
        lambda x: [ft.vjp(field, x)[1](v) for v in (x[:2], np.ones(2))],
        lambda x: ft.hvp(smooth)(x, np.cos(x)),
        ft.jacobian(field),
        ft.jacobian(lambda x: {"outer": np.outer(x, x), "norm": x @ x}),
        ft.hessian(smooth),
        ft.jacobian(ft.hessian(smooth)),
        ft.grad(lambda x: smooth(x - 0.1 * ft.grad(smooth)(x))),
        ft.hessian(lambda x: np.linalg.slogdet(np.outer(x, x) + np.eye(3))[1]),
    ],
)
def test_transforms_within_are_replayed(f):
    check_replays(f, (X,), (Y,))


def test_a_jitted_function_within_another_is_inlined():
    inner = ft.jit(smooth)
    outer = check_replays(ft.grad(lambda x: smooth(x) * 1.0), (X,))
    same(ft.jit(ft.grad(lambda x: inner(x) * 1.0))(X), outer(X))
    assert inner.cache.n_traces == 0


@pytest.mark.parametrize("transform", [ft.grad, ft.jacobian, ft.hessian])
def test_a_transform_of_a_jitted_function_is_replayed(transform):
    g = transform(ft.jit(smooth))
    same(g(X), transform(smooth)(X))
    assert entries(smooth, lambda: same(g(Y), g(Y))) == 0


def test_a_jitted_function_is_one_block_of_a_tape():
    def around(f):
        return lambda x: smooth(f(np.tanh(x)) * x[0])

    jitted = ft.jit(field)
    for transform in (ft.grad, ft.hessian, lambda f: lambda x: ft.jvp(f, (x,), (Y,))):
        same(transform(around(jitted))(X), transform(around(field))(X))
    assert jitted.cache.n_traces == 1


def test_a_jitted_function_may_close_over_a_traced_value():
    def f(w):
        scaled = ft.jit(lambda x: np.sin(w * x))
        return np.sum(scaled(X) + ft.checkpoint(scaled)(Y))

    close(ft.grad(f)(0.5), np.cos(0.5 * X) @ X + np.cos(0.5 * Y) @ Y)


def test_a_wrapper_of_a_gradient_is_not_taken_for_it():
    gradient = ft.grad(smooth)
    check_replays(functools.wraps(gradient)(lambda x: -gradient(x)), (X,))


# Opaque steps


@njit
def damped(y, rate):
    for i in range(1, len(y)):
        y[i] += rate * math.sin(y[i - 1])
    return y[-1]


@ft.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -1, 1),))
A = sparse.csr_array(np.triu(np.ones((3, 3))))


def with_compiled(x):
    y = np.exp(x)
    return damped(y, x[0]) * np.sum(y * x)


@pytest.mark.parametrize(
    "f",
    [
        with_compiled,
        lambda x: np.sum(clipped(np.exp(x)) ** 2),
        lambda x: np.sum(ft.root(lambda y: y**3 + y - x, np.ones(3))),
        lambda x: ft.odeint(lambda y, t, k: -k * k * y, x, np.array([0, 0.5]), x[0])[-1, 1],
        lambda x: ft.checkpointed_loop(lambda i, s: np.sin(s * x[0]), x, 3).sum(),
        lambda x: ft.stats.norm_logpdf(x, x[0], 2.0),
        lambda x: stats.norm.logpdf(x, x[1]).sum() + stats.norm(x[0], 2.0).cdf(1.0),
        lambda x: (A.T @ x) @ (2 * A @ x),
        lambda x: linalg.expm(np.outer(x, x))[0, 1] + np.cumsum(x) @ x,
    ],
)
def test_opaque_steps_run_between_the_batches(f):
    g = check_replays(ft.value_and_grad(f), (X,), (Y,))
    assert entries(f, lambda: g(X)) == 0
    assert any(work.kind.startswith("opaque") for work in ft.explain(g, X).work)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_callback_takes_effect_once_for_each_call(optimize):
    log = []

    @ft.custom_vjp
    def logged(x):
        log.append("f")
        return 2 * x

    logged.defvjp(lambda x: (logged(x), None), lambda _, g: (log.append("bwd") or 2 * g,))

    def f(x):
        y = logged(x)
        return y[0] if y[0] > y[1] else y[1] ** 2

    g = ft.jit(ft.grad(f), optimize=optimize)
    for count, x in enumerate([X, -X, X, -X], 1):
        g(x)
        assert log == ["f", "bwd"] * count
    assert g.cache.n_traces == 2


def test_a_callback_does_not_run_behind_a_failed_guard():
    seen = set()

    @ft.custom_vjp
    def positive_only(x):
        seen.add(x)
        return x

    g = ft.jit(lambda x: positive_only(x) if x > 0 else x)
    assert [g(1.0), g(-2.0)] == [1.0, -2.0]
    assert seen == {1.0}


def test_a_compiled_function_is_left_as_it_is():
    f = njit(lambda x: np.sum(np.sin(x)))
    check_replays(ft.grad(f), (X,), traces=0)


def test_a_jvp_through_an_opaque_step_keeps_an_infinite_slope():
    f, g = njit(lambda x: np.sqrt(x)), lambda x: np.nansum(np.sqrt(x))
    assert ft.jit(lambda x: ft.jvp(f, (x,), (1.0,))[1])(0.0) == np.inf
    assert ft.jit(lambda x: ft.jvp(g, (x,), (x + 1,))[1])(np.zeros(2)) == np.inf


def test_a_jvp_through_a_rule_that_is_not_linear_is_the_plain_calls():
    def f(x):
        return ft.jvp(lambda y: 5 * clipped(y), (x,), (Y,))[1]

    with pytest.warns(ft.ReplayWarning, match="jvp"):
        same(ft.jit(f)(X), f(X))


def test_a_callback_may_close_over_a_value_of_a_tape():
    state = types.SimpleNamespace(w=1.0)
    g = ft.jit(ft.checkpoint(lambda x: np.sum(state.w * x)))

    def f(w):
        state.w = w
        return g(X)

    assert [f(2.0), ft.grad(f)(2.0), ft.grad(f)(3.0)] == pytest.approx([2.2, 1.1, 1.1])


def test_a_write_behind_a_differentiated_argument_is_refused():
    def f(a, b):
        a[0] *= 2
        return a[0] * b[0]

    with pytest.raises(ft.ArgumentError, match="share"):
        ft.jit(ft.grad(f, 1))(x := X.copy(), x)


def test_an_object_of_scipys_keeps_the_operands_that_it_was_made_from():
    def f(x):
        knots = list(x)
        spline = interpolate.CubicSpline([0, 1, 2], knots)
        knots[0] = 9.0
        return spline(0.5)

    check_replays(f, (X,), (Y,))
    g = ft.jit(lambda x: sparse.csr_array(np.eye(2)))
    g(X).data *= 5
    assert g(X).sum() == 2


def test_the_standard_library_orders_traced_values():
    def f(x):
        heap = [(v * v, i) for i, v in enumerate(x)]
        heapq.heapify(heap)
        piece = bisect.bisect([-1.0, 0.0, 1.0], x[0])
        ramp = np.vectorize(lambda v: v * v if v > 0 else -v)
        return heapq.heappop(heap)[0] * piece + math.dist(x, Y) + ramp(x) @ np.cumprod(x)

    check_replays(ft.value_and_grad(f), (X,), (1.1 * X,), (2 * Y,), traces=2)


def test_a_jitted_function_can_be_copied_and_pickled():
    for g in (ft.jit(smooth, batching="off"), ft.vmap(np.sin), decorated):
        for new in (copy.deepcopy(g), pickle.loads(pickle.dumps(g))):
            same(new(X), g(X))


@ft.jit
def decorated(x):
    return 2 * x


def test_a_trace_lets_go_of_its_arguments_without_the_collector():
    x = np.ones(5000)
    alive = weakref.ref(x)
    gc.disable()
    try:
        g = ft.jit(ft.grad(smooth))
        g(x)
        del x
        assert alive() is None
    finally:
        gc.enable()


@njit
def capped(y):
    return y if y.max() < 1.8 else np.minimum(y, 1.8)


@njit
def with_its_tail(x):
    y = 2 * x
    return y, y[1:]


def through_an_alias(x):
    y = 1.0 * x
    z = capped(y)
    z -= 1
    return y @ z


def through_a_view(x):
    y, tail = with_its_tail(x)
    tail *= 3
    return y @ x


def with_a_scratch_median(x):
    y = x.copy()
    return np.median(y, overwrite_input=True) * y


@pytest.mark.filterwarnings("ignore::flattape.ReplayWarning")
@pytest.mark.parametrize(
    "f",
    [
        through_an_alias,
        ft.grad(through_an_alias),
        through_a_view,
        with_a_scratch_median,
        lambda x: [v is max(values) for values in [list(x)] for v in values],
        lambda x: (x[0] > 0) is np.True_,
        lambda x: np.vectorize(lambda t: max(t, 0))(x),
        lambda x: np.cumsum(np.outer(x, Y).T, 0).ravel("K"),
    ],
)
def test_identities_aliases_and_types_are_the_plain_calls(f):
    g = ft.jit(f)
    for x in (np.sort(X), Y, X):
        same(g(x), f(x))


@njit
def fill(out, x):
    out[:] = np.sin(x)


def test_a_compiled_callee_may_fill_a_work_array():
    def f(x, data):
        out = np.empty(3)
        fill(out, data)
        fill(out, x * out)
        return out @ x

    check_replays(ft.value_and_grad(f), (X, Y), (Y, X))
