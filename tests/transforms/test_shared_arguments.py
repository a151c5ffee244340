"""An input is a copy, so a write to memory that it shares with the rest of the call must raise."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numba import float64, njit, typed
from numba.experimental import jitclass

import flattape as ft
from tests.support.checks import both_recorders, close

shares = partial(pytest.raises, ft.ArgumentError, match="two of its arguments share")


def start():
    return np.array([1.0, 2.0, 3.0])


def accumulate(x, rate, out):
    for i in range(1, len(x)):
        out[i] = x[i] + rate * x[i - 1]
    return out[-1]


def doubling(x, other):
    x[0] *= 2.0
    return x[0] * other[0]


TRANSFORMS = {
    "grad": ft.grad,
    "jacobian": ft.jacobian,
    "hessian": ft.hessian,
    "hvp": lambda f: lambda x, *args, **kwargs: ft.hvp(f)(x, np.ones(3), *args, **kwargs),
    "jit": lambda f: ft.jit(ft.grad(f)),
    "of_jit": lambda f: ft.grad(lambda *args, **kwargs: ft.jit(f)(*args, **kwargs)),
}
VIEWS = {
    "itself": lambda x: x,
    "slice": lambda x: x[:],
    "strided": lambda x: np.lib.stride_tricks.as_strided(x),
    "buffer": lambda x: np.frombuffer(x.data),
}


@pytest.mark.filterwarnings("ignore::flattape.ReplayWarning")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_write_to_either_raises(transform, view):
    for f, rest, name in (accumulate, [0.5], "out"), (doubling, [], "other"):
        g = TRANSFORMS[transform](f)
        expected = g(start(), *rest, **{name: start()})
        x = start()
        with shares():
            g(x, *rest, VIEWS[view](x))
        x = start()
        with shares():
            g(x, *rest, **{name: VIEWS[view](x)})
        close(g(start(), *rest, **{name: start()}), expected)


def test_a_compiled_function_with_a_keyword():
    for f, rest, name in (accumulate, [0.5], "out"), (doubling, [], "other"):
        x = start()
        with shares():
            ft.grad(njit(f))(x, *rest, **{name: x})


@pytest.mark.slow
def test_a_compiled_function_with_the_array_in_a_container():
    @jitclass([("a", float64[::1])])
    class Holder:
        def __init__(self, a):
            self.a = a

    inner, x = njit(doubling), start()
    with shares():
        ft.jacobian(njit(lambda x, holder: inner(x, holder.a)))(x, Holder(x))
    with shares():
        ft.jacobian(njit(lambda x, rows: inner(x, rows[0])))(x, typed.List([x]))


class Model:
    def __init__(self, state):
        self.state = state

    def doubling(self, x):
        return doubling(x, self.state)

    def accumulate(self, x):
        return accumulate(x, 0.5, self.state)

    def energy(self, x):
        self.state[:] = x
        return np.sum(self.state**2) + x[0]


GLOBAL = start()
WAYS = {
    "self": lambda x: ft.grad(Model(x).doubling)(x),
    "into_self": lambda x: ft.grad(Model(x).accumulate)(x),
    "object": lambda x: ft.grad(lambda y, o: doubling(y, o.a))(x, SimpleNamespace(a=x)),
    "closure": lambda x: ft.grad(lambda y: doubling(y, x))(x),
    "into_closure": lambda x: ft.grad(lambda y: accumulate(y, 0.5, x))(x),
    "partial": lambda x: ft.grad(partial(doubling, other=x))(x),
    "global": lambda x: ft.grad(lambda y: doubling(y, GLOBAL))(GLOBAL),
    "long_list": lambda x: ft.grad(lambda y, o: doubling(y, o[-1]))(x, [0.0] * 500 + [x]),
    "series": lambda x: ft.grad(doubling)(x, pd.Series(x, copy=False)),
    "leaves": lambda x: ft.grad(lambda p: doubling(p["a"], p["b"]))({"a": x, "b": x[:2]}),
    "integers": lambda x: ft.grad(doubling)(n := np.arange(1, 4), n),
    "into_float32": lambda x: ft.grad(lambda y, o: o.fill(0) or y[0])(n := x.astype("f"), n),
    "jvp": lambda x: ft.jvp(doubling, (x, x), (x, x)),
    "nested": lambda x: ft.grad(lambda y: ft.grad(doubling)(y, other=y)[0])(x),
}


@pytest.mark.parametrize("way", WAYS)
def test_however_the_array_is_reached(way):
    with shares():
        WAYS[way](start())


def test_a_write_to_the_input_that_is_undone():
    def f(x, other):
        old, x[0] = x[0], 5.0
        seen, x[0] = other[0], old
        return seen * x[1]

    x = start()
    with shares():
        ft.grad(f)(x, x)


@pytest.mark.parametrize("argnums", [0, (0, 2)])
def test_a_list_that_is_passed_twice(argnums):
    x = [1.0, 2.0, 3.0]
    with shares():
        ft.grad(accumulate, argnums)(x, 0.5, x)
    x = [1.0, 2.0, 3.0]
    with shares():
        ft.grad(doubling)(x, other=x)
    assert ft.grad(lambda a, b: a[0] * b[1])(x, x) == [2.0, 0.0, 0.0]
    assert ft.grad(doubling)(x, list(x)) == [2.0, 0.0, 0.0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numba.NumbaPendingDeprecationWarning")
def test_a_list_that_is_passed_twice_to_compiled_code():
    x = [1.0, 2.0]
    assert ft.grad(njit(lambda a, b: a[0] * b[1]))(x, x) == [2.0, 0.0]
    assert ft.grad(njit(doubling))(x, list(x)) == [2.0, 0.0]
    with shares():
        ft.grad(njit(doubling))(x, x)


@both_recorders
def test_reading_is_allowed(jit):
    @jit
    def f(a, b):
        work = a[::-1] * 1.0
        work[0] = b[0]
        return work[0] * a[1] + work[1]

    x = start()
    close(ft.grad(f)(x, b=x), [0, 2, 0])
    close(ft.jacobian(f, (0, 1))(x, x), [[0, 2, 0], [2, 0, 0]])


def test_parts_of_one_array_that_do_not_overlap():
    whole = np.repeat(start(), 2)
    close(ft.grad(accumulate)(whole[::2], 0.5, out=whole[1::2]), [0, 0.5, 1])
    close(ft.grad(doubling)(whole[::2], other=whole[1::2]), [2, 0, 0])
    close(whole, [2, 1, 2, 2.5, 3, 4])


def test_storing_the_input_where_it_came_from():
    model = Model(start())
    close(ft.grad(model.energy)(model.state), [3, 4, 6])
    close(ft.hessian(model.energy)(model.state), 2 * np.eye(3))
    close(model.state, start())

    def loss(p, holder):
        holder.params.update(p, scale=float(p["scale"]))
        return holder.params["scale"] * holder.params["w"][1]

    holder = SimpleNamespace(params={"scale": 2.0, "w": start()})
    assert ft.grad(loss)(holder.params, holder)["scale"] == 2.0


def test_an_attribute_with_the_name_of_a_global_is_not_that_global():
    other = SimpleNamespace(GLOBAL=start())
    close(ft.grad(lambda y: doubling(y, other.GLOBAL))(GLOBAL), [2, 0, 0])


@both_recorders
def test_a_tape_has_the_plain_calls_aliasing(jit):
    with ft.Tape() as tape:
        x, rate = tape.var(start()), tape.var(0.5)
        y = jit(accumulate)(x, rate, x)
        tape.backward(y)
        assert (ft.stop_gradient(y), tape.adjoint(rate)) == (4.25, 3.0)


@pytest.mark.filterwarnings("ignore::flattape.ReplayWarning")
@pytest.mark.parametrize("view", ["itself", "slice"])
def test_jit_has_the_plain_calls_aliasing(view):
    f, x = ft.jit(accumulate), start()
    assert f(start(), 0.5, start()) == 4.0
    assert f(x, 0.5, VIEWS[view](x)) == 4.25
    close(x, [1, 2.5, 4.25])


def doubles_the_other(x, other):
    other[0] *= 2
    return x[0] * 1.0


def doubles_the_input(x, other):
    x[0] *= 2
    return other[0] * x[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "dtype", "slopes"),
    [
        (doubles_the_other, np.float32, [1.0, 0.0, 0.0]),
        (doubles_the_other, np.int64, [1.0, 0.0, 0.0]),
        (doubles_the_input, np.float32, [0.0, 3.0, 0.0]),
    ],
)
def test_a_gradient_inside_njit_sees_shared_memory_of_any_dtype(f, dtype, slopes):
    gradient = ft.grad(njit(f))
    inside = njit(lambda x, other: gradient(x, other))
    x = np.array([3, 5, np.nan if dtype is np.float32 else 7], dtype)
    assert inside(x.copy(), x.copy()).tolist() == slopes
    with pytest.raises(ft.ArgumentError, match="share"):
        inside(x, x)


def in_place(x):
    x[1:] *= x[0]
    return np.sum(x**3)


def with_copies(x):
    return x[0] ** 3 + np.sum((x[0] * x[1:]) ** 3)


def fitted(f, x):
    keywords = ft.interop.for_minimize(f, "trust-ncg")
    return keywords["fun"](x.copy()) * keywords["jac"](x.copy()) + keywords["hessp"](x, start())


USES = {
    "jvp": lambda f, x: ft.jvp(f, (x,), (start(),))[1],
    "hvp": lambda f, x: ft.hvp(f)(x, start()),
    "hessian": lambda f, x: ft.hessian(f)(x),
    "sparse": lambda f, x: ft.hessian(f, sparse=True)(x).toarray(),
    "closure": lambda f, x: ft.grad(lambda y: f(y))(x),
    "check_grad": lambda f, x: ft.check_grad(f, x).derivative,
    "differences": lambda f, x: np.round(ft.grad(lambda y: ft.by_differences(f)(y * 1.0))(x), 3),
    "checkpoint": lambda f, x: ft.hessian(lambda y: ft.checkpoint(f)(y * 1.0))(x),
    "loop": lambda f, x: ft.grad(
        lambda y: ft.checkpointed_loop(lambda i, s: np.ones(3) * f(s) / 50, y * 1.0, 3)[0]
    )(x),
    "root": lambda f, x: ft.jacobian(lambda y: ft.root(lambda z, p: z - f(p * 1.0), 1.0, y))(x),
    "minimize": fitted,
}


@pytest.mark.parametrize("use", USES)
def test_what_a_transform_itself_holds_is_not_shared(use):
    close(USES[use](in_place, start()), USES[use](with_copies, start()))


def test_a_write_to_a_dict_that_is_also_in_the_closure():
    parameters = {"a": 1.0, "b": 2.0}

    def f(p):
        p["a"] *= 3.0
        return parameters["a"] * p["b"]

    with shares():
        ft.grad(f)(parameters)
