"""Registers what code under `jit` calls in place of each public transform."""

from functools import partial
from typing import Any

import optree

from flattape.lifting.bytecode.tables import live_tracer
from flattape.lifting.hooks.calls import call
from flattape.replay.capture.callees import TRANSFORMS, as_user_code
from flattape.replay.capture.substitutes.table import SUBSTITUTES
from flattape.replay.rules.ufuncs import stopped
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import Symbol
from flattape.replay.symbols.tensor import Tensor
from flattape.transforms.checkpoints.api import checkpoint, checkpointed_loop
from flattape.transforms.core.user_code import Function
from flattape.transforms.custom.decorator import custom_vjp
from flattape.transforms.custom.estimated import by_differences
from flattape.transforms.derivatives import grad, jvp, value_and_grad, vjp
from flattape.transforms.hvp import hvp
from flattape.transforms.jacobians import hessian, jacobian
from flattape.transforms.jitted import is_compiled_within, jit
from flattape.transforms.mapped import vmap
from flattape.transforms.parallel.api import parallel_sum
from flattape.transforms.solvers.odes import odeint
from flattape.transforms.solvers.roots import root
from flattape.transforms.stop_gradient import stop_gradient
from flattape.transforms.symbolic import derivatives, lanes


def _unless_compiled(symbolic: Any, function: Function, f: Function, **options: object) -> Function:
    """Return `symbolic` for `f`; or if `f` is `@njit`, a call of the transform's own `function`."""
    if is_compiled_within(f):
        return as_user_code(function)
    return lambda *args, **kwargs: symbolic(f, args, kwargs, **options)


def _inlined(function: Function, f: Function, device: str | None, **options: object) -> Function:
    """Make a jitted function a part of the trace around it, which takes over a wish for the GPU."""
    if device == "cuda" and live_tracer.get().device is None:
        live_tracer.get().device = device
    return partial(call, f)


def _stop_gradient(x: Any) -> object:
    def leaf(value: object) -> object:
        if not isinstance(value, Symbol | float | int | str):
            raise TypeError("stop_gradient cannot look into an object")
        if not isinstance(value, Tensor | Scalar) or value.is_constant():
            return value
        result = stopped(value)
        if type(value) is Tensor and type(result) is Tensor:
            # They are one array, unless a derivative is being taken.
            value.memory.is_frozen = result.memory.is_frozen = True
        return result

    return optree.tree_map(leaf, x)


_function: Function
for _transform, _symbolic in {
    grad: partial(derivatives.gradient, with_value=False),
    value_and_grad: partial(derivatives.gradient, with_value=True),
    hvp: derivatives.hessian_product,
    jacobian: derivatives.jacobian,
    vmap: lanes.in_lanes,
}.items():
    TRANSFORMS[_transform] = partial(_unless_compiled, _symbolic)
TRANSFORMS[jit] = _inlined
for _transform in (checkpoint, by_differences):
    TRANSFORMS[_transform] = lambda function, f, **options: as_user_code(function)

SUBSTITUTES[jvp], SUBSTITUTES[vjp] = derivatives.jvp, derivatives.vjp
SUBSTITUTES[stop_gradient] = _stop_gradient
for _function in (root, odeint, checkpointed_loop, parallel_sum):
    SUBSTITUTES[_function] = as_user_code(_function)
SUBSTITUTES[custom_vjp.__call__] = lambda self, *args, **kwargs: as_user_code(self)(*args, **kwargs)
# These only make functions.
for _function in (grad, value_and_grad, hvp, jacobian, hessian, jit, vmap, checkpoint, custom_vjp):
    SUBSTITUTES[_function] = _function
SUBSTITUTES[by_differences] = by_differences
SUBSTITUTES[custom_vjp.defvjp] = derivatives.define_vjp
