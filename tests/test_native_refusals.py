"""Where compiled code could be silently wrong, it must raise; with passive values it must run."""

import ctypes
import ctypes.util
import sys

import numpy as np
import pytest
from numba import float64, literally, njit, objmode, vectorize
from numba.experimental import jitclass
from numba.extending import register_jitable

import flattape as ft
from support import close

X = np.array([0.5, 1.5])
_libm = ctypes.CDLL(ctypes.util.find_library("m"))
c_cos = _libm.cos
c_cos.argtypes, c_cos.restype = [ctypes.c_double], ctypes.c_double


def dot(a):
    return np.dot(a, a)


def solve(a):
    return np.linalg.solve(np.diag(a), a)[0] + np.linalg.norm(a)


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


def interpolate(a):
    return np.interp(a[0], np.array([0.0, 0.5, 1.0]), np.array([0.0, 1.0, 2.0]))


def complex_power(a):
    return ((a[0] + 1j) ** (a[1] + 0j)).real


def swallowed(a):
    try:
        return np.dot(a, a)
    except Exception:
        return 0.0


REFUSED = {
    dot: ("BLAS", "return np.dot(a, a)"),
    solve: ("LAPACK", "np.linalg.solve"),
    narrow: ("float32", "astype"),
    object_mode: ("objmode", "objmode"),
    c_function: ("function pointer", "c_cos(a[0])"),
    bits: ("bits", "view"),
    key: ("key of a dict", "len({"),
    interpolate: ("np.interp", "np.interp(a[0]"),
    complex_power: ("complex power", "** (a[1] + 0j)"),
    swallowed: ("BLAS", "return np.dot(a, a)"),
}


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
    f = njit(lambda x, a: x * np.dot(a, a))
    with pytest.raises(ft.NoRuleError, match="BLAS"):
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
        lambda x, raw: x[0] * raw.view(np.float64)[0],
        lambda x, raw: x[0] * np.frombuffer(raw, np.float64)[0],
        lambda x, raw: x[0] * np.frombuffer(x, np.uint8)[0],
    ],
)
def test_other_views_of_bits(f):
    with pytest.raises(ft.NoRuleError, match="view of its bits"):
        ft.grad(njit(f))(X, np.zeros(8, np.uint8))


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


def test_print_of_a_typed_container():
    with pytest.raises(ft.NoRuleError, match="print"):
        ft.grad(njit(lambda x: print({1: x}) or x))(1.0)


@pytest.mark.parametrize(("signature", "x"), [("f8(i8)", 3), ("f4(f4)", np.float32(3))])
def test_a_signature_that_is_not_float64(signature, x):
    with pytest.raises(ft.InputTypeError, match="signature"):
        ft.grad(njit(signature)(lambda x: x * x))(x)


def test_what_cannot_be_recorded_yet():
    @jitclass([("value", float64)])
    class Box:
        def __init__(self):
            self.value = 1.0

    doubled = vectorize(["float64(float64)"])(lambda a: 2 * a)
    with pytest.raises(ft.NoRuleError, match="Box"):
        ft.grad(njit(lambda x, box: x * box.value))(1.0, Box())
    with pytest.raises(ft.NoRuleError, match="a result of type Record"):
        ft.jacobian(njit(lambda x, r: r[0]))(1.0, np.zeros(1, RECORD))
    with pytest.raises(ft.NoRuleError, match="cannot be recorded"):
        ft.grad(njit(lambda x, n: x * literally(n)))(1.0, 2)
    with pytest.raises(ft.NoRuleError, match="doubled"):
        ft.grad(njit(lambda x: doubled(x)))(1.0)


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
