"""The axes of `vmap`: taking arguments apart into lanes, and putting results together."""

import operator
from typing import Any, NamedTuple

import numpy as np
import optree

from flattape.device import is_on_device
from flattape.errors import ArgumentError, OutputTypeError, describe
from flattape.lifting.hooks.calls import call_lifted
from flattape.lifting.hooks.views import traced_views
from flattape.transforms.core.results import summary


def check_axes(name: str, axes: Any) -> None:
    for axis in optree.tree_leaves(axes):
        if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
            fix = "Pass an integer, None, or a tuple, list or dict of them."
            raise ArgumentError(describe(f"{name} cannot have {axis!r} for an axis.", fix))


def _by_axis(name: str, axes: Any, tree: Any, what: str) -> tuple[Any, list[tuple[Any, Any]]]:
    """The structure of `axes`, and each axis with the part of `tree` that it is for."""
    leaves, prefix = optree.tree_flatten(axes, none_is_leaf=True)
    try:
        return prefix, list(zip(leaves, prefix.flatten_up_to(tree), strict=True))
    except ValueError:
        cause = f"{name} does not fit {what}."
        raise ArgumentError(describe(cause, "Give one axis for all, or one for each.")) from None


def _moved(name: str, array: Any, source: int, target: int) -> Any:
    axis = source or target
    if not -np.ndim(array) <= axis < np.ndim(array):
        cause = f"{name} has the axis {axis} for a value of shape {np.shape(array)}."
        raise ArgumentError(describe(cause, "Use None for what all lanes share."))
    return np.moveaxis(array, source, target) if axis else array


class Arguments(NamedTuple):
    mapped: tuple[Any, ...]  # arrays, with the lanes first
    shared: tuple[Any, ...]
    layout: tuple[Any, ...]  # the structure of the axes, and then that of each part or None

    def of_lane(self, leaves: Any) -> tuple[Any, Any]:
        """The positional and keyword arguments, given a value for each mapped array."""
        leaves, shared = iter(leaves), iter(self.shared)
        parts = [
            next(shared) if x is None else x.unflatten([next(leaves) for _ in range(x.num_leaves)])
            for x in self.layout[1:]
        ]
        return self.layout[0].unflatten(parts)

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.mapped[0])


def split(in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    axes = tuple(in_axes) if type(in_axes) is list else in_axes
    what = f"the {len(args)} positional arguments"
    prefix, parts = _by_axis("in_axes", (axes, 0), (args, kwargs), what)
    mapped, shared, structures = [], [], []
    for axis, part in parts:
        leaves, structure = ([], None) if axis is None else optree.tree_flatten(part)
        mapped += [_moved("in_axes", _as_array(x), operator.index(axis), 0) for x in leaves]
        shared += [part] * (axis is None)
        structures.append(structure)
    lengths = sorted({len(array) for array in mapped})
    if len(lengths) != 1:
        cause = f"The mapped axes have the lengths {lengths}." if lengths else "No axis is mapped."
        raise ArgumentError(describe(cause, "Map at least one axis, and only axes of one length."))
    return Arguments(tuple(mapped), tuple(shared), (prefix, *structures))


def _as_array(leaf: Any) -> Any:
    if is_on_device(leaf):
        return leaf
    return traced_views(leaf) if isinstance(leaf, np.ndarray | float) else np.asarray(leaf)


def check_alike(structures: list[Any], shapes: list[Any]) -> None:
    if any(x != structures[0] for x in structures) or any(x != shapes[0] for x in shapes):
        cause = "The lanes of vmap have results of different structures or shapes."
        raise OutputTypeError(describe(cause, "Return the same shapes on every branch."))


def stacked(results: list[Any], stack: Any = None) -> Any:
    """One result with the lanes first, from a result for each."""
    if all(type(result) is float for result in results):
        return np.array(results)
    leaves, structures = zip(*map(optree.tree_flatten, results), strict=True)
    check_alike(list(structures), [[getattr(x, "shape", ()) for x in lane] for lane in leaves])
    for leaf in leaves[0]:
        check_numeric(leaf)
    stack = stack or (lambda lanes: call_lifted(np.array, lanes))
    return structures[0].unflatten([stack(list(lanes)) for lanes in zip(*leaves, strict=True)])


def check_numeric(leaf: Any) -> None:
    if not isinstance(leaf, np.ndarray | np.generic | float | int | complex):
        cause = f"vmap cannot stack the result {summary(leaf)}."
        raise OutputTypeError(describe(cause, "Return numbers, arrays or pytrees of them."))


def arranged(out_axes: Any, result: Any) -> Any:
    """With the lanes, which come first, where they are wanted."""

    def placed(axis: Any, leaf: Any) -> Any:
        if axis is not None:
            return _moved("out_axes", leaf, 0, operator.index(axis))
        if not len(leaf) or not np.all((leaf == leaf[0]) | (np.isnan(leaf) & np.isnan(leaf[0]))):
            cause = "out_axes is None for a result that differs between lanes."
            raise ArgumentError(describe(cause, "Give it an axis."))
        return leaf[0]

    if type(out_axes) is int and out_axes == 0:
        return result
    prefix, parts = _by_axis("out_axes", out_axes, result, "the function's result")
    return prefix.unflatten(
        [optree.tree_map(lambda x, a=axis: placed(a, x), part) for axis, part in parts]
    )
