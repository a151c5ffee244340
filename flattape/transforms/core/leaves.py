"""Flattens a function's arguments and results into leaves, and rebuilds them from flat arrays."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from flattape.eager.values.array import Array, wrap
from flattape.eager.values.operands import innermost, real_array, shape_of, words_of
from flattape.eager.values.stand_in import Real
from flattape.eager.values.var import Var
from flattape.errors import ArgumentError, FlattapeError, InputTypeError, describe
from flattape.tape.recording import Recording

_COMMON_LEAVES = frozenset({np.ndarray, float, np.float64, Array, Var})
_FLOAT64 = np.dtype(np.float64)
Structure = optree.PyTreeSpec | None  # None for a bare leaf, which spares the call to optree


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    return ([tree], None) if type(tree) in _COMMON_LEAVES else optree.tree_flatten(tree)


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    return leaves[0] if structure is None else structure.unflatten(leaves)


def real_leaf(leaf: Any, role: str, error: type[FlattapeError] = InputTypeError) -> Real:
    """Convert a leaf to a float64 number or array, unless it is traced. Errors name its `role`."""
    cls = type(leaf)
    if cls in _COMMON_LEAVES and (cls is not np.ndarray or leaf.dtype == np.float64):
        return leaf
    array = real_array(leaf, role, error)
    if array.ndim or isinstance(leaf, np.ndarray):
        return array
    return array[()] if isinstance(leaf, np.generic) else float(array)


class LeafSpan(NamedTuple):
    """A leaf's place in a flat array, with the shape and type to give it when it comes out."""

    start: int
    stop: int
    shape: tuple[int, ...]
    is_array: bool
    dtype: np.dtype | None = None  # set for a float narrower than float64

    def present(self, level: Recording | None, words: np.ndarray) -> Real | np.floating:
        """Make the leaf from a flat array of words of `level`, which nothing else may use."""
        if level is not None:
            return wrap(level, words.reshape(self.shape) if self.is_array else words[0])
        if self.dtype is not None:
            words = words.astype(self.dtype)
        if self.is_array:
            return words if len(self.shape) == 1 else words.reshape(self.shape)
        return words.item() if self.dtype is None else words[0]


def span_for(start: int, real: Real, original: object = None) -> LeafSpan:
    """Return the span of `real` from `start` on, with the dtype of `original` if that is narrow."""
    cls, shape = type(real), shape_of(real)
    is_array = cls is Array or (cls is not Var and isinstance(real, np.ndarray))
    dtype = None if original is real else getattr(original, "dtype", None)
    is_narrow = dtype is not None and dtype is not _FLOAT64 and dtype in (np.float32, np.float16)
    return LeafSpan(start, start + math.prod(shape), shape, is_array, dtype if is_narrow else None)


class Layout(NamedTuple):
    """A pytree whose leaves lie one after another in a flat array."""

    structure: Structure
    spans: list[LeafSpan]

    @property
    def size(self) -> int:
        return self.spans[-1].stop if self.spans else 0

    def unpack(self, level: Recording | None, words: np.ndarray) -> Any:
        """Make the pytree from a flat array of words of `level`. Its leaves are copies."""
        leaves = [span.present(level, words[span.start : span.stop].copy()) for span in self.spans]
        return unflatten(self.structure, leaves)

    def pack(self, tree: Any, role: str, like: str) -> tuple[Recording | None, np.ndarray]:
        """Return the recording of the leaves of `tree`, and their words in a flat array.

        `tree` must have this layout. An error calls it `role`, and says that it must match `like`.
        """
        fix = f"Give it the structure and shapes of {like}."
        leaves: Sequence[object]
        try:
            leaves = [tree] if self.structure is None else self.structure.flatten_up_to(tree)
        except ValueError:
            cause = f"{role} has the structure {optree.tree_structure(tree)}, not {self.structure}."
            raise ArgumentError(describe(cause, fix)) from None
        leaves = [real_leaf(leaf, role) for leaf in leaves]
        words = np.empty(self.size)
        for leaf, span in zip(leaves, self.spans, strict=True):
            if shape_of(leaf) != span.shape:
                cause = f"{role} has shape {shape_of(leaf)}, where {span.shape} is needed."
                raise ArgumentError(describe(cause, fix))
            words[span.start : span.stop].reshape(span.shape)[...] = words_of(leaf)
        return innermost(leaves), words
