"""Wraps a function as a `torch.autograd.Function`."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import optree
from numpy.typing import ArrayLike

from flattape.eager.values.stand_in import Real
from flattape.errors import ArgumentError, describe
from flattape.interop.flat_calls import (
    Flat,
    Pullback,
    Repeatable,
    as_argument,
    as_results,
    frozen,
    library,
    linearized,
    of_moving,
    repeated,
    replaced,
    reverse_of,
)
from flattape.interop.subnormals import keeping_subnormals
from flattape.interop.torch_modes import as_one_node, check_has_values, is_traced, tensor_check
from flattape.lifting.hooks.calls import call_lifted
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.derivatives import jvp as pushed_forward

if TYPE_CHECKING:
    from torch import Tensor
    from torch._functorch.autograd_function import VmapInfo
    from torch.autograd import Function as TorchFunction
    from torch.autograd.function import FunctionCtx


def to_torch(f: Function) -> Function:
    """Wrap `f` for PyTorch's tensors, with derivatives of any order.

    `f` gets float64 arrays, and floats for 0-d tensors. Arguments and results are pytrees. What is
    not a tensor is passed on as it is.
    """
    check_callable("to_torch", f)
    library("torch", "to_torch")
    return _Layer(f)


class _Layer:
    """The function that `to_torch` returns. It is an object so that it can be pickled."""

    def __init__(self, f: Function) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f

    def __reduce__(self) -> tuple[Callable[[Function], Function], tuple[Function]]:
        return to_torch, (self._f,)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        compiler = library("torch", "to_torch").compiler
        call = compiler.disable(self._call) if compiler.is_compiling() else self._call
        return call((args, kwargs))

    def _call(self, given: Any) -> object:
        torch = library("torch", "to_torch")
        leaves: list[Any]
        structure: Any  # optree's stubs make what it unflattens a tree that cannot be unpacked
        leaves, structure = optree.tree_flatten(given)
        if proxies := [leaf for leaf in leaves if isinstance(leaf, torch.fx.Proxy)]:
            tracer = proxies[0].tracer  # of `symbolic_trace`, whose graph will make this call
            return tracer.create_proxy("call_function", lambda x: self._call(x), (given,), {})
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        f, found = self._f, list[optree.PyTreeSpec]()
        is_recording, in_trace = torch.is_grad_enabled(), is_traced()
        kept = frozen(leaves) if is_recording else leaves

        def flat(others: "list[object]", *values: ArrayLike) -> "list[Real]":
            args, kwargs = structure.unflatten(replaced(others, positions, values))
            with tensor_check()(is_recording, in_trace):
                results, outputs = optree.tree_flatten(call_lifted(f, *args, **kwargs))
            found[:] = [outputs]
            return as_results(results)

        both = Repeatable(f, functools.partial(flat, leaves), lambda *x: flat(frozen(kept), *x))
        results = _applied(both, *[leaves[i] for i in positions])
        return found[0].unflatten(results)


class _Call:
    """A flat call, with what `forward` leaves for `backward`."""

    def __init__(self, flat: Flat, moving: list[int]) -> None:
        self.flat, self.moving = flat, moving
        self.pullback: Pullback | None = None


def _applied(flat: Flat, *tensors: "Tensor") -> tuple["Tensor", ...]:
    """Run a flat call on tensors, as an operation that PyTorch can differentiate and trace."""
    is_recording = library("torch", "to_torch").is_grad_enabled()
    moving = [i for i, tensor in enumerate(tensors) if is_recording and tensor.requires_grad]
    return _function().apply(_Call(flat, moving), *tensors)


@functools.cache
def _function() -> "type[TorchFunction]":
    torch = library("torch", "to_torch")

    class Flattape(torch.autograd.Function):  # type: ignore[name-defined]
        forward = staticmethod(_forward)
        setup_context = staticmethod(_setup_context)
        backward = staticmethod(_backward)
        jvp = staticmethod(_jvp)
        vmap = staticmethod(_vmap)

    return Flattape


def _forward(call: _Call, *tensors: "Tensor") -> tuple["Tensor", ...]:
    def again(*tensors: "Tensor") -> tuple["Tensor", ...]:
        return _applied(call.flat, *tensors)

    return as_one_node(functools.partial(_results, call), again, tensors)


@keeping_subnormals()
def _results(call: _Call, *tensors: "Tensor") -> tuple["Tensor", ...]:
    values = list(map(_to_numpy, tensors))
    if not call.moving:
        return _like(tensors, call.flat(*values))
    results, call.pullback = linearized(call.flat, values, call.moving)
    return _like(tensors, results)


def _setup_context(
    context: "FunctionCtx", inputs: tuple["_Call | Tensor", ...], outputs: tuple["Tensor", ...]
) -> None:
    context.call = inputs[0]
    # A graph of `torch.jit.trace` makes the same call for each of its runs.
    context.pullback, context.call.pullback = context.call.pullback, None
    context.save_for_backward(*inputs[1:])
    context.save_for_forward(*inputs[1:])


def _backward(context: "FunctionCtx", *cotangents: "Tensor") -> tuple["Tensor | None", ...]:
    torch = library("torch", "to_torch")
    call, tensors = context.call, context.saved_tensors
    moving = [i for i, needs in enumerate(context.needs_input_grad[1:]) if needs]
    # The tape goes with its first use, as PyTorch's own buffers do.
    pullback, context.pullback = context.pullback, None
    is_plain = not (torch.is_grad_enabled() or torch._C._are_functorch_transforms_active())
    if pullback and is_plain and moving == call.moving and not is_traced():
        with keeping_subnormals():
            found = _like(tensors, pullback(list(map(_to_numpy, cotangents))))
    else:
        found = _applied(reverse_of(call.flat, len(tensors), moving), *tensors, *cotangents)
    found = tuple(x.to(tensors[i]) for i, x in zip(moving, found, strict=True))
    return None, *replaced([None] * len(tensors), moving, found)


def _jvp(context: "FunctionCtx", _: None, *tangents: "Tensor | None") -> tuple["Tensor", ...]:
    flat, tensors = repeated(context.call.flat), context.saved_tensors
    moving = [i for i, x in enumerate(tangents) if x is not None and tensors[i].is_floating_point()]

    def forward_mode(*values: ArrayLike) -> "list[Real]":
        f, primals = of_moving(flat, values[: len(tensors)], moving), [values[i] for i in moving]
        return pushed_forward(f, primals, values[len(tensors) :])[1]

    return _applied(forward_mode, *tensors, *[tangents[i] for i in moving])


def _vmap(
    info: "VmapInfo", axes: tuple[int | None, ...], call: _Call, *tensors: "Tensor"
) -> tuple[tuple["Tensor", ...], tuple[int, ...]]:
    torch = library("torch", "to_torch")
    pairs = list(zip(tensors, axes[1:], strict=True))
    if not info.batch_size:
        results = _without_lanes(call.flat, pairs)
        return results, (0,) * len(results)
    lanes = [
        _applied(call.flat, *[x if axis is None else x.select(axis, i) for x, axis in pairs])
        for i in range(info.batch_size)
    ]
    results = tuple(map(torch.stack, zip(*lanes, strict=True)))
    return results, (0,) * len(results)


def _without_lanes(flat: Flat, pairs: list[tuple["Tensor", int | None]]) -> tuple["Tensor", ...]:
    """Return empty results for tensors and their axes, shaped by a lane with ones for floats."""
    lane = [
        x if axis is None else (x.sum(axis) + x.is_floating_point()).to(x.dtype)
        for x, axis in pairs
    ]
    try:
        with np.errstate(all="ignore"):
            return tuple(x.unsqueeze(0)[:0] for x in _applied(flat, *lane))
    except Exception as error:
        cause = f"vmap has no lanes, and ones did not show the shapes of the results: {error}"
        raise ArgumentError(describe(cause, "Handle the empty case before the call.")) from error


def _to_numpy(tensor: "Tensor") -> np.ndarray | complex:
    check_has_values(tensor)
    tensor = tensor.double() if tensor.is_floating_point() else tensor
    return as_argument(tensor.numpy(force=True))


def _like(tensors: Sequence["Tensor"], arrays: Sequence[Real]) -> tuple["Tensor", ...]:
    """Convert arrays to tensors with the common float type of `tensors`, on the first's device."""
    torch = library("torch", "to_torch")
    dtypes = [x.dtype for x in tensors if x.is_floating_point()] or [torch.float64]
    dtype = functools.reduce(torch.promote_types, dtypes)
    device = tensors[0].device if tensors else None
    return tuple(torch.from_numpy(np.array(x, np.float64)).to(device, dtype) for x in arrays)
