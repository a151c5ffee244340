"""The functions that `stored_pickles.json` names. They must keep their names and this module."""

import numpy as np

import flattape as ft


def cubes(x, scale=1.0):
    return scale * np.sum(x**3)


def squares(x):
    return x * x


def with_aux(x):
    return np.sum(x**3), "aux"


@ft.jit
@ft.grad
def decorated(x):
    return np.sum(x**3)


def forward(scale, x):
    return scale * x, None


def backward(scale, residuals, cotangent):
    return (7.0 * scale * cotangent,)


def scaled(scale, x):
    return scale * x


def to_store():
    """One of each thing that can be pickled, by the name under which it is stored."""
    custom = ft.custom_vjp(scaled, nondiff_argnums=(0,))
    custom.defvjp(forward, backward)
    return {
        "grad": ft.grad(cubes, argnums=(0, 1)),
        "value_and_grad": ft.value_and_grad(with_aux, has_aux=True),
        "jacobian": ft.jacobian(squares, sparse=True),
        "hessian": ft.hessian(cubes),
        "hvp": ft.hvp(cubes),
        "jit": ft.jit(ft.grad(cubes), optimize=False),
        "vmap": ft.vmap(ft.grad(cubes), in_axes=(None, 0)),
        "checkpoint": ft.grad(ft.checkpoint(cubes)),
        "custom_vjp": custom,
        "decorated": decorated,
        "density": ft.grad(ft.stats.norm_logpdf),
        # A function that cloudpickle sends whole refers to these by their private paths.
        "names": {
            f"{module.__name__}.{name}": getattr(module, name)
            for module in (ft, ft.stats, ft.interop)
            for name in module.__all__
            if callable(getattr(module, name))
        },
    }
