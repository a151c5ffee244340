"""Makes a plain call in place of a replay, for a function or arguments that hold CuPy arrays."""

from typing import Any

import numpy as np
import optree

from flattape.device import DeviceArray, cuda_device, is_cupy_loaded, is_on_device, template_of
from flattape.eager.values.layout import in_order_of
from flattape.eager.values.operands import holds_traced
from flattape.errors import ArgumentError, describe
from flattape.introspect.objects import ObjectGraph
from flattape.lifting.hooks.calls import call_lifted
from flattape.transforms.core.user_code import Function


def on_host(
    function: Function, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[object, bool]:
    """Call `function` with read-only host copies of any CuPy arrays that it can reach.

    Return its result, and whether there were such arrays.
    """
    graph = ObjectGraph((function, args, kwargs) if is_cupy_loaded() else None)
    copies = {key: to_host(item) for key, item in graph.objects.items() if is_on_device(item)}
    if not copies:
        return call_lifted(function, *args, **kwargs), False
    made = graph.edited(copies, ())
    call, after = made[next(iter(graph.objects))], ObjectGraph(list(made.values()))
    result = call_lifted(call[0], *call[1], **call[2])
    # Neither an original nor its copy would see a change to the other.
    if graph.changed() & made.keys() or after.changed() & set(map(id, made.values())):
        cause = "A call that could not be replayed has changed a container of CuPy arrays."
        raise ArgumentError(describe(cause, "Return the new values instead."))
    return to_device(result) if holds_device_arrays((args, kwargs)) else result, True


def holds_device_arrays(root: object) -> bool:
    return is_cupy_loaded() and any(map(is_on_device, ObjectGraph(root).objects.values()))


def to_host(array: DeviceArray) -> np.ndarray:
    """Return a read-only copy of a CuPy array, with its axes in the same order in memory."""
    copy = in_order_of(template_of(array), cuda_device().download(array))
    copy.flags.writeable = False  # the original would not see a write
    return copy


def to_device(tree: Any) -> Any:
    """Move a pytree's arrays to the GPU, unless part of it is on a tape, and so on the host."""

    def moved(leaf: Any) -> object:
        is_numeric = type(leaf) is np.ndarray and leaf.dtype.kind in "biufc"
        return cuda_device().upload(leaf)[0] if is_numeric else leaf

    return tree if holds_traced(optree.tree_leaves(tree)) else optree.tree_map(moved, tree)
