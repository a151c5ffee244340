"""A plain call in place of a replay, for arguments that hold CuPy arrays."""

from collections.abc import Callable
from operator import is_
from typing import Any

import numpy as np
import optree

from flattape.device import cuda_device, is_cupy_loaded, is_on_device
from flattape.errors import ArgumentError, describe


def on_host(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """It gets read-only copies of CuPy arrays. If there were any, its arrays go to the device."""
    given = [*args, *kwargs.values()]
    held = [i for i, x in enumerate(given) if holds_device_arrays(x)] if is_cupy_loaded() else []
    if not held:
        return function(*args, **kwargs)
    for i in held:
        given[i] = optree.tree_map(to_host, given[i])
    copies: Any = [given[i] for i in held]
    before = optree.tree_leaves(copies)
    result = function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
    after = optree.tree_leaves(copies)
    if len(after) != len(before) or not all(map(is_, after, before)):
        cause = "A call that could not be replayed has changed a container of CuPy arrays."
        raise ArgumentError(describe(cause, "Return the new values instead."))
    return to_device(result)


def holds_device_arrays(tree: Any) -> bool:
    return any(map(is_on_device, optree.tree_leaves(tree)))


def to_host(leaf: Any) -> Any:
    if is_on_device(leaf):
        leaf = cuda_device().download(leaf)
        leaf.flags.writeable = False  # the original would not see a write
    return leaf


def to_device(tree: Any) -> Any:
    def moved(leaf: Any) -> Any:
        is_numeric = type(leaf) is np.ndarray and leaf.dtype.kind in "biufc"
        return cuda_device().upload(leaf)[0] if is_numeric else leaf

    return optree.tree_map(moved, tree)
