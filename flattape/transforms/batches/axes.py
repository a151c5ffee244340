"""Takes the arguments of `vmap` apart into lanes, and puts the results together, by their axes."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import optree

from flattape.device import DeviceArray, is_on_device
from flattape.eager.values.stand_in import Real, RealArray, Shape
from flattape.errors import ArgumentError, OutputTypeError, describe
from flattape.lifting.hooks.calls import call_lifted
from flattape.lifting.hooks.views import traced_views
from flattape.transforms.core.results import summary

MappedArray = RealArray | DeviceArray  # plain, traced, a symbol, or on a GPU


def check_axes(name: str, axes: Any) -> None:
    for axis in optree.tree_leaves(axes):
        if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
            fix = "Pass an integer, None, or a tuple, list or dict of them."
            raise ArgumentError(describe(f"{name} cannot have {axis!r} for an axis.", fix))


def _by_axis(
    name: str, axes: Any, tree: Any, what: str
) -> tuple[optree.PyTreeSpec, list[tuple[Any, Any]]]:
    """Return the structure of `axes`, and each axis or None with its part of `tree`."""
    leaves, prefix = optree.tree_flatten(axes, none_is_leaf=True)
    try:
        return prefix, list(zip(leaves, prefix.flatten_up_to(tree), strict=True))
    except ValueError:
        cause = f"{name} does not fit {what}."
        raise ArgumentError(describe(cause, "Give one axis for all, or one for each.")) from None


def _moved(name: str, array: MappedArray, source: int, target: int) -> MappedArray:
    axis = source or target
    if not -np.ndim(array) <= axis < np.ndim(array):
        cause = f"{name} has the axis {axis} for a value of shape {np.shape(array)}."
        raise ArgumentError(describe(cause, "Use None for what all lanes share."))
    return np.moveaxis(array, source, target) if axis else array


class Arguments(NamedTuple):
    """The arguments of a mapped call, sorted into those with lanes and those that all share."""

    mapped: tuple[MappedArray, ...]  # arrays, with the lanes first
    shared: tuple[object, ...]
    layout: tuple[Any, ...]  # the structure of the axes, and then that of each part or None

    def of_lane(self, leaves: Iterable[object]) -> tuple[tuple[object, ...], dict[str, object]]:
        """Return the positional and keyword arguments, given a value for each mapped array."""
        leaves, shared = iter(leaves), iter(self.shared)
        parts = [
            next(shared) if x is None else x.unflatten([next(leaves) for _ in range(x.num_leaves)])
            for x in self.layout[1:]
        ]
        return self.layout[0].unflatten(parts)

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.mapped[0])


def split(in_axes: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
    """Sort a call's arguments by `in_axes`, and check that the mapped axes have one length."""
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


def _as_array(leaf: object) -> MappedArray:
    if is_on_device(leaf):
        return leaf
    return traced_views(leaf) if isinstance(leaf, np.ndarray | float) else np.asarray(leaf)


def check_alike(structures: list[optree.PyTreeSpec], shapes: list[list[Shape]]) -> None:
    """Raise unless all the lanes' results have the same structure and shapes."""
    if any(x != structures[0] for x in structures) or any(x != shapes[0] for x in shapes):
        cause = "The lanes of vmap have results of different structures or shapes."
        raise OutputTypeError(describe(cause, "Return the same shapes on every branch."))


def stacked(results: list[Any], stack: Callable[[list[Any]], RealArray] | None = None) -> object:
    """Join a result for each lane into one with the lanes first. `stack` does that for a leaf."""
    if all(type(result) is float for result in results):
        return np.array(results)
    leaves, structures = zip(*map(optree.tree_flatten, results), strict=True)
    check_alike(list(structures), [[getattr(x, "shape", ()) for x in lane] for lane in leaves])
    for leaf in leaves[0]:
        check_numeric(leaf)
    stack = stack or (lambda lanes: call_lifted(np.array, lanes))
    return structures[0].unflatten([stack(list(lanes)) for lanes in zip(*leaves, strict=True)])


def check_numeric(leaf: object) -> None:
    if not isinstance(leaf, np.ndarray | np.generic | float | int | complex):
        cause = f"vmap cannot stack the result {summary(leaf)}."
        raise OutputTypeError(describe(cause, "Return numbers, arrays or pytrees of them."))


def arranged(out_axes: object, result: object) -> object:
    """Move the lanes of `result` from its first axes to `out_axes`."""

    def placed(axis: "int | None", leaf: MappedArray) -> "Real | DeviceArray":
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
