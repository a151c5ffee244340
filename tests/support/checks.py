"""Checks that several test files share."""

import sys

import numpy as np
import optree
import pytest
from numba import njit

import flattape as ft

both_recorders = pytest.mark.parametrize("jit", [lambda f: f, njit], ids=["eager", "native"])


def close(actual, expected, rtol=1e-12, atol=0.0):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def same(actual, expected, rtol=1e-10, atol=1e-12):
    """The same structure, types and shapes, and the same numbers but for rounding."""
    (ours, structure), (theirs, wanted) = map(optree.tree_flatten, (actual, expected))
    assert structure == wanted
    for got, want in zip(ours, theirs, strict=True):
        assert (type(got), np.shape(got)) == (type(want), np.shape(want))
        assert np.asarray(got).dtype == np.asarray(want).dtype
        if np.asarray(want).dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(got, want)


def entries(f, call):
    """How often `call()` enters the Python function `f`, or its twin."""
    seen, place = [], (f.__code__.co_filename, f.__code__.co_firstlineno)

    def watch(frame, event, arg):
        if event == "call" and (frame.f_code.co_filename, frame.f_code.co_firstlineno) == place:
            seen.append(frame.f_code.co_qualname == f.__code__.co_qualname)

    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(None)
    return sum(seen)


def check_replays(f, *calls, traces=1, **options):
    """`jit(f)` equals `f` for each tuple of arguments, twice over, with so many traces."""
    jitted = ft.jit(f, **options)
    for args in calls * 2:
        same(jitted(*args), f(*args))
    assert (jitted.cache.n_traces, jitted.cache.obstacle) == (traces, None)
    return jitted


def directional(f, x, v, h=1e-4):
    """The derivative of f along v, by extrapolated central differences."""

    def central(step):
        return (np.asarray(f(x + step * v)) - np.asarray(f(x - step * v))) / (2 * step)

    return (4 * central(h / 2) - central(h)) / 3


def by_differences(f, x):
    columns = [directional(f, x, v.reshape(x.shape)) for v in np.eye(x.size)]
    return np.stack(columns, axis=-1).reshape(columns[0].shape + x.shape)


def check_function(f, x, second_order=True):
    """The value against the plain call; each sweep and the second order against differences."""
    expected, jacobian = f(x.copy()), by_differences(f, x)
    value, pullback = ft.vjp(f, x.copy())
    close(value, expected, rtol=1e-13, atol=1e-14)
    close(ft.jacobian(f)(x.copy()), jacobian, rtol=1e-7, atol=1e-8)
    rng = np.random.default_rng(0)
    v, w = rng.normal(size=x.shape), rng.normal(size=np.shape(expected))
    close(pullback(w)[0], np.tensordot(w, jacobian, w.ndim), rtol=1e-7, atol=1e-7)
    close(ft.jvp(f, (x.copy(),), (v,))[1], np.tensordot(jacobian, v, v.ndim), rtol=1e-7, atol=1e-7)
    if second_order:

        def gradient(x):
            return ft.vjp(f, x)[1](w)[0]

        product = ft.jvp(gradient, (x.copy(),), (v,))[1]
        close(product, directional(gradient, x, v), rtol=1e-6, atol=1e-6)
