"""Keeps PyTorch's tracers and derivatives from losing sight of a tensor that NumPy reads."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import optree

from flattape.errors import InputTypeError, LostDerivativeError, describe
from flattape.interop.flat_calls import library
from flattape.transforms.core.user_code import Function

if TYPE_CHECKING:
    from torch import Tensor
    from torch.overrides import TorchFunctionMode

Operation = Callable[..., tuple["Tensor", ...]]
_AS_ARGUMENT = "Pass it by itself or in a dict, list or tuple"
_VIEWS = "T", "mT", "H", "mH", "real", "imag"


def _torch() -> ModuleType:
    return library("torch", "to_torch")


def _proxies() -> ModuleType:
    return library("torch.fx.experimental.proxy_tensor", "to_torch")


def _is_in_make_fx() -> bool:
    """Say whether `make_fx` is tracing, without loading it, which is slow."""
    torch = _torch()
    key = torch._C._TorchDispatchModeKey.PROXY
    return bool(torch._C._get_dispatch_mode(key) or torch._ops._get_dispatch_mode_pre_dispatch(key))


def is_traced() -> bool:
    """Say whether the present operations go into a graph that will be run on other tensors."""
    return _is_in_make_fx() or _torch().jit.is_tracing()


def as_one_node(
    now: Operation, later: Operation, tensors: Sequence["Tensor"]
) -> tuple["Tensor", ...]:
    """Return `now(*tensors)`. A graph of `make_fx` gets a call of `later`, and not the numbers."""
    if not _is_in_make_fx():
        return now(*tensors)
    proxies = _proxies()
    tracer = proxies.get_proxy_mode().tracer
    with proxies.disable_proxy_modes_tracing():
        results = now(*tensors)
    node = tracer.create_proxy("call_function", later, tuple(map(tracer.unwrap_proxy, tensors)), {})
    return proxies.track_tensor_tree(results, node, constant=None, tracer=tracer)


def check_has_values(tensor: "Tensor") -> None:
    torch = _torch()
    is_fake = type(tensor) is not torch.Tensor and torch._subclasses.fake_tensor.is_fake(tensor)
    if is_fake or tensor.is_meta:
        cause = (
            "This tensor has a shape but no values, as in torch.export, and to_torch needs them."
        )
        fix = 'Trace with real tensors, as make_fx(tracing_mode="real") and torch.compile do.'
        raise InputTypeError(describe(cause, fix))


@functools.cache
def tensor_check() -> "type[TorchFunctionMode]":
    """Return the class of a mode that refuses tensors which should be arguments of the call."""
    torch = _torch()

    class TensorCheck(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __init__(self, is_recording: bool, in_trace: bool) -> None:
            self._is_recording, self._in_trace = is_recording, in_trace
            self._made: dict[int, object] = {}  # within the call, if that is traced

        def __torch_function__(
            self, func: Function, _: object, args: Any = (), kwargs: Any = None
        ) -> object:
            name = func.__name__
            attribute = getattr(getattr(func, "__self__", None), "__name__", "")
            name = attribute if name == "__get__" and attribute in (*_VIEWS, "data") else name
            if name not in ("__get__", "__len__", "dim", "size"):
                for leaf in optree.tree_leaves(args) + optree.tree_leaves(kwargs):
                    if isinstance(leaf, torch.Tensor) and id(leaf) not in self._made:
                        _check(leaf, name in ("detach", "data"), self._is_recording, self._in_trace)
            result = func(*args, **kwargs or {})
            if self._in_trace:
                self._made.update((id(x), x) for x in optree.tree_leaves(result))
            return result

    return TensorCheck


def _check(tensor: "Tensor", is_detached: bool, is_recording: bool, in_trace: bool) -> None:
    """Raise if PyTorch follows a tensor which the function reads, but has not been given."""
    functorch, layers = _torch()._C._functorch, [tensor]
    while functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(functorch.get_unwrapped(layers[-1]))
    if in_trace or any(map(functorch.is_batchedtensor, layers)):
        cause = "PyTorch is tracing or mapping, but this tensor is not an argument of the call."
        raise LostDerivativeError(describe(cause, f"{_AS_ARGUMENT}."))
    if is_detached:
        return
    if any((is_recording and x.requires_grad) or _has_tangent(x) for x in layers):
        cause = "This tensor has a derivative, but is not an argument of the call."
        raise LostDerivativeError(describe(cause, f"{_AS_ARGUMENT}; or use tensor.detach()."))


def _has_tangent(tensor: "Tensor") -> bool:
    forward_ad, unpack = _torch().autograd.forward_ad, _torch().ops.aten._unpack_dual.default
    if (level := forward_ad._current_level) < 0:
        return False
    with forward_ad._set_fwd_grad_enabled(True):  # it is off within an autograd.Function
        # The dispatcher would first take off the wrapper of `torch.func`, which has the tangent.
        return unpack.decompose(tensor, level)[1] is not None
