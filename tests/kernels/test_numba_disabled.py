"""Under NUMBA_DISABLE_JIT the kernels run as Python, and the transforms give the same results."""

import warnings

import numba
import numpy as np
from scipy import special

import flattape as ft
from tests.support.checks import close
from tests.support.stress import finish, rosenbrock, rosenbrock_gradient, rosenbrock_loop, start


def differentiate():
    warnings.simplefilter("error")
    assert numba.config.DISABLE_JIT
    x = np.linspace(0.0, 1.0, 9)
    slopes = rosenbrock_gradient(x)
    curvature = np.array([rosenbrock_gradient(x + 1e-30j * v).imag * 1e30 for v in np.eye(9)])
    for f in (rosenbrock, numba.njit(rosenbrock_loop)):
        close(ft.grad(f)(x), slopes)
        close(ft.jit(ft.grad(f))(x), slopes)
        close(ft.vmap(ft.grad(f))(np.stack([x, x])), [slopes, slopes])
        close(ft.hessian(f)(x), curvature)
        close(ft.hvp(f)(x, x), curvature @ x)
        close(ft.grad(lambda y, f=f: ft.jvp(f, (y,), (x,))[1])(x), curvature @ x)
    close(ft.grad(ft.grad(ft.grad(special.gammaln)))(2.5), special.polygamma(2, 2.5))
    close(ft.grad(lambda y: 0.0 * np.sqrt(y) + y)(0.0), 1.0)
    matrix = np.random.default_rng(0).normal(size=(40, 40))
    product = ft.hvp(lambda y: 0.5 * np.sum((matrix @ y) ** 2))(matrix[0], matrix[1])
    close(product, matrix.T @ matrix @ matrix[1], rtol=1e-10)


def test_transforms_with_numba_disabled():
    finish(start(differentiate, NUMBA_DISABLE_JIT="1"))
