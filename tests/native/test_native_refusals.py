"""Where compiled code could be silently wrong, it must raise; with passive values it must run."""

import ctypes
import ctypes.util
import runpy
import struct
import sys
from pathlib import Path

import cffi
import numba
import numpy as np
import pytest
from numba import carray, cfunc, njit, objmode, prange, vectorize
from numba.extending import register_jitable

import flattape as ft
from flattape.tape import words
from tests.support.checks import close

X = np.array([0.5, 1.5])
_libm = ctypes.CDLL(ctypes.util.find_library("m"))
c_cos = _libm.cos
c_cos.argtypes, c_cos.restype = [ctypes.c_double], ctypes.c_double
_ffi = cffi.FFI()
_ffi.cdef("double sin(double);")
cffi_sin = _ffi.dlopen(ctypes.util.find_library("m")).sin
NARROW = np.dtype([("small", "f4")])


def eigenvalues(a):
    return np.linalg.eigvals(np.diag(a))[0]


def by_cffi(a):
    return cffi_sin(a[0])


def array_in_object_mode(a):
    with objmode(total="float64"):
        total = float(np.nansum(np.abs(a)))
    return total


def bits_of_an_array(a):
    return float(a.view(np.int64)[1] % 7)


def bytes_of_an_array(a):
    return float(np.frombuffer(a, np.uint8).sum())


def tuple_key(a):
    return len({(1, a[0]): 1, (1, a[1]): 2})


def narrow_field(a):
    records = np.zeros(1, NARROW)
    records[0].small = a[0]
    return float(records[0].small)


def narrow(a):
    return float(a.astype(np.float32)[0])


def object_mode(a):
    with objmode(largest="float64"):
        largest = float(np.fmax(a[0], a[1]))
    return largest


def c_function(a):
    return c_cos(a[0])


def bits(a):
    return float(np.float64(a[0]).view(np.int64) % 7)


def key(a):
    return len({a[0]: 1, a[1]: 2})


def swallowed(a):
    try:
        return c_cos(a[0])
    except Exception:
        return 0.0


REFUSED = {
    eigenvalues: ("np.linalg.eigvals", "np.linalg.eigvals"),
    by_cffi: ("function pointer", "cffi_sin(a[0])"),
    array_in_object_mode: ("objmode", "objmode"),
    bits_of_an_array: ("view of its bits", "a.view(np.int64)"),
    bytes_of_an_array: ("view of its bits", "np.frombuffer"),
    tuple_key: ("key of a dict", "len({"),
    narrow_field: ("float32", "records[0].small = a[0]"),
    narrow: ("float32", "astype"),
    object_mode: ("objmode", "objmode"),
    c_function: ("function pointer", "c_cos(a[0])"),
    bits: ("bits", "view"),
    key: ("key of a dict", "len({"),
    swallowed: ("function pointer", "return c_cos(a[0])"),
}


@pytest.mark.slow
@pytest.mark.parametrize("operation", REFUSED, ids=lambda f: f.__name__)
def test_refused_only_when_active(operation):
    helper = njit(operation)

    @njit
    def f(x, data, active):
        scratch = np.sum(x * x * x)  # leaves handles in freed memory
        return x[0] * helper(x if active else data) + 0 * scratch

    cause, line = REFUSED[operation]
    with pytest.raises(ft.FlattapeError, match=cause) as caught:
        ft.grad(f)(X, X, True)
    place = str(caught.value).splitlines()[1]
    assert __file__ in place and line in place
    close(ft.grad(f)(X, X, False), [helper(X), 0.0])


def test_an_outer_levels_value_is_refused_too():
    f = njit(lambda x, a: x * c_cos(a[0]))
    with pytest.raises(ft.NoRuleError, match="function pointer"):
        ft.grad(lambda a: ft.grad(f)(1.0, a))(X)


def test_a_view_of_bits_made_before_the_write():
    @njit
    def f(x):
        work = np.zeros(1)
        integers = work.view(np.int64)
        work[0] = x[0]
        return x[0] * (integers[0] % 7)

    with pytest.raises(ft.NoRuleError, match="view of its bits"):
        ft.grad(f)(X)


RECORD = np.dtype([("i", "i8"), ("a", "f8")])


@pytest.mark.parametrize(
    "f",
    [
        lambda x, raw: x[0] * np.broadcast_to(x, (1, 2)).view(np.int64)[0, 0],
        lambda x, raw: x[0] * x.view(RECORD)[0].i,
        lambda x, raw: raw.view(np.float64).fill(x[0]) or x[0] * raw[0],
        lambda x, raw: np.frombuffer(raw, np.float64).fill(x[0]) or x[0] * raw[0],
        lambda x, raw: x[0] * sum([entry % 7 for entry in x.view(np.int64)[::-1]]),
        lambda x, raw: x[0] * (raw.view(np.float64), 1)[0][0],
        lambda x, raw: x[0] * np.frombuffer(x, np.uint8)[0],
    ],
)
def test_other_views_of_bits(f):
    raw = np.zeros(16, np.uint8)
    with pytest.raises(ft.NoRuleError, match="view of its bits"):
        ft.grad(njit(f))(X, raw)
    assert np.isfinite(raw.view(np.float64)).all()


def test_views_of_passive_bits_just_run():
    @njit
    def f(x, data, raw):
        bits, out = data.view(np.int64), np.empty_like(x)
        for i in range(len(x)):
            out[i] = x[i] * (bits[i] >> 52)
        return out.sum() + x[0] * raw.view(np.float64)[0] + np.frombuffer(raw, np.float64).sum()

    close(ft.grad(f)(X, X, np.array([2.0]).view(np.uint8)), [1022 + 2, 1023])


c_modf = _libm.modf
c_modf.argtypes, c_modf.restype = [ctypes.c_double, ctypes.c_void_p], ctypes.c_double


def test_an_address_taken_before_the_write():
    @njit
    def f(x, active):
        work = np.zeros(1)
        address = work.ctypes
        work[0] = x if active else 1.0
        return x * c_modf(1.5, address)

    assert ft.grad(f)(1.0, False) == 0.5
    with pytest.raises(ft.NoRuleError, match="ctypes"):
        ft.grad(f)(1.0, True)


@pytest.mark.parametrize("transform", [ft.grad, ft.jacobian])
def test_a_result_that_is_a_quietened_handle(transform):
    doubled = cfunc("f8(voidptr)")(lambda address: 2 * carray(address, 1, np.float64)[0])
    by_number = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64)(doubled.address)

    @njit
    def f(x, work, address):
        work[0] = x
        return by_number(address)

    work = np.zeros(1)
    with pytest.raises(ft.LostDerivativeError, match="The result is NaN"):
        transform(f)(1.5, work, work.ctypes.data)
    assert work[0] == 1.5


def test_a_32_bit_platform_is_refused(monkeypatch):
    monkeypatch.setattr(struct, "calcsize", lambda _: 4)
    with pytest.raises(ImportError, match="64-bit"):
        runpy.run_path(words.__file__)


@pytest.mark.parametrize(("signature", "x"), [("f8(i8)", 3), ("f4(f4)", np.float32(3))])
def test_a_signature_that_is_not_float64(signature, x):
    with pytest.raises(ft.InputTypeError, match="signature"):
        ft.grad(njit(signature)(lambda x: x * x))(x)


def test_what_cannot_cross_to_python():
    with pytest.raises(ft.OutputTypeError, match="must be real"):
        ft.jacobian(njit(lambda x, r: r))(1.0, np.zeros(1, RECORD))

    @njit
    def powers(x):
        yield x * x

    with pytest.raises(ft.NoRuleError, match="generator"):
        ft.jacobian(powers)(1.0)


@pytest.mark.parametrize("version", ["0.61.2", "0.99.0"])
def test_an_unsupported_numba(version, monkeypatch):
    monkeypatch.setattr(numba, "__version__", version)
    with pytest.raises(ft.VersionError, match=rf"0\.66 to 0\.68, but this is Numba {version}"):
        ft.grad(njit(lambda x: x))(1.0)
    assert ft.grad(lambda x: x * x)(1.5) == 3.0


def test_the_supported_range_is_the_one_that_is_installed():
    with pytest.raises(ft.VersionError) as caught, pytest.MonkeyPatch.context() as patch:
        patch.setattr(numba, "__version__", "0.1")
        ft.grad(njit(lambda x: x))(1.0)
    requirement = str(caught.value).split("pip install ")[1]
    assert requirement in (Path(__file__).parents[2] / "pyproject.toml").read_text()


SCALE, TABLE = 2.0, np.array([2.0])


def test_a_global_changed_after_numba_froze_it(monkeypatch):
    helper = njit(lambda x: SCALE * x)
    f = njit(lambda x: helper(x))
    f(0.0)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0)
    for _ in range(2):
        with pytest.raises(ft.FrozenGlobalError, match=r"SCALE = 2\.0"):
            ft.grad(f)(0.0)
    helper.recompile()
    f.recompile()
    assert ft.grad(f)(0.0) == f(1.0) == 5.0


def test_the_twin_follows_a_later_compilation(monkeypatch):
    f = njit(lambda x: SCALE * x)
    assert ft.grad(f)(1.0) == 2.0
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0)
    assert f(1.0) == ft.grad(f)(1.0) == 5.0


def test_a_global_array_changed_in_place(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "TABLE", np.array([2.0]))
    square = njit(lambda x: x * x)
    f, unchanged = njit(lambda x: TABLE[0] * square(x)), njit(lambda x: TABLE[0] * x)
    assert unchanged(1.0) == ft.grad(unchanged)(1.0) == f(1.0) == 2.0
    TABLE[0] = 5.0
    with pytest.raises(ft.FrozenGlobalError, match="recompile"):
        ft.grad(f)(1.0)


def test_a_changed_global_in_a_seeded_function(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "TABLE", np.array([2.0]))
    seed, draw = njit(lambda: np.random.seed(1)), njit(lambda x: TABLE[0] * x * np.random.rand())
    seed()
    first = draw(1.0)
    seed()
    assert ft.grad(draw)(1.0) == first  # the trial call has used up no random number
    again = njit(lambda x: TABLE[0] * x * np.random.rand())
    again(1.0)
    TABLE[0] = 5.0
    with pytest.raises(ft.FrozenGlobalError):
        ft.grad(again)(1.0)


@pytest.mark.parametrize("jit", [njit(inline="always"), vectorize(["f8(f8)"])])
def test_a_changed_global_in_an_inlined_helper_or_a_ufunc(jit, monkeypatch):
    helper = jit(lambda x: SCALE * x)
    f = njit(lambda x: helper(x))
    f(1.0)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0)
    with pytest.raises(ft.FrozenGlobalError, match=r"SCALE = 2\.0"):
        ft.grad(f)(1.0)


@njit
def applied(g, a):
    return g(a)


def in_a_parallel_loop(x):
    total = 0.0
    for i in prange(len(x)):
        total += SCALE * x[i]
    return total


@pytest.mark.parametrize(
    "f",
    [njit(parallel=True)(in_a_parallel_loop), njit(lambda x: applied(lambda a: SCALE * a, x[0]))],
)
def test_a_changed_global_in_nested_code(f, monkeypatch):
    f(X)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0)
    with pytest.raises(ft.FrozenGlobalError):
        ft.grad(f)(X)


def test_a_changed_array_that_the_first_result_would_not_show(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "TABLE", np.linspace(1, 2, 50))
    rare = njit(lambda x: TABLE[int(x)] * x if x > 5 else x)
    folded, writes = njit(lambda x: TABLE[0] * x), njit(lambda x, out: out.fill(TABLE[0] * x))
    rare(1.0), folded(1.0), writes(1.0, np.zeros(1))
    TABLE[:] = 5.0
    inside = ft.grad(rare)
    for call in (
        lambda: ft.grad(rare)(1.0),
        lambda: njit(lambda x: inside(x))(1.0),
        lambda: [ft.grad(folded)(x) for x in (0.0, 1.0)],
        lambda: ft.jacobian(writes)(1.0, np.zeros(1)),
    ):
        with pytest.raises(ft.FrozenGlobalError):
            call()


def test_a_residual_that_rounds_otherwise_is_not_taken_for_a_changed_global():
    a, b = np.random.default_rng(0).normal(size=(2, 6, 6))
    b = b[0].copy()
    f, x = njit(lambda x: np.sum((a @ x - b) ** 2)), np.linalg.solve(a, b)
    f(x)
    close(ft.grad(f)(x), np.zeros(6), atol=1e-12)


def test_a_recompiled_caller_follows_a_changed_global(monkeypatch):
    g = ft.grad(njit(lambda x: SCALE * x))
    caller = njit(lambda x: g(x))
    assert caller(1.0) == 2.0
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0)
    caller.recompile()
    assert caller(1.0) == 5.0


ACTIVATION = np.sin


@register_jitable
def scaled(x):
    return SCALE * x


@pytest.mark.parametrize(
    ("f", "name", "value"),
    [(lambda x: ACTIVATION(x), "ACTIVATION", np.cos), (lambda x: scaled(x), "SCALE", 5.0)],
)
def test_other_changed_globals(f, name, value, monkeypatch):
    f = njit(f)
    f(1.0)
    monkeypatch.setattr(sys.modules[__name__], name, value)
    with pytest.raises(ft.FrozenGlobalError):
        ft.grad(f)(1.0)


def test_rounding_and_uninitialised_memory_are_not_taken_for_changed_globals():
    @njit(fastmath=True)
    def chaotic(x):
        y, log = x, np.empty(50)
        for _ in range(200):
            y = 3.9 * (y - y * y) + TABLE[0] * 1e-9
        log[0] = y
        return y, log

    chaotic(0.3)
    assert np.isfinite(ft.grad(chaotic, has_aux=True)(0.3)[0])
