"""The rest of Numba's language, and the hazards of rewriting its code."""

import cmath
import enum
import math
from collections import namedtuple

import numpy as np
import pytest
from numba import (
    cfunc,
    deferred_type,
    float64,
    guvectorize,
    literal_unroll,
    literally,
    njit,
    optional,
    prange,
    stencil,
    typed,
    types,
    vectorize,
)
from numba.experimental import jitclass, structref
from numba.extending import overload_method

import flattape as ft
from tests.support.checks import by_differences, check_function, close

pytestmark = pytest.mark.filterwarnings("ignore::numba.core.errors.NumbaExperimentalFeatureWarning")

X = np.array([0.5, -1.5, 2.0, 0.8])
Pair = namedtuple("Pair", "first second")
RECORD = np.dtype([("n", "i1"), ("a", "f8"), ("v", "f8", (2,))])


class Mode(enum.Enum):
    LINEAR, CUBIC = 1, 3


def check_gradient(f, *args):
    """Against differences of the plain call, which comes first and last."""
    expected = by_differences(lambda x: f(x, *args), X)
    value, gradient = ft.value_and_grad(f)(X, *args)
    close(gradient, expected, rtol=1e-7, atol=1e-8)
    close(value, f(X, *args), rtol=1e-13)


@jitclass([("scale", float64), ("history", float64[:])])
class Filter:
    def __init__(self, scale):
        self.scale, self.history = scale, np.zeros(2)

    @property
    def energy(self):
        return (self.history**2).sum()

    @energy.setter
    def energy(self, value):
        self.history *= math.sqrt(value / self.energy)

    @staticmethod
    def squash(a):
        return math.tanh(a)

    def push(self, a, weight=2.0):
        self.history[:] = self.history[1], self.squash(a * weight) * self.scale

    def through(self, function):
        return function(self.history[1])

    def __getitem__(self, i):
        return self.history[i] * self.scale

    def __mul__(self, other):
        return Filter(self.scale * other)

    def misfit(self, x):
        self.scale = x[0] * x[1]
        return self.scale * x[2]


@njit
def cube(a):
    return a**3


def with_a_jitclass(x):
    state = Filter(x[0]) * x[3]
    state.push(x[1])
    state.push(x[2], weight=x[0])
    state.energy = x[2] ** 2
    return state[0] + state.energy * state.through(cube)


link_type = deferred_type()


@jitclass([("value", float64), ("next", optional(link_type))])
class Link:
    def __init__(self, value, following):
        self.value, self.next = value, following


link_type.define(Link.class_type.instance_type)


def with_a_linked_list(x):
    link, total = Link(x[0], Link(x[1] * x[2], None)), 1.0
    while link is not None:
        total *= link.value
        link = link.next
    return total


@structref.register
class PointType(types.StructRef):
    def preprocess_fields(self, fields):
        return tuple((name, types.unliteral(kind)) for name, kind in fields)


class Point(structref.StructRefProxy):
    pass


structref.define_proxy(Point, PointType, ["u", "v"])


@overload_method(PointType, "radius")
def _radius(self):
    return lambda self: math.hypot(self.u, self.v)


def with_a_struct(x):
    point = Point(x[0], x[1] * x[2])
    point.u += x[3]
    return point.radius()


@vectorize(["float32(float32, float32)", "float64(float64, float64)"])
def softplus(a, sharpness):
    return math.log1p(math.exp(sharpness * a)) / sharpness


@vectorize
def times(a, b):
    return a * b


@guvectorize(["void(float64[:], float64, float64[:])"], "(n),()->(n)")
def decayed(a, rate, out):
    out[0] = a[0]
    for i in range(1, len(a)):
        out[i] = rate * out[i - 1] + a[i]


def with_ufuncs(x):
    out = np.empty(4)
    decayed(softplus(2 * x, x[2]) + 1.0, x[0], out)
    times(out, x, out)
    return out.sum() + softplus(x[1], 3) + times.reduce(x)


@stencil(cval=1.0)
def curvature(a, weight):
    return (a[-1] - 2 * a[0] + a[1]) * weight * a[0]


def with_a_stencil(x):
    return curvature(x, x[3]).prod()


def with_containers(x):
    arrays, table = typed.List([x * x, x[::-1].copy()]), typed.Dict()
    table["a"], table["b"] = Pair(x[0], x[1] * x[2]), Pair(x[3], 2.0)
    records = np.zeros(2, RECORD)
    records[1].a, records[0].v[1] = table["a"].second, arrays.pop()[0]
    ordered = sorted([x[2], x[0] * x[1], 0.1])
    total = sum([pair.first * pair.second for pair in table.values()]) + ordered[0] * ordered[2]
    mode = Mode.CUBIC if x[0] > 0 else Mode.LINEAR
    return total + records["a"].sum() * records[0].v.sum() + arrays[0][1] ** mode.value


def with_statistics(x):
    return np.median(x) * np.var(x) + np.convolve(x, x[:2])[2] + x[np.argsort(-x)][0]


def with_random_draws(x):
    np.random.seed(3)
    shuffled = np.random.permutation(x)
    counts = np.random.poisson(20.0) + np.random.binomial(5, 0.5)
    return shuffled[0] * np.random.lognormal(x[1], x[3]) + np.random.gamma(2.0, x[2]) * counts


def with_complex_numbers(x):
    z, w = complex(x[0], x[1]), x[2] + 1j * x[3]
    waves = np.exp(1j * x) ** 2 * np.sqrt(x + 0.5j)
    return abs(z**w + z**2 + z**-3 + 2**z + waves.sum() / cmath.cos(w)) + cmath.phase(z)


@njit("f8(f8)")
def sine(a):
    return math.sin(a)


@njit("f8(f8)")
def checked_square(a):
    if a > 100:
        raise ValueError("too large")
    return a * a


FUNCTIONS = sine, checked_square


def with_first_class_functions(x):
    chosen = sine if x[0] > 0 else checked_square
    total = chosen(x[3])
    for i in range(len(x)):
        total += FUNCTIONS[i % 2](x[i] * total)
    return total


def with_unrolled_loops(x):
    total = 0.0
    for part in literal_unroll((x, x[:2] * x[2], x.reshape(2, 2))):
        total += (part**2).sum()
    return total


@pytest.mark.slow
@pytest.mark.parametrize(
    "f", [f for name, f in list(globals().items()) if name.startswith("with_")]
)
def test_features(f):
    check_gradient(njit(f))


@pytest.mark.slow
@pytest.mark.parametrize("f", [with_a_jitclass, with_first_class_functions, with_complex_numbers])
def test_features_in_every_mode(f):
    check_function(njit(f), X)


def test_first_class_functions_as_arguments():
    f = njit(lambda x, functions, last: last(functions[0](x[0]) * functions[1](x[1])))
    halved = cfunc("f8(f8)")(lambda a: 0.5 * a)
    check_gradient(f, FUNCTIONS, halved)
    check_gradient(f, FUNCTIONS[::-1], halved)
    with pytest.raises(ValueError, match="too large"):
        ft.grad(f)(X + 200, FUNCTIONS, halved)


def test_an_argument_that_is_needed_literally():
    f = njit(lambda x, n: x ** literally(n))
    assert [ft.grad(f)(2.0, n) for n in (2, 3, 2)] == [4.0, 12.0, 4.0]
    assert ft.jacobian(f)(2.0, 4) == 32.0


def test_defaults_keywords_and_starred_arguments():
    f = njit(lambda x, scale=2.0, shift=None: scale * x * x + (0 if shift is None else shift * x))
    assert (ft.grad(f)(3.0), ft.grad(f)(3.0, shift=1.0), ft.grad(f, 1)(3.0, 1.0)) == (12, 13, 9)
    assert ft.grad(njit(lambda *parts: parts[0] * parts[2]), (2, 0))(2.0, 1, 5.0) == (2.0, 5.0)


def test_results_that_are_pytrees():
    @njit
    def f(x):
        return Pair([x[0] * x[1]], {"a": x * x}), typed.List([x[2] ** 2])

    (listed, table), items = ft.jacobian(f)(X)
    close(listed[0], [-1.5, 0.5, 0, 0])
    close(table["a"], np.diag(2 * X))
    close(items[0], [0, 0, 4, 0])
    value, tangent = ft.jvp(f, (X,), (np.ones(4),))
    assert (value[1], tangent[1]) == ([4.0], [4.0])
    cotangent = Pair([1.0], {"a": np.zeros(4)}), [1.0]
    close(ft.vjp(f, X)[1](cotangent)[0], [-1.5, 0.5, 4, 0])


def test_arguments_that_are_pytrees():
    f = njit(lambda p, table, arrays: p.first * p.second[1] * table["k"] + arrays[1][0] ** 2)
    table = typed.Dict()
    table["k"] = 3.0
    args = Pair(2.0, X), table, typed.List([X.copy(), 2 * X])
    pair, table, arrays = ft.grad(f, (0, 1, 2))(*args)
    assert (pair.first, pair.second[1], table) == (-4.5, 6.0, {"k": -3.0})
    close(arrays, [[0, 0, 0, 0], [2, 0, 0, 0]])
    assert ft.grad(f)(*args).first == -4.5


def test_writes_to_a_typed_list_that_is_differentiated():
    @njit
    def f(items, other):
        items[0] *= 3
        items.append(items[0] * other[0])
        return items[-1]

    items = typed.List([2.0])
    assert ft.grad(f)(items, typed.List([5.0])) == [15.0]
    assert list(items) == [6.0, 30.0]
    with pytest.raises(ft.ArgumentError, match="two of its arguments share"):
        ft.grad(f)(items, items)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [ft.grad, ft.jacobian])
@pytest.mark.parametrize("ending", ["return", "exception", "refusal"])
def test_no_handle_stays_in_any_argument(transform, ending):
    @njit
    def f(x, state, ring, table, point, records, ending):
        state.scale = state.history[0] = ring.value = point.v = records[0].v[1] = x * x
        state.history = np.zeros(2)  # the caller still has the old one
        table[1][0][0] = state.history[1] = x * x
        if ending == "exception":
            raise KeyError([x])
        return float(np.float32(x)) if ending == "refusal" else state.scale

    state, ring, point = Filter(1.0), Link(0.0, None), Point(0.0, 0.0)
    ring.next = Link(0.0, ring)
    history, records, table = state.history, np.zeros(1, RECORD), typed.Dict()
    table[1] = typed.List([np.zeros(1)])
    args = 3.0, state, ring, table, point, records, ending
    if ending == "return":
        assert transform(f)(*args) == 6.0
    else:
        with pytest.raises(KeyError if ending == "exception" else ft.LostDerivativeError) as caught:
            transform(f)(*args)
        assert ending == "refusal" or caught.value.args == ([3.0],)
    left = state.scale, history[0], state.history[1], ring.next.next.value, table[1][0][0]
    assert (*left, records["v"][0, 1], second_of(point)) == (9.0,) * 7


@njit
def second_of(point):
    return point.v


def test_a_method_of_a_jitclass():
    state = Filter(1.0)
    close(ft.grad(state.misfit)(X), [-3, 1, -0.75, 0])
    assert state.scale == -0.75 and state.misfit(X) == -1.5


def test_parallel_array_expressions_and_nested_ranges():
    @njit(parallel=True)
    def f(x):
        rows, product = np.zeros(50), 1.0
        for i in prange(50):
            for j in prange(4):
                rows[i] += math.sin(i * x[j])
            product *= 1 + x[i % 4] / 50
        return np.sum(rows**2) * product

    check_gradient(f)


def test_equalities_are_not_propagated():
    f = njit(lambda a, b: a * b if a == 1.0 else (b if b != 0.0 else 2 * b))
    with ft.config(probe=False):  # the derivative of the path taken
        assert ft.grad(f, (0, 1))(1.0, 3.0) == (3.0, 1.0)
        assert ft.grad(f, (0, 1))(2.0, 0.0) == (0.0, 2.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "at", "slope"),
    [
        (lambda a: np.logaddexp(a, 1.0), 1.0, 0.5),
        (lambda a: math.sin(a % math.tau), 0.0, 1.0),
        (lambda a: np.sign(a), 0.0, 0.0),
        (lambda a: np.linalg.det(np.array([[a, 2.0], [1.0, 4.0]])), 0.5, 4.0),
        (lambda a: np.linalg.det(np.array([[0.0, 2.0], [a, 4.0]])), 0.0, -2.0),
        (lambda a: ((2 + 0j) ** (a + 0j)).real, 2.0, 4 * math.log(2)),
        (lambda a: ((a + 0j) ** (1 + 0j)).real, 0.0, 1.0),
        (lambda a: ((a + 0j) ** (2.5 + 0j)).real, 0.0, 0.0),
        (lambda a: math.frexp(a)[0], 6.0, 0.125),
    ],
)
def test_numbas_shortcuts_keep_their_slopes(f, at, slope):
    close(ft.grad(njit(f))(at), slope)


@pytest.mark.slow
def test_interp_agrees_with_eager_code_at_knots_and_ends():
    def f(x, knots, heights):
        return np.interp(x, knots, heights) + np.interp(x[1], knots, heights)

    args = np.array([-1, 0, 0.5, 1, 2.5, 3, 4.0]), np.array([0, 1, 3.0]), np.array([1, -2, 5.0])
    compiled = njit(f)
    for got, expected in zip(
        *(ft.jacobian(g, (0, 1, 2))(*args) for g in (compiled, f)), strict=True
    ):
        close(got, expected)
    holes = np.array([np.nan, 0.5, 1.0]), args[1], np.array([np.inf, np.inf, 1.0])
    np.testing.assert_array_equal(ft.vjp(compiled, *holes)[0], compiled(*holes))
    with pytest.raises(ValueError, match="same size"):
        ft.jacobian(compiled)(args[0], args[1], args[0])


def test_sign_tests_see_values():
    f = njit(
        lambda x: np.sum(np.where(np.signbit(x), 2 * x, x)) + (x[0] if np.signbit(x[1]) else 0)
    )
    close(ft.grad(f)(np.array([0.0, -0.0, -3.0])), [2, 2, 2])


def test_sorts_and_extrema_keep_handles():
    f = njit(lambda x: np.sort(x)[0] + 2 * np.max(x) + 3 * np.unique(x)[1])
    close(ft.grad(f)(X), [3, 1, 2, 0])


def test_fastmath_makes_no_promise_about_handles():
    f = njit(fastmath=True)(lambda x: np.sum(x * x) if not np.isnan(x).any() else 0.0)
    close(ft.grad(f)(X), 2 * X)


def test_stale_handles_are_just_nans():
    @njit
    def f(x, stale):
        return x[0] * x[1] + np.nansum(stale)

    with ft.Tape() as tape:
        stale = (tape.var(X) * 2).words.copy()
    for transform in (ft.grad, ft.jacobian):
        close(transform(f)(X, stale.copy()), [-1.5, 0.5, 0, 0])


def test_a_nestable_twin_has_no_vector_or_target_instructions():
    """Its IR is that of any platform, in which no instruction hides the moves of words."""
    from flattape.native.twins.twin import Twin

    f = njit(lambda x: np.sum(x[::2] * x[1::2]))
    f(X)
    text = Twin(f, f.signatures[0], (4,)).ir.nestable()[0]
    assert "fmul double" in text
    assert not any(mark in text for mark in ("x double>", "llvm.x86.avx", "llvm.aarch64.neon"))


def test_stop_gradient_of_containers():
    @njit
    def f(x):
        items, table = ft.stop_gradient(([x * x], {1: typed.List([x[0]])}))
        return (items[0] * x).sum() + table[1][0] * x[1]

    close(ft.grad(f)(X), X * X + [0, 0.5, 0, 0])


def test_print_of_containers(capsys):
    assert ft.grad(njit(lambda x: print({1: 2 * x}) or x))(1.0) == 1.0
    assert capsys.readouterr().out == "{1: 2.0}\n"
