"""A function as a `torch.autograd.Function`."""

import functools
from contextlib import nullcontext
from typing import Any

import numpy as np
import optree

from flattape.errors import LostDerivativeError, describe
from flattape.interop.flat_calls import (
    Flat,
    Repeatable,
    as_argument,
    as_results,
    frozen,
    library,
    linearized,
    pullback_of,
    repeated,
    replaced,
)
from flattape.lifting.hooks.calls import call_lifted
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.derivatives import jvp as pushed_forward


def to_torch(f: Function) -> Function:
    """`f` for tensors, with derivatives of any order. It gets float64 arrays, and floats for 0-d.

    Arguments and results are pytrees. What is not a tensor is passed on as it is.
    """
    check_callable("to_torch", f)
    library("torch", "to_torch")
    return _Layer(f)


class _Layer:
    def __init__(self, f: Function) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f

    def __reduce__(self) -> Any:
        return to_torch, (self._f,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiler = library("torch", "to_torch").compiler
        call = compiler.disable(self._call) if compiler.is_compiling() else self._call
        return call((args, kwargs))

    def _call(self, given: Any) -> Any:
        torch = library("torch", "to_torch")
        leaves: list[Any]
        leaves, structure = optree.tree_flatten(given)
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        f, found = self._f, list[Any]()
        is_recording = torch.is_grad_enabled()
        kept = frozen(leaves) if is_recording else leaves

        def flat(others: list[Any], *values: Any) -> list[Any]:
            args, kwargs = structure.unflatten(replaced(others, positions, values))
            with _watch()() if is_recording else nullcontext():
                results, outputs = optree.tree_flatten(call_lifted(f, *args, **kwargs))
            found[:] = [outputs]
            return as_results(results)

        both = Repeatable(f, functools.partial(flat, leaves), lambda *x: flat(frozen(kept), *x))
        results = _applied(both, *[leaves[i] for i in positions])
        return found[0].unflatten(results)


@functools.cache
def _watch() -> Any:
    torch = library("torch", "to_torch")

    class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        """A tensor that the function finds by itself would get no gradient."""

        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_harmless = func.__name__ in ("__get__", "__len__", "detach", "dim", "size")
            leaves = [] if is_harmless else optree.tree_leaves(args)
            if any(isinstance(x, torch.Tensor) and x.requires_grad for x in leaves):
                cause = "This tensor requires a gradient, but is not an argument of the call."
                fix = "Pass it by itself or in a dict, list or tuple; or use tensor.detach()."
                raise LostDerivativeError(describe(cause, fix))
            return func(*args, **kwargs or {})

    return Watch


class _Call:
    """What `forward` leaves for `backward`."""

    def __init__(self, flat: Flat, moving: list[int]) -> None:
        self.flat, self.moving = flat, moving
        self.pullback: Any = None


def _applied(flat: Flat, *tensors: Any) -> tuple[Any, ...]:
    is_recording = library("torch", "to_torch").is_grad_enabled()
    moving = [i for i, tensor in enumerate(tensors) if is_recording and tensor.requires_grad]
    return _function().apply(_Call(flat, moving), *tensors)


@functools.cache
def _function() -> Any:
    torch = library("torch", "to_torch")

    class Flattape(torch.autograd.Function):  # type: ignore[name-defined]
        forward = staticmethod(_forward)
        setup_context = staticmethod(_setup_context)
        backward = staticmethod(_backward)
        jvp = staticmethod(_jvp)
        vmap = staticmethod(_vmap)

    return Flattape


def _forward(call: _Call, *tensors: Any) -> tuple[Any, ...]:
    values = list(map(_to_numpy, tensors))
    if not call.moving:
        return _like(tensors, call.flat(*values))
    results, call.pullback = linearized(call.flat, values, call.moving)
    return _like(tensors, results)


def _setup_context(context: Any, inputs: Any, outputs: Any) -> None:
    context.call = inputs[0]
    context.save_for_backward(*inputs[1:])
    context.save_for_forward(*inputs[1:])


def _backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
    torch = library("torch", "to_torch")
    call, tensors = context.call, context.saved_tensors
    moving = [i for i, needs in enumerate(context.needs_input_grad[1:]) if needs]
    # The tape goes with its first use, as PyTorch's own buffers do.
    pullback, call.pullback = call.pullback, None
    is_plain = not (torch.is_grad_enabled() or torch._C._are_functorch_transforms_active())
    if pullback and is_plain and moving == call.moving:
        found = _like(tensors, pullback(list(map(_to_numpy, cotangents))))
    else:
        found = _applied(pullback_of(call.flat, len(tensors), moving), *tensors, *cotangents)
    found = tuple(x.to(tensors[i]) for i, x in zip(moving, found, strict=True))
    return None, *replaced([None] * len(tensors), moving, found)


def _jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
    flat, tensors = repeated(context.call.flat), context.saved_tensors
    moving = [i for i, x in enumerate(tangents) if x is not None and tensors[i].is_floating_point()]

    def pushforward(*values: Any) -> list[Any]:
        def of_moving(*new: Any) -> list[Any]:
            return call_lifted(flat, *replaced(values[: len(tensors)], moving, new))

        primals = [values[i] for i in moving]
        return pushed_forward(of_moving, primals, values[len(tensors) :])[1]

    return _applied(pushforward, *tensors, *[tangents[i] for i in moving])


def _vmap(info: Any, axes: Any, call: _Call, *tensors: Any) -> Any:
    torch = library("torch", "to_torch")
    pairs = list(zip(tensors, axes[1:], strict=True))
    lanes = [
        _applied(call.flat, *[x if axis is None else x.select(axis, i) for x, axis in pairs])
        for i in range(info.batch_size)
    ]
    results = tuple(map(torch.stack, zip(*lanes, strict=True)))
    return results, (0,) * len(results)


def _to_numpy(tensor: Any) -> Any:
    tensor = tensor.double() if tensor.is_floating_point() else tensor
    return as_argument(tensor.numpy(force=True))


def _like(tensors: Any, arrays: Any) -> tuple[Any, ...]:
    torch = library("torch", "to_torch")
    kinds = [x.dtype for x in tensors if x.is_floating_point()] or [torch.float64]
    dtype = functools.reduce(torch.promote_types, kinds)
    device = tensors[0].device if tensors else None
    return tuple(torch.from_numpy(np.array(x, np.float64)).to(device, dtype) for x in arrays)
