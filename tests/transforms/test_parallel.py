"""`parallel_sum` on threads and process pools, threads across lanes, and pickling."""

import copy
import multiprocessing
import pickle
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pytest
from numba import njit

import flattape as ft
from flattape import threads
from flattape.transforms.batches import compiled_lanes, planned_lanes
from flattape.transforms.sweep import directions
from tests.support import sharded
from tests.support.checks import close, same
from tests.support.sharded import POINT, by_hand, compiled, draws, in_python, total

SHARDS = [draws(seed, size) for seed, size in enumerate([5, 400, 1, 0, 37, 90])]
both = pytest.mark.parametrize("f", [in_python, compiled], ids=["eager", "native"])


@both
@pytest.mark.parametrize("shards", [SHARDS, SHARDS[:1]], ids=["uneven", "one"])
def test_derivatives(f, shards):
    value, gradient, hessian = by_hand(shards, POINT)
    v = np.array([0.7, -1.1])
    close(total(POINT, f, shards), value)
    same(ft.value_and_grad(total)(POINT, f, shards), (float(value), gradient))
    close(ft.jvp(lambda p: total(p, f, shards), (POINT,), (v,))[1], gradient @ v)
    close(ft.hessian(total)(POINT, f, shards), hessian)
    close(ft.hvp(total)(POINT, v, f, shards), hessian @ v)
    close(ft.hessian(total, sparse=True)(POINT, f, shards).toarray(), hessian)


def test_third_derivative():
    third = ft.grad(ft.grad(ft.grad(lambda x: ft.parallel_sum(lambda k, x: x**k, [3, 4, 5], x))))
    close(third(2.0), 6 + 24 * 2.0 + 60 * 4.0)


def test_no_shards():
    same(ft.value_and_grad(total)(POINT, in_python, []), (0.0, np.zeros(2)))


def test_shards_may_come_from_a_generator_or_an_array():
    rows = draws(0, (4, 6))
    for shards in (rows, (row for row in rows)):
        close(ft.grad(total)(POINT, in_python, shards), by_hand(rows, POINT)[1])


def test_the_tape_gets_one_node():
    with ft.Tape() as tape:
        p = tape.var(POINT)
        nodes, edges = tape.n_nodes, tape.n_edges
        tape.backward(total(p, compiled, SHARDS))
    assert (tape.n_nodes - nodes, tape.n_edges - edges, tape.n_blocks) == (1, 2, 0)
    close(tape.adjoint(p), by_hand(SHARDS, POINT)[1])


def test_no_digit_depends_on_the_workers():
    def slow_at_first(shard, p):
        time.sleep(0.01 * (shard[0] < 3))
        return np.sin(shard[1] * p).sum() * 10.0 ** (shard[0] % 7)

    shards, found = list(enumerate(draws(1, 24))), set()
    for count in (1, 2, 7):
        with ThreadPoolExecutor(count) as pool:
            value, gradient = ft.value_and_grad(total)(POINT, slow_at_first, shards, pool)
            plain = total(POINT, slow_at_first, shards, pool)
            hessian = ft.hessian(total)(POINT, slow_at_first, shards, pool)
        found.add((value, plain, gradient.tobytes(), hessian.tobytes()))
    assert len(found) == 1


@dataclass
class Model:
    scale: object
    offset: float = 1.0

    def loss(self, shard):
        return np.sum((self.scale * shard + self.offset) ** 2)


@pytest.mark.parametrize(
    "parts",
    [
        lambda x: (lambda s, p, k: np.sum((p["a"][0] * s + k) ** 2), {"a": [x[0] * x[1]]}, 1),
        lambda x: (lambda s: np.sum((x[0] * x[1] * s + 1) ** 2),),
        lambda x: (Model(x[0] * x[1]).loss,),
        lambda x: (lambda s, model: model.loss(s), Model(x.prod())),
        lambda x: (lambda s, a, b: np.sum((a[0] * b[1] * s + 1) ** 2), x, x),
        lambda x: (
            lambda s, a: np.sum((a[0, 0] * s + a[1, 0]) ** 2),
            np.array([[x.prod(), 1.0]]).T,
        ),
    ],
    ids=["pytree", "closure", "method", "object", "twice", "partly constant"],
)
def test_traced_values_are_found_anywhere(parts):
    def shared_out(x):
        f, *params = parts(x)
        return ft.parallel_sum(f, SHARDS, *params) ** 2

    def serial(x):
        return sum(np.sum((x[0] * x[1] * shard + 1) ** 2) for shard in SHARDS) ** 2

    close(ft.grad(shared_out)(POINT), ft.grad(serial)(POINT))
    close(ft.hessian(shared_out)(POINT), ft.hessian(serial)(POINT))


def test_parameters_of_a_compiled_function():
    @njit
    def f(shard, scale, pair, count):
        return shard * scale * pair[0][0, 1] ** count * pair[1]

    def shared_out(x, matrix):
        return ft.parallel_sum(f, [1.0, 2.0], x, (matrix.T, x), 2)

    matrix = np.array([[1.0, 2.0], [3.0, 4.0]])
    same(ft.grad(shared_out, (0, 1))(2.0, matrix), (108.0, np.array([[0.0, 0.0], [72.0, 0.0]])))
    assert ft.grad(shared_out)(2.0, matrix) == 108.0


@pytest.mark.parametrize("size", [3, 50], ids=["nodes", "block"])
def test_results_may_be_arrays_and_pytrees(size):
    def f(shard, p):
        return {"curve": np.sin(shard * p[0] * np.arange(size)) * p[1], "count": 1.0}

    def loss(p, summed):
        result = summed(p)
        return np.sum(result["curve"] ** 2) / result["count"]

    def shared_out(p):
        return ft.parallel_sum(f, [0.5, 1.0, 2.0], p)

    def serial(p):
        return {"curve": sum(f(s, p)["curve"] for s in [0.5, 1.0, 2.0]), "count": 3.0}

    for transform in (lambda f: f, ft.grad, ft.hessian):
        close(transform(loss)(POINT, shared_out), transform(loss)(POINT, serial), rtol=1e-11)
    same(ft.jacobian(shared_out)(POINT), ft.jacobian(serial)(POINT))


def test_a_sum_within_a_sum():
    def outer(group, p):
        return total(p, in_python, group)

    groups = [SHARDS[:2], SHARDS[2:4], SHARDS[4:], []]
    close(ft.grad(total)(POINT, outer, groups), by_hand(SHARDS, POINT)[1])


def test_under_jit_and_vmap():
    def f(p):
        return total(p, in_python, SHARDS)

    points = np.array([POINT, 2 * POINT])
    wanted = np.array([by_hand(SHARDS, p)[1] for p in points])
    replayed = ft.jit(ft.grad(f))
    close([replayed(p) for p in points], wanted)
    close(ft.vmap(ft.grad(f))(points), wanted)


def test_settings_reach_the_shards():
    with ft.config(max_bytes=2000), pytest.raises(ft.TapeMemoryError):
        ft.grad(total)(POINT, in_python, SHARDS[1:2] * 2)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        total(POINT, lambda s, p: np.log(s * p).sum(), [0.0, 0.0])


def test_an_error_names_its_shard_and_cancels_the_rest():
    started = []

    def f(shard, p):
        started.append(shard)
        time.sleep(0.005)
        return sharded.fails_on_three(shard, p)

    shards = [np.ones(n) for n in [1, 2, 3, *[4] * 200]]
    for call in (total, ft.grad(total)):
        started.clear()
        with ThreadPoolExecutor(2) as pool, pytest.raises(KeyError, match="shard 2 ") as caught:
            call(POINT, f, shards, pool)
        assert "fails_on_three" in "".join(traceback.format_exception(caught.value))
        assert len(started) < 100
    close(ft.grad(total)(POINT, in_python, SHARDS), by_hand(SHARDS, POINT)[1])


def overwrites(shard, p):
    p[0] = 1.0
    return p.sum()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda p: ft.parallel_sum(SHARDS, in_python, p), ft.InputTypeError, "function"),
        (lambda p: ft.parallel_sum(in_python, 3, p), ft.InputTypeError, "Pass a list"),
        (lambda p: total(p, in_python, SHARDS, 4), ft.ArgumentError, "executor cannot be 4"),
        (lambda p: total(p, lambda s, p: s * p[0], SHARDS), ft.OutputTypeError, "shards 0 and 1"),
        (lambda p: total(p, lambda s, p: "text", SHARDS), ft.OutputTypeError, "str"),
        (lambda p: total(p, overwrites, SHARDS), ft.ArgumentError, "wrote to an array"),
        (lambda p: total(p, njit(overwrites), SHARDS), ft.ArgumentError, "wrote to an array"),
    ],
)
def test_bad_input(call, error, words):
    for f in (call, ft.grad(call)):
        with pytest.raises(error, match=words):
            f(POINT.copy())


@pytest.mark.parametrize("params", [lambda x: [x], lambda x: [POINT]], ids=["traced", "plain"])
def test_a_traced_shard_is_refused(params):
    with pytest.raises(ft.FlattapeError, match="must be parameters of parallel_sum"):
        ft.grad(lambda x: ft.parallel_sum(in_python, [x, x], *params(x)))(POINT)


def test_a_shard_that_does_not_repeat_is_refused_in_a_second_derivative():
    rng = np.random.default_rng(0)
    with pytest.raises(ft.NotRepeatableError, match="its own default_rng"):
        ft.hessian(total)(POINT, lambda s, p: rng.normal() * p @ p, [0, 1])


@pytest.mark.parametrize("size", [1, 40])
def test_a_later_run_sees_the_closure_and_buffers_as_they_were(size):
    def f(p, summed):
        found, buffer = 0.0, np.zeros(size)
        for k in (1, 2, 3):
            buffer[:] = k
            term = summed(lambda s, b: k * s * b * p, [1.0, 2.0], buffer)  # noqa: B023
            found += np.sum((term - 1.0) ** 2)
        return found

    def serial(f, shards, *params):
        return sum(f(shard, *params) for shard in shards)

    for transform in (ft.grad, ft.hessian):
        close(transform(f)(0.0, ft.parallel_sum), transform(f)(0.0, serial))


def test_a_changed_shard_is_noticed_in_any_entry():
    def f(p):
        shard = np.ones(100)
        curve = ft.parallel_sum(np.multiply, [shard], p)
        shard[37] = 2.0
        return curve.sum()

    with pytest.raises(ft.NotRepeatableError):
        ft.grad(f)(1.0)


@pytest.mark.parametrize("size", [10, 50_000])
def test_a_shared_work_array_is_refused_every_time(size):
    def f(shard, p, work):
        work[:] = shard
        return p * work.sum()

    work = np.full(size, 2.0)  # as the last shard leaves it
    for _ in range(3):
        with pytest.raises(ft.ArgumentError, match="wrote to an array"):
            ft.grad(lambda p: ft.parallel_sum(f, [1.0, 2.0], p, work))(1.0)


def test_threads_may_not_race_for_the_global_generator():
    def f(seed, p):
        np.random.seed(seed)
        return p @ np.random.normal(size=2)

    with ThreadPoolExecutor(2) as pool, pytest.raises(ft.ArgumentError, match="default_rng"):
        ft.grad(total)(POINT, f, range(4), pool)


def test_an_error_in_a_worker_has_a_line_of_the_users():
    with pytest.raises(ft.OutputTypeError, match=r"sharded\.py:\d+: return ft\.parallel_sum"):
        ft.grad(total)(POINT, lambda s, p: "text", SHARDS)


def check_pool(pool):
    def drawing(rng):
        return lambda s, p: p[0] * rng.normal()

    assert len({total(POINT, drawing(np.random.default_rng(0)), SHARDS, pool) for _ in "123"}) == 1
    with pytest.raises(ft.ArgumentError, match="wrote to an array"):
        total(POINT, lambda s, p: p.fill(0.0) or 0.0, SHARDS, pool)
    for f in (in_python, compiled, lambda s, p: in_python(s, p)):
        same(
            ft.value_and_grad(total)(POINT, f, SHARDS, pool),
            ft.value_and_grad(total)(POINT, f, SHARDS),
            rtol=0.0,
            atol=0.0,
        )
    close(ft.hessian(total)(POINT, in_python, SHARDS, pool), by_hand(SHARDS, POINT)[2])
    with pytest.raises(KeyError, match="shard 1 ") as caught:
        ft.grad(total)(POINT, sharded.fails_on_three, [np.ones(2), np.ones(3)], pool)
    assert "in fails_on_three" in "".join(traceback.format_exception(caught.value))
    for function in (ft.grad(compiled, 1), ft.hessian(in_python, 1)):
        close(pool.submit(function, SHARDS[1], POINT).result(), function(SHARDS[1], POINT))
    assert pool.submit(ft.grad(total), POINT, compiled, SHARDS).result(60).shape == (2,)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_process_pools(method):
    ft.grad(total)(POINT, compiled, SHARDS)  # so that a fork leaves threads behind
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        check_pool(pool)


def quartic(x):
    return np.sum(x**4)


@pytest.mark.parametrize(
    "made",
    [
        ft.grad(quartic),
        ft.value_and_grad(quartic, (0,)),
        ft.jacobian(ft.grad(quartic)),
        ft.hessian(quartic),
        ft.vmap(ft.grad(quartic)),
        ft.jit(ft.grad(quartic)),
        ft.grad(ft.checkpoint(quartic)),
        ft.jacobian(sharded.clipped),
        ft.vmap(sharded.cube_slope),
        ft.grad(sharded.replayed),
    ],
    ids=lambda made: "",
)
def test_transformed_functions_can_be_pickled_and_copied(made):
    for clone in (pickle.loads(pickle.dumps(made)), copy.deepcopy(made), copy.copy(made)):
        same(clone(POINT), made(POINT))


def test_cloudpickle_sends_transformed_lambdas():
    rule = ft.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))
    product = pickle.loads(cloudpickle.dumps(ft.hvp(lambda x: rule(x) ** 2)))
    assert product(1.0, 1.0) == 6.0


@pytest.fixture
def teams(monkeypatch):
    """The sizes of the teams of threads, which now form for the least work."""
    sizes, each = [], threads.each
    monkeypatch.setattr(threads, "count", lambda: 1 if threads.is_shared_out.get() else 3)
    monkeypatch.setattr(
        threads, "each", lambda f, items: sizes.append(len(items)) or each(f, items)
    )
    for module in (directions, planned_lanes, compiled_lanes):
        monkeypatch.setattr(module, "_THREADS_FROM", -1)
    return sizes


@pytest.mark.parametrize("shape", [(70, 130), (130, 70)], ids=["reverse", "forward"])
def test_jacobians_in_threads(teams, shape):
    matrix, x = draws(0, shape) / 100, draws(1, shape[1])
    wanted = np.cos(matrix @ x**2)[:, None] * matrix * 2 * x
    close(ft.jacobian(lambda x: np.sin((matrix * x**2).sum(axis=1)))(x), wanted, rtol=1e-9)
    close(ft.jacobian(lambda x: np.sin(matrix @ x**2))(x), wanted, rtol=1e-9)
    assert max(teams) == 3


def test_hessians_in_threads(teams):
    x = draws(0, 50)
    wanted = 6 * x.sum() * np.ones((50, 50)) + np.diag(np.exp(x))
    close(ft.hessian(lambda x: x.sum() ** 3 + np.exp(x).sum())(x), wanted)
    assert max(teams) == 3


def test_custom_rules_stay_in_the_callers_thread(teams):
    seen, rule = set(), ft.custom_vjp(lambda x: 2 * x)
    rule.defvjp(lambda x: (2 * x, None), lambda _, g: seen.add(threading.get_ident()) or (2 * g,))
    close(ft.jacobian(lambda x: rule(x**2))(np.ones(100)), 4 * np.eye(100))
    assert seen == {threading.get_ident()}


def test_vmap_in_threads(teams):
    xs = draws(0, 9000)
    close(
        ft.vmap(ft.grad(lambda x: np.sin(x) if x > 1.5 else x * x))(xs),
        np.where(xs > 1.5, np.cos(xs), 2 * xs),
    )
    assert max(teams) == 3
    teams.clear()
    rows = draws(1, (100, 7))
    found = ft.vmap(ft.grad(compiled, 1), (0, None))(rows, POINT)
    close(found, [by_hand([row], POINT)[1] for row in rows])
    assert teams == [3]


def test_compiled_lanes_that_could_tell_stay_in_order(teams):
    @njit
    def counts(x, counter):
        counter[0] += 1.0
        return x * counter[0]

    @njit
    def noisy(x):
        return x + np.random.random()

    counter, seed = np.zeros(1), njit(lambda: np.random.seed(0))
    close(ft.vmap(counts, (0, None))(np.ones(64), counter), np.arange(1.0, 65.0))
    assert counter[0] == 64
    seed()
    wanted = [noisy(0.0) for _ in range(64)]
    seed()
    close(ft.vmap(noisy)(np.zeros(64)), wanted)
