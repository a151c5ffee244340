"""Checks that several test files share."""

import numpy as np
import pytest
from numba import njit

import flattape as ft

both_recorders = pytest.mark.parametrize("jit", [lambda f: f, njit], ids=["eager", "native"])


def close(actual, expected, rtol=1e-12, atol=0.0):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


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
