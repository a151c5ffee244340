"""Handles stacks of matrices: the leading axes over which an operation loops and broadcasts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flattape.eager.values.operands import words_of
from flattape.eager.values.stand_in import Real, RealArray, Shape


def stack_of(shapes: Sequence[Shape], cores: Sequence[int]) -> Shape:
    """Broadcast the shapes of the operands, less the last `cores` axes of each."""
    stacks = [shape[:-core] for shape, core in zip(shapes, cores, strict=True) if len(shape) > core]
    return np.broadcast_shapes(*stacks) if stacks else ()


def is_seeded(derivative: Real) -> np.ndarray:
    """Return a mask of the entries that are not plain zeros. A traced zero is a NaN, so counts."""
    return np.asarray(words_of(derivative)) != 0


class Members:
    """The members of a stack that a sweep has reached.

    The others are left out of the work, so that a NaN or a singular matrix among them does no harm.
    """

    def __init__(self, stack: Shape, seeds: Sequence[RealArray | None]) -> None:
        self._live = np.zeros(stack, bool)
        for seed in seeds:
            if seed is not None:
                self._live |= is_seeded(seed).reshape(*stack, -1).any(axis=-1)
        self._is_all = self._live.all()

    def pick(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Return the reached members of each array."""
        return arrays if self._is_all else [None if x is None else x[self._live] for x in arrays]

    def put_back(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Undo `pick`, with zeros for the members that were left out."""
        return arrays if self._is_all else [None if x is None else self._spread(x) for x in arrays]

    def sum_to(
        self, arrays: Sequence[RealArray | None], shapes: Sequence[Shape]
    ) -> list[RealArray | None]:
        """Undo the broadcasting of operands of these shapes."""
        return [
            x if x is None or x.shape == shape else unbroadcast(x, shape)
            for x, shape in zip(arrays, shapes, strict=True)
        ]

    def _spread(self, picked: RealArray) -> RealArray:
        whole = np.zeros_like(picked, shape=self._live.shape + picked.shape[1:])
        whole[self._live] = picked
        return whole


def broadcast_axes(full: Shape, shape: Shape) -> tuple[int, ...]:
    """Return the axes of `full` along which an array of `shape` is repeated."""
    padded = (1,) * (len(full) - len(shape)) + shape
    return tuple(i for i, size in enumerate(full) if size != padded[i])


def unbroadcast(array: RealArray, shape: Shape) -> RealArray:
    """Sum `array` back to a `shape` that broadcasts to its own."""
    return np.reshape(np.sum(array, broadcast_axes(array.shape, shape)), shape)
