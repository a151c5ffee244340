"""The GPU's sweep at three levels: compiled by NVRTC, run on the CPU shim, and run on a device."""

import re
import subprocess
import sys
import warnings
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flattape as ft
from flattape.device import device_named
from flattape.replay.plans.cuda.source import replay_source
from flattape.tape.schedule import Limits, schedule_of
from flattape.transforms.sweep import device_sweep
from flattape_kernels import cuda
from flattape_kernels.cpu import sweeps
from tests.support.checks import close, same
from tests.support.cuda_shim import CUDARuntimeError, StandIn
from tests.support.cuda_shim.levels import SMALL_ARGUMENTS, install_shim, need
from workloads import WORKLOADS, wave

pytestmark = pytest.mark.filterwarnings("ignore::flattape.DeviceWarning")

SMALL = Limits(thread=2, warp=5, thread_block=9, narrow=6)  # small tapes then reach every branch


SOURCES = {
    "sweep": cuda.sweep_source(4),
    "wide sweep": cuda.sweep_source(8),
    "replay": replay_source(),
}


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_compiles_without_atomics(architecture, name):
    need("nvrtc", find_spec("cupy"), "CuPy and NVRTC")
    for path in files(cuda).iterdir():
        assert path.suffix != ".cu" or any(path.read_text() in x for x in SOURCES.values())
    nvrtc = import_module("cupy").cuda.nvrtc  # unlike RawModule, it needs no driver
    program = nvrtc.createProgram(SOURCES[name], name, [], [])
    try:
        nvrtc.compileProgram(program, [*cuda.OPTIONS, f"-arch={architecture}"])
        assert nvrtc.getCUBIN(program)
        assert not re.search(rb"\b(atom|red)\.", nvrtc.getPTX(program))
        assert (b"fma." in nvrtc.getPTX(program)) == (name == "replay")  # exp and its kin use it
    finally:
        print(nvrtc.getProgramLog(program))
        nvrtc.destroyProgram(program)


def structure(rows, dtype=np.uint32):
    """`rows` has the operands of each node from 1 on."""
    first_edge = np.cumsum([0, 0, *map(len, rows)]).astype(dtype)
    return first_edge, np.array([operand for row in rows for operand in row], dtype)


def on_cpu(edges, partial, seeds):
    adjoints = seeds.copy()
    sweeps.reverse(*edges, partial, adjoints, adjoints.view(np.uint64), 0, len(seeds) - 1)
    return adjoints[1:]


def on_device(edges, partial, seeds, limits):
    device = device_named("cuda")
    tape = device_sweep.ResidentTape(device, schedule_of(*edges, [], limits), partial)
    adjoints = tape.seeded(np.arange(len(seeds)), seeds)
    tape.run(adjoints, 0, tape.n_levels)
    return device.download(adjoints)[1 : len(seeds)]


def check_sweep(cupy, rows, limits=device_sweep.LIMITS, dtype=np.uint32):
    rng, edges = np.random.default_rng(0), structure(rows, dtype)
    partial, seeds = rng.uniform(-0.6, 0.6, len(edges[1])), rng.normal(size=len(rows) + 1)
    got = on_device(edges, partial, seeds, limits)
    scale = on_cpu(edges, abs(partial), abs(seeds))
    assert (abs(got - on_cpu(edges, partial, seeds)) <= 1e-13 * scale).all()
    if type(cupy) is StandIn:
        cupy.seed += 1
    merged = on_device(edges, partial, seeds, limits._replace(narrow=2**62))
    assert got.tobytes() == merged.tobytes()


@st.composite
def tapes(draw):
    sizes = draw(st.lists(st.integers(0, 6), max_size=25))
    return [
        draw(st.lists(st.integers(0, i) | st.integers(0, min(i, 2)), min_size=n, max_size=n))
        for i, n in enumerate(sizes)
    ]


@pytest.mark.slow
@settings(max_examples=40)
@given(rows=tapes(), dtype=st.sampled_from([np.uint32, np.uint64]), data=st.data())
def test_random_tapes_with_zeros_and_infinities(cupy, rows, dtype, data):
    check_sweep(cupy, rows, SMALL, dtype)
    edges, value = structure(rows, dtype), st.sampled_from([0, 0, 1, -1, np.inf, -np.inf, np.nan])
    partial, seeds = (
        np.array(data.draw(st.lists(value, min_size=n, max_size=n)), float)
        for n in (len(edges[1]), len(rows) + 1)
    )
    got = on_device(edges, partial, seeds, SMALL)
    np.testing.assert_array_equal(got, on_cpu(edges, partial, seeds))


def fans(*lengths):
    return [[]] * len(lengths) + [[i] for i, n in enumerate(lengths, 1) for _ in range(n)]


SHAPES = {
    "no nodes": lambda: [],
    "no edges": lambda: [[], []],
    "passive edges": lambda: [[0], [0, 0]],
    "fan-in of 200,000": lambda: [*fans(200_000), range(2, 200_002)],
    "chain of 3,000 levels": lambda: [[]] + [[i, i] for i in range(1, 3001)],
    "ends of the tiers": lambda: fans(31, 32, 33, 257, 1024, 1025, 16384, 16385, 32768, 32769),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_of_tape(cupy, shape):
    check_sweep(cupy, SHAPES[shape]())


def test_huge_segments_are_split_and_narrow_levels_merged():
    fan = schedule_of(*structure(fans(200_000)), [], Limits())
    assert np.diff(fan.use_lists[:, 1]).tolist() == [16384] * 12 + [3392, 13]
    assert fan.launches.tolist() == [[0, 1, 13], [1, 2, 1]]
    chain = schedule_of(*structure(SHAPES["chain of 3,000 levels"]()), [], Limits())
    assert chain.launches.tolist() == [[0, 3000, 1]]


@pytest.mark.parametrize("barrier", range(cuda.source("sweep").count("__syncthreads();")))
def test_the_shim_catches_a_removed_barrier(monkeypatch, barrier):
    def without_barrier(code):
        found = list(re.finditer(r"__syncthreads\(\);", code))[barrier]
        return code[: found.start()] + code[found.end() :]

    rows = fans(*[1500] * 6)
    rows += [[i] * 40 for i in range(len(rows), len(rows) + 3)]
    check_sweep(install_shim(monkeypatch), rows)
    with pytest.raises(AssertionError):
        check_sweep(install_shim(monkeypatch, edit=without_barrier), rows)


def test_the_shim_catches_a_wrong_argument_type(monkeypatch):
    stand_in = install_shim(monkeypatch, edit=lambda x: x.replace("Count stop_l", "int stop_l"))
    with pytest.raises(ft.DeviceError, match="sweep_levels takes"):
        check_sweep(stand_in, fans(3))


def check_call(cupy, function, *args, **options):
    expected, before = function(*args), getattr(cupy, "n_launches", None)
    with ft.config(device="cuda", **options):
        same(function(*args), expected)
    assert before is None or cupy.n_launches > before


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(cupy, name, index_dtype):
    f, x, args = WORKLOADS[name]
    check_call(cupy, ft.grad(f), *SMALL_ARGUMENTS[name](x, *args), index_dtype=index_dtype)


@ft.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))


def with_blocks(x):
    square = x.reshape(20, 20)
    mixed = np.where(wave(400).reshape(20, 20) > 0, square, 0.5)[::-1]
    state = np.tanh(square @ square)
    for _ in range(3):
        state = np.linalg.solve(mixed + 9 * np.eye(20), cube(np.sin(state) @ mixed @ square.T))
    result = state[:3].sum(axis=1) * x[0] + x[5]
    square @ state  # after the result
    return result


def blocks_sum(x):
    return with_blocks(x).sum()


CALLS = {
    "grad": ft.grad(blocks_sum),
    "jacobian": ft.jacobian(with_blocks),
    "vjp": lambda x: ft.vjp(with_blocks, x)[1](wave(3)),
    "hvp": lambda x: ft.hvp(blocks_sum)(x, wave(400)),
    "a block's result": ft.grad(lambda x: np.linalg.det(x.reshape(20, 20) + np.eye(20))),
    "checkpoints": ft.grad(lambda x: ft.checkpoint(lambda y: np.sin(y) * y[0])(x * x).sum()),
}


@pytest.mark.parametrize("call", CALLS)
def test_transforms_across_blocks(cupy, call):
    check_call(cupy, CALLS[call], 0.1 * wave(400, 0.37) ** 3)


@numba.njit
def compiled(x):
    return np.sin(x[0]) * x[1] + x[0] ** 2


compiled_gradient = ft.grad(compiled)


def test_compiled_gradients(cupy):
    check_call(cupy, compiled_gradient, wave(2))
    check_call(cupy, numba.njit(lambda x: compiled_gradient(x)), wave(2))


def test_a_tape_that_grows_between_sweeps(cupy):
    with ft.config(device="cuda"), ft.Tape() as tape:
        x = tape.var(3.0)
        tape.backward(y := x * x)
        assert tape.adjoint(x) == 6.0
        tape.backward(y * x)
        assert (tape.adjoint(x), tape.adjoint(y)) == (27.0, 3.0)
        tape.backward(y)
        assert tape.adjoint(x) == 6.0


def test_a_second_pullback_moves_only_seeds_and_gradients(shim):
    x = wave(1000)
    pullback = ft.vjp(lambda x: np.sum(np.sin(x) * x), x)[1]
    with ft.config(device="cuda"):
        pullback(2.0)
        before = shim.bytes_up + shim.bytes_down
        close(pullback(1.0)[0], np.cos(x) * x + np.sin(x))
    assert shim.bytes_up + shim.bytes_down - before == 16 + 8 * 1001


def test_outputs_that_repeat_or_are_passive(cupy):
    pullback = ft.vjp(lambda x: (np.sin(x)[[2, 0, 2]], 1.0, x[1]), wave(3))[1]
    check_call(cupy, pullback, (np.array([1.0, 2.0, 3.0]), 4.0, 5.0))


def test_a_chain_of_blocks_warns(shim):
    def chain(x):
        for _ in range(5):
            x = cube(x)
        return x

    with ft.config(device="cuda"), pytest.warns(ft.DeviceWarning, match="5 steps on the host"):
        assert ft.grad(chain)(1.0) == 243.0


def test_the_cpu_can_be_chosen_again(shim):
    with ft.config(device="cuda"), ft.config(device="cpu"):
        assert ft.grad(np.sin)(0.0) == 1.0
    assert shim.n_launches == 0


def test_out_of_memory(shim):
    shim.free_bytes, gradient = 100_000, ft.grad(lambda x: np.sum(np.sin(x) * x))
    with ft.config(device="cuda"):
        with pytest.raises(ft.TapeMemoryError, match=r"(?s)GPU has no room.*test_cuda") as held:
            gradient(wave(3000))
        assert held.value is not None and shim.free_bytes == 100_000
        close(gradient(np.zeros(500) + np.pi), np.full(500, -np.pi))
    assert shim.free_bytes == 100_000


def test_a_deep_and_narrow_tape_warns_once(shim):
    def chain(x):
        for _ in range(150):
            x = np.sin(x)
        return np.sum(x)

    with warnings.catch_warnings(record=True) as caught, ft.config(device="cuda"):
        warnings.simplefilter("always")
        ft.grad(chain)(wave(500))
        assert not caught
        for _ in range(2):
            ft.grad(chain)(0.5)
    assert [(w.category, w.filename) for w in caught] == [(ft.DeviceWarning, __file__)]
    assert "151 levels" in str(caught[0].message)


def test_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ft.DeviceError, match=r"(?s)needs CuPy.*test_cuda.*\[cuda\]"):
        ft.config(device="cuda").__enter__()
    assert ft.grad(np.sin)(0.0) == 1.0


@pytest.mark.parametrize(("status", "cause"), [(35, "no NVIDIA driver"), (100, "but no GPU")])
def test_no_driver_or_no_device(shim, status, cause):
    def fail():
        raise CUDARuntimeError(status)

    shim.cuda.runtime.getDeviceCount = fail
    with pytest.raises(ft.DeviceError, match=cause):
        ft.config(device="cuda").__enter__()


def test_real_cupy_without_a_gpu():
    need("nvrtc", find_spec("cupy"), "CuPy")
    if import_module("cupy").is_available():
        pytest.skip("There is a GPU.")
    with pytest.raises(ft.DeviceError, match=r"no NVIDIA driver|but no GPU"):
        ft.config(device="cuda").__enter__()


def test_no_compiler(monkeypatch):
    install_shim(monkeypatch, edit=lambda code: import_module("absent_nvrtc"))
    with ft.config(device="cuda"), pytest.raises(ft.DeviceError, match=r"(?s)compile.*\[cuda\]"):
        ft.grad(np.sin)(0.0)


@pytest.mark.parametrize("name", ["gpu", "cuda:0", 0, np.array(["cuda", "cpu"])])
def test_a_bad_name(name):
    with pytest.raises(ft.ArgumentError, match="device cannot be"):
        ft.config(device=name).__enter__()


def test_importing_flattape_leaves_cupy_alone(tmp_path):
    (tmp_path / "cupy.py").write_text("raise SystemExit(1)")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import flattape"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
