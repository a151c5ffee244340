"""Checks the `step` of `by_differences`, and finds each argument's name and share of it."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np
import optree

from flattape.eager.values.traced import Traced
from flattape.errors import ArgumentError, describe, name_of
from flattape.tape.recording import refused
from flattape.transforms.core.user_code import Function

Step: TypeAlias = "float | np.ndarray | Sequence[Step] | Mapping[str, Step] | None"

_FORMS = (
    "Pass a positive number, or None to have it chosen. For a step per argument, pass a tuple by "
    "position or a dict by name; for a step per entry, an np.array."
)


def checked(step: Any) -> Step:
    """Return a copy of `step` in floats and float arrays, or raise if one of them is no step."""

    def leaf_of(leaf: Any) -> float | np.ndarray:
        array = np.array(None if isinstance(leaf, Traced) else leaf)
        if array.dtype.kind not in "iuf" or not ((array > 0) & np.isfinite(array)).all():
            raise ArgumentError(describe(f"A step cannot be {leaf!r}.", _FORMS))
        return array.astype(float) if array.ndim else float(array)

    return cast(Step, optree.tree_map(leaf_of, step))


def leaves_with_steps(
    f: Function, step: Step, args: tuple[object, ...], kwargs: dict[str, object]
) -> Iterator[tuple[object, str, np.ndarray]]:
    """Yield the leaves of the arguments, each with its name and its steps; NaN stands for None."""
    parameters = _parameters(f)
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names = positional + [f"args[{i}]" for i in range(len(positional), len(args))]
    given = dict(zip(names, args, strict=False)) | kwargs
    if isinstance(step, Mapping):
        if unknown := step.keys() - {p.name for p in parameters} - given.keys():
            _fail(f"step has the key {unknown.pop()!r}, which is no parameter of {name_of(f)}.")
        steps = step
    elif isinstance(step, Sequence):
        if not len(args) <= len(step) <= len(names):
            _fail(f"step has {len(step)} items, but {name_of(f)} got {len(args)} by position.")
        steps = dict(zip(names, step, strict=False))
    else:
        steps = dict.fromkeys(given, step)
    for name, argument in given.items():
        yield from _spread(name, argument, steps.get(name))


def _parameters(f: Function) -> list[inspect.Parameter]:
    with suppress(ValueError):  # compiled code need not have a signature
        return list(inspect.signature(f).parameters.values())
    return []


def _spread(name: str, argument: Any, step: Any) -> Iterator[tuple[object, str, np.ndarray]]:
    """Yield the leaves of one argument. A leaf of its `step` serves a whole subtree."""
    steps, structure = optree.tree_flatten(step, none_is_leaf=True)
    try:
        subtrees: list[Any] = structure.flatten_up_to(argument)
    except ValueError:
        _fail(f"The step for {name} has the structure {structure}, which {name} does not.")
    for place, subtree, part in zip(structure.accessors(), subtrees, steps, strict=True):
        for path, leaf in zip(*optree.tree_flatten_with_accessor(subtree)[:2], strict=True):
            yield leaf, path.codify(place.codify(name)), np.array(part, float)


def broadcast(name: str, steps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a flat array with a step for each entry of the leaf of this name and shape."""
    with suppress(ValueError):
        return np.broadcast_to(steps, shape).ravel()
    _fail(f"The step for {name} has shape {steps.shape}, but {name} has shape {shape}.")


def _fail(cause: str) -> NoReturn:
    raise refused(ArgumentError(describe(cause, _FORMS)))
