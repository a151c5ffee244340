"""`jit` and `vmap` on the GPU, or on its shim, against the CPU."""

import itertools
import math
import pickle
import re
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import optree
import pytest
from hypothesis import given, settings
from scipy import special

import flattape as ft
from flattape.device import is_on_device
from flattape.ops import cuda_printer
from flattape.ops.table import OPS
from flattape.replay.capture.substitutes.table import SUBSTITUTES
from flattape.replay.graph.op_codes import CODES
from flattape.replay.plans.cuda import plan
from flattape.replay.plans.cuda.launches import Limits, launches
from flattape.replay.symbols.operands import as_operand, elementwise
from tests.programs.test_random_programs import build, programs, seeds
from tests.support.checks import check_replays, same
from tests.support.cuda_shim.levels import SMALL_ARGUMENTS, install_shim
from workloads import WORKLOADS, wave

pytestmark = pytest.mark.filterwarnings("ignore:.*deep and narrow:flattape.DeviceWarning")

SMALL = Limits(fan=2, long_row=3, narrow=1, full=3, most_thread_blocks=8, most_lanes=37)
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, np.inf, -np.inf, np.nan]


@pytest.fixture(params=[Limits(), SMALL], ids=["usual", "small"])
def limits(request, monkeypatch):
    """With the small ones, small programs reach every branch."""
    monkeypatch.setattr(plan, "LIMITS", request.param)


def cuda(f, **options):
    return ft.jit(f, device="cuda", **options)


def up(cupy, x):
    return cupy.asarray(np.asarray(x), blocking=True)


def down(tree):
    assert all(is_on_device(x) or np.isscalar(x) for x in optree.tree_leaves(tree))
    return optree.tree_map(lambda x: x.get() if is_on_device(x) else x, tree)


def check(cupy, f, *calls, **options):
    before = getattr(cupy, "n_launches", None)
    jitted = check_replays(f, *calls, device="cuda", **options)
    assert before is None or cupy.n_launches > before
    return jitted


def check_lanes(f, *args, in_axes=0):
    same(ft.vmap(cuda(f), in_axes)(*args), ft.vmap(f, in_axes)(*args))


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_every_row_has_the_value_of_the_cpu(cupy, op, monkeypatch):
    def row(*operands):
        raise AssertionError("It was not replayed.")

    def in_a_trace(*operands):
        return elementwise(CODES[op.name], np.dtype(float), *map(as_operand, operands))

    def points(interval):
        low, high = max(interval.low, -1e6), min(interval.high, 1e6)
        found = [*rng.uniform(low, high, 10), *rng.uniform(max(low, -6), min(high, 6), 20)]
        is_open = cuda_printer.body(op) and op.name != "ieee_remainder"  # which raises
        return np.rint(found) if interval.whole else found + SPECIAL * bool(is_open)

    monkeypatch.setitem(SUBSTITUTES, row, in_a_trace)
    rng = np.random.default_rng(0)
    args = np.array(list(itertools.product(*map(points, op.domain))))[
        :: len(op.domain) ** 3 // 8 or 1
    ]
    with np.errstate(all="ignore"):
        expected = ft.jit(lambda a: row(*a.T))(args)
    found = cuda(lambda a: row(*a.T))(args)
    np.testing.assert_allclose(found, expected, rtol=2e-13, atol=1e-300)


def test_the_manual_lists_the_rows_that_stay_on_the_host():
    text = (Path(__file__).parents[2] / "docs/gpu.md").read_text()
    listed = re.findall(
        r"`(\w+)`", text.partition("these special functions:")[2].partition("\n\n")[0]
    )
    assert sorted(listed) == sorted(op.name for op in OPS if not cuda_printer.body(op))


@settings(max_examples=15)
@given(source=programs, seed=seeds)
def test_random_programs(cupy, limits, source, seed):
    f, x, v = build(source, seed)
    same(cuda(ft.value_and_grad(f))(x), ft.jit(ft.value_and_grad(f))(x), rtol=1e-9, atol=1e-10)
    lanes = x + 1e-3 * np.arange(5)[:, None] * v
    same(ft.vmap(cuda(ft.grad(f)))(lanes), ft.vmap(ft.grad(f))(lanes), rtol=1e-9, atol=1e-10)


def in_python(compiled):
    source = compiled.py_func
    names = {name: getattr(x, "py_func", x) for name, x in source.__globals__.items()}
    return types.FunctionType(source.__code__, names)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(cupy, name):
    f, x, args = WORKLOADS[name]
    x, *args = SMALL_ARGUMENTS[name](x, *args)
    gradient = check(cupy, ft.grad(in_python(f)), (x, *args))
    same(gradient(1.01 * x, *args), ft.grad(f)(1.01 * x, *args))
    axes, lanes = (0, *[None] * len(args)), x * np.linspace(0.99, 1.01, 40)[:, None]
    same(ft.vmap(gradient, axes)(lanes, *args), ft.vmap(ft.grad(f), axes)(lanes, *args))


def stencil(x):
    for _ in range(3):
        x = x.copy()
        x[1:-1] += 0.1 * (x[2:] - 2 * x[1:-1] + x[:-2]) ** 2
    return x @ x


def many_intermediates(x):
    """More than a thread has slots for."""
    return np.sum(math.prod([np.cos(x * k / 50) for k in range(50)]))


MATRIX, GROUPS = wave(40 * 120).reshape(40, 120) / 9, (np.arange(1300) ** 2 % 37) % 19
PROGRAMS = {
    "stencil": stencil,
    "many intermediates": many_intermediates,
    "axes": lambda x: np.sum(np.sin(x.reshape(40, 3).sum(0) * x.reshape(3, 40).max(1))),
    "softmax": lambda x: special.logsumexp(x.reshape(2, 60), axis=1) @ x[:2],
    "shared matrix": lambda x: np.sum(np.tanh(MATRIX @ x) @ MATRIX * x),
    "two matrices": lambda x: np.sum(np.sin(x.reshape(3, 40) @ np.cos(x).reshape(3, 40).T)),
    "stack": lambda x: np.sum(np.sin(MATRIX.reshape(2, 40, 60) @ x.reshape(2, 60, 1))),
    "fixed indices": lambda x: np.sum(np.sin(x[np.arange(500) ** 2 % 7]) * x[-1]),
    "indices as data": lambda x: np.sum(np.sin(x.reshape(40, 3)[GROUPS]) * x[:3]),
    "computed indices": lambda x: np.sum(x[(x > 0) * 2 + (x > 0.5)] * x),
    "rows of the host": lambda x: np.sum(special.betaln(2 + x, 3.0) * special.gammaln(2 + x)),
    "shared work": lambda x: np.sum(x * special.j0(np.exp(MATRIX).sum(0))[::-1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_arrays_to_second_order_and_in_lanes(cupy, limits, name):
    f, x = PROGRAMS[name], wave(120)
    check(cupy, ft.value_and_grad(f), (x,), (-x,))
    same(cuda(ft.hvp(f))(x, x[::-1]), ft.hvp(f)(x, x[::-1]))
    check_lanes(ft.value_and_grad(f), wave(3 * 120, 0.3).reshape(3, 120))


@pytest.mark.slow
def test_a_fan_in_of_200_000_and_a_chain_of_3_000(cupy):
    def chain(x):
        for _ in range(3000):
            x = np.sin(x)
        return x

    data, repeated = wave(200_000), np.arange(70_000) // 69_990
    check(cupy, ft.value_and_grad(lambda p: np.sum(np.cos(p * data))), (0.3,))
    check(cupy, ft.grad(lambda p: np.sum(np.cos(p[repeated]))), (wave(3),))
    check(cupy, ft.grad(chain), (0.3,))


def test_empty_plans_and_arrays(cupy):
    check(cupy, lambda: None, ())
    check(cupy, lambda x, y: (x * 2, np.sum(x) + y, 3), (np.empty((0, 2)), 1.0))
    check_lanes(lambda x: (x[:0], 2.0), wave(6).reshape(3, 2))
    assert down(ft.vmap(cuda(np.sin))(up(cupy, np.empty((0, 2))))).shape == (0, 2)


@pytest.mark.parametrize("inner", [2, 40])
def test_zero_wins_over_inf_and_nan(cupy, inner):
    matrix = np.ones((inner, inner))
    matrix[0] = np.inf
    gradient = ft.grad(lambda x: np.sum((matrix @ x)[1:]) + np.sum(np.where(x > 0, np.sqrt(x), 0)))
    x = np.append(-1.0, np.ones(inner - 1))
    expected = np.append(0.0, np.full(inner - 1, 0.5)) + inner - 1
    same(cuda(gradient)(x), expected)
    same(ft.vmap(cuda(gradient))(np.stack([x, x])), np.stack([expected, expected]))
    same(cuda(lambda x: (np.max(x), np.sum(x)))(matrix.ravel() * np.nan), (np.float64(np.nan),) * 2)


def kinked(x):
    return math.sqrt(x) if x > 0 else x * x


def test_a_flipped_guard(cupy):
    check(cupy, ft.grad(kinked), (4.0,), (-3.0,), traces=2)
    pick = check(cupy, lambda x, at: x[at], (wave(3), np.array([0, -1])))
    with pytest.raises(IndexError):
        pick(up(cupy, wave(3)), up(cupy, [0, 3]))
    same(pick(wave(3), np.array([1, 1])), wave(3)[[1, 1]])


@pytest.mark.parametrize("count", [1, 3, 33, 700])
def test_lanes_regroup_by_their_guards(cupy, limits, count):
    f, xs = ft.value_and_grad(kinked), wave(count)
    check_lanes(f, xs)
    same(down(ft.vmap(cuda(f))(up(cupy, xs))), ft.vmap(f)(xs))


def test_each_of_many_lanes_has_a_thread_and_one_launch_does_all():
    extents = np.array([1, 5000, 1, 1, 40])
    assert launches(extents, 0, 100_000, Limits()) == [(391, 0, 5, 100_000, 256, 1)]
    few = [(1, 0, 1, 4, 4, 1), (79, 1, 2, 4, 4, 79), (1, 2, 5, 4, 4, 1)]
    assert launches(extents, 0, 4, Limits()) == few


def test_results_do_not_depend_on_the_grid_or_the_chunks(cupy, monkeypatch):
    f, xs, found = ft.grad(PROGRAMS["softmax"]), wave(70 * 120).reshape(70, 120), set()
    for changes in ({}, {"full": 1, "most_lanes": 64}, {"narrow": 0, "most_thread_blocks": 6}):
        monkeypatch.setattr(plan, "LIMITS", Limits(**changes))
        found.add(ft.vmap(cuda(f))(xs).tobytes())
    assert len(found) == 1


def test_the_shim_catches_a_removed_barrier_and_a_wrong_type(monkeypatch):
    f = ft.grad(stencil)
    check(install_shim(monkeypatch), f, (wave(300),))
    with pytest.raises(AssertionError, match="Not equal"):
        shim = install_shim(monkeypatch, edit=lambda code: code.replace("__syncthreads()", "{}"))
        check(shim, f, (wave(300),))
    install_shim(monkeypatch, edit=lambda code: code.replace("Count side,", "int side,"))
    with pytest.raises(ft.DeviceError, match="run_steps takes"):
        cuda(f)(wave(300))


def loss(w, features):
    return np.sum(np.tanh(features @ w))


def test_only_what_has_changed_crosses_the_bus_and_a_plan_is_lowered_once(shim, monkeypatch):
    w, features, gradient = wave(120), MATRIX.copy(), cuda(ft.grad(loss))
    gradient(w, features)
    monkeypatch.setattr(plan, "Lowering", None)
    shim.bytes_up = shim.bytes_down = shim.n_products = 0
    same(gradient(2 * w, features), ft.grad(loss)(2 * w, features))
    assert (shim.bytes_up, shim.bytes_down, shim.n_products) == (w.nbytes, w.nbytes + 8, 2)
    features[-1, -1] = 5.0
    same(gradient(2 * w, features), ft.grad(loss)(2 * w, features))
    assert shim.bytes_up == w.nbytes + features.nbytes


def test_cupy_arrays_never_visit_the_host(shim):
    w, features, gradient = up(shim, wave(120)), up(shim, MATRIX), cuda(ft.grad(loss))
    gradient(w, features)
    shim.bytes_up = 0
    gradient(w, features)
    assert (shim.bytes_up, shim.bytes_down) == (0, 16)
    lanes = ft.vmap(gradient, (0, None))
    lanes(features, features)
    shim.bytes_up = shim.bytes_down = 0
    assert is_on_device(lanes(features, features))
    assert (shim.bytes_up, shim.bytes_down) == (0, 1)


def test_cupy_arrays_in_any_layout_and_type(cupy):
    def f(x, counts):
        return {
            "sum": np.sum(x),
            "product": x * counts if x[0, 0] > 0 else x,
            "odd": counts % 2 > 0,
        }

    x, counts, jitted = wave(6).reshape(2, 3), np.arange(2, dtype=np.int32), ft.jit(f)
    first = jitted(up(cupy, x).transpose(), up(cupy, counts))
    same(down(jitted(up(cupy, -x).transpose(), up(cupy, counts))), f(-x.T, counts))
    same(down(first), f(x.T, counts))
    as_it_lies = ft.jit(lambda x: x.ravel("K"))
    same(
        down([as_it_lies(up(cupy, x).transpose()), as_it_lies(up(cupy, x.T))]),
        [x.ravel(), x.T.ravel()],
    )
    same(down(ft.vmap(cuda(np.sin), 1, 1)(up(cupy, x))), np.sin(x))


def test_data_on_the_device_with_parameters_on_the_host(cupy):
    features, w = up(cupy, MATRIX), wave(120)
    f, reference = cuda(lambda w: loss(w, features)), lambda w: loss(w, MATRIX)
    same(ft.grad(f)(w), ft.grad(reference)(w))
    same(ft.hvp(lambda w: f(w))(w, w), ft.hvp(reference)(w, w))
    lanes = ft.grad(lambda ws: np.sum(ft.vmap(f)(ws)))(MATRIX[:3])
    same(lanes, ft.vmap(ft.grad(reference))(MATRIX[:3]))


def test_opaque_steps_take_turns_on_the_host(cupy):
    def f(x):
        return np.sum(np.linalg.solve(np.eye(3) + 0.1 * x, np.sort(x[0])) ** 2)

    x = wave(9).reshape(3, 3)
    report = ft.explain(check(cupy, ft.grad(f), (x,), (-x,)), x)
    assert {"kernel launches", "opaque: solve"} <= {work.kind for work in report.work}
    with pytest.warns(ft.DeviceWarning, match="f has run on the CPU"):
        same(down(ft.vmap(cuda(f))(up(cupy, [x, x]))), np.array([f(x), f(x)]))


def test_what_chooses_the_device(shim):
    def launches_of(f):
        before = shim.n_launches
        same(f(wave(3)), np.sin(wave(3)))
        return shim.n_launches - before

    free, on_gpu = ft.jit(np.sin), cuda(np.sin)
    assert not launches_of(free)
    with ft.config(device="cuda"):
        assert launches_of(free) and launches_of(ft.vmap(np.sin))
        assert not launches_of(ft.jit(np.sin, device="cpu"))
    assert launches_of(ft.jit(lambda x: on_gpu(x))) and launches_of(cuda(ft.vmap(np.sin)))
    assert not launches_of(ft.jit(lambda x: on_gpu(x), device="cpu"))
    assert launches_of(pickle.loads(pickle.dumps(on_gpu)))


def test_a_run_on_the_cpu_is_never_quiet(cupy):
    f, x, _ = WORKLOADS["rosenbrock"]
    with pytest.warns(ft.DeviceWarning, match=r"(?s)test_cuda_plans.*rosenbrock.py_func"):
        same(down(cuda(ft.grad(f))(up(cupy, x))), ft.grad(f)(x))
    with pytest.warns(ft.DeviceWarning, match="has run on the CPU"), np.errstate(all="raise"):
        same(cuda(np.sin)(x), np.sin(x))
    with pytest.warns(ft.DeviceWarning), pytest.warns(ft.ReplayWarning):
        same(down(ft.jit(lambda x: (x * 1j).imag)(up(cupy, x))), x)
    with pytest.warns(ft.DeviceWarning, match="py_func"):
        same(ft.jit(f)(up(cupy, x)), f(x))
    with pytest.warns(ft.DeviceWarning, match="sort is an opaque"), ft.config(device="cuda"):
        same(ft.vmap(np.sort)(MATRIX[:2]), np.sort(MATRIX[:2]))
    with pytest.warns(ft.DeviceWarning, match=r"(?s)floats to the host.*float64"):
        cuda(np.sin)(np.zeros(40_000, np.float32))
    with pytest.raises(ft.InputTypeError, match=r"(?s)CuPy array.*jit"):
        ft.grad(np.sum)(up(cupy, x))


def test_a_call_without_a_plan_finds_cupy_arrays_in_closures_and_objects(cupy):
    data = types.SimpleNamespace(features=up(cupy, MATRIX))
    f = cuda(lambda w: math.log(np.sum(data.features @ w)))
    w = np.sign(MATRIX.sum(0))
    with pytest.warns(ft.DeviceWarning), np.errstate(all="raise"):
        same(f(w), math.log(np.sum(MATRIX @ w)))
    with pytest.raises(ValueError, match=r"domain|positive"):
        f(-w)


def test_a_function_that_keeps_retracing_stays_on_the_gpu(shim):
    data = up(shim, np.arange(100.0))
    f = ft.jit(lambda level: np.sum(data[data > level]))
    with pytest.warns(ft.ReplayWarning):
        assert [f(k + 0.5) for k in range(50)] == [sum(range(k + 1, 100)) for k in range(50)]


def test_a_lane_that_the_device_rounds_off_its_path_is_set_aside(shim):
    def entropy(p):
        p = p / np.sum(p) if np.sum(p) > 1.0 else p
        return -np.sum(p * np.log(p))

    for seed in range(4):
        check_lanes(entropy, np.random.default_rng(seed).dirichlet(np.ones(100), 100))


def test_lanes_on_a_tape_give_arrays_on_the_host(cupy):
    def weighted(lanes, features, ws):
        sums, signs = lanes(ws, features)
        return np.sum(sums * signs)

    def f(w, features):
        return loss(w, features), w[0] > 0

    found = ft.grad(weighted, 2)(ft.vmap(cuda(f), (0, None)), up(cupy, MATRIX), MATRIX[:3])
    same(found, ft.grad(weighted, 2)(ft.vmap(f, (0, None)), MATRIX, MATRIX[:3]))


def test_a_write_to_a_cupy_argument_is_refused(cupy):
    def doubled(x):
        x *= 2

    x = up(cupy, wave(3))
    with pytest.raises(ValueError, match="read-only"):
        cuda(doubled)(x)
    state = {"x": x, "rate": 1.0}
    for change in (lambda s: s.update(best=None), lambda s: state.update(rate=0.5)):
        with pytest.raises(ft.ArgumentError, match="container"), np.errstate(all="raise"):
            cuda(change)(state)
    same(x.get(), wave(3))


def test_lanes_come_in_chunks_that_fit(shim):
    f, xs = ft.grad(stencil), wave(300 * 20).reshape(300, 20)
    shim.free_bytes = 150_000
    same(ft.vmap(cuda(f))(xs), ft.vmap(f)(xs))
    assert shim.n_launches >= 8


def test_a_sort_that_finds_no_room_halves_the_chunk_too(shim):
    f = ft.grad(lambda x, at: np.sum(np.sin(x[at])))
    args = wave(64 * 3).reshape(64, 3), np.arange(64 * 100).reshape(64, 100) ** 2 % 3
    for shim.free_bytes in range(250_000, 450_000, 50_000):
        check_lanes(f, *args)


def test_a_full_device_gives_an_error_and_the_next_call_works(shim):
    shim.free_bytes, first, second = 100_000, cuda(np.sin), cuda(np.cos)
    for f, shape in ((first, 5000), (ft.vmap(first), (4, 5000))):
        with pytest.raises(ft.TapeMemoryError, match=r"(?s)GPU has no room.*test_cuda") as held:
            f(np.zeros(shape))
        assert held.value is not None and shim.free_bytes == 100_000
    for _ in range(2):  # each has to make way for the other
        same([first(wave(2000)), second(wave(2000))], [np.sin(wave(2000)), np.cos(wave(2000))])
    assert second.cache.paths[0].program.nbytes > 100_000 - shim.free_bytes
    with ft.config(device="cuda"):  # and for a tape
        same(ft.grad(np.sum)(wave(1500)), np.ones(1500))


@pytest.mark.on_gpu
@pytest.mark.parametrize("cupy", ["device"], indirect=True)
def test_cupys_own_pool_runs_full(cupy):
    def scattering(x, at):
        return np.sum(np.sin(x[at]))

    pool, xs = cupy.get_default_memory_pool(), wave(20_000 * 20).reshape(-1, 20)
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + (8 << 20))
    try:
        check_lanes(ft.grad(stencil), xs)
        check_lanes(ft.grad(scattering), xs[:4000], np.arange(400_000).reshape(-1, 100) ** 2 % 19)
        large = np.zeros(pool.get_limit() // 8)
        for f in (cuda(np.sin), ft.grad(lambda x: np.sum(np.sin(x)))):
            with ft.config(device="cuda"), pytest.raises(ft.TapeMemoryError, match="has no room"):
                f(large)
        check(cupy, np.sin, (xs[0],))
    finally:
        pool.set_limit(0)


@pytest.mark.on_gpu
@pytest.mark.parametrize("cupy", ["device"], indirect=True)
def test_threads_with_streams_of_their_own(cupy):
    plain, points = ft.grad(stencil), [k * wave(200_000) / 16 for k in range(16)]
    gradient = cuda(plain)

    def on_a_stream(x):
        with cupy.cuda.Stream(non_blocking=True), ft.config(device="cuda"):
            return [gradient(x), gradient(cupy.asarray(x / 2) * 2).get(), plain(x)]

    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(on_a_stream, points)), [[plain(x)] * 3 for x in points])


def test_a_deep_and_narrow_plan_warns_once(shim):
    def chain(x):
        for _ in range(150):
            x = np.sin(x)
        return x

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ft.vmap(cuda(chain))(wave(500))
        for _ in range(2):
            cuda(chain)(0.5)
    assert [(w.category, w.filename) for w in caught] == [(ft.DeviceWarning, __file__)]


def test_threads_share_a_plan(cupy):
    gradient, points = cuda(ft.grad(stencil)), [k * wave(50) / 8 for k in range(8)]
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(gradient, points)), list(map(ft.grad(stencil), points)))


def test_the_benchmark_runs_its_gpu_half(shim, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    gpu = import_module("gpu")
    monkeypatch.setattr(gpu, "peer", {"cupy": shim}.get)
    monkeypatch.setattr("gpu_plans.peer", {}.get)
    monkeypatch.setattr("gc.collect", int)
    monkeypatch.setattr("gc.freeze", int)
    assert gpu.main(["--smoke"]) == 0
    assert re.search("(?s)the CPU shim.*CPU / GPU, many lanes", capsys.readouterr().out)
