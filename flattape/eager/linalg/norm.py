"""Differentiates the norms of vectors and matrices."""

from functools import partial
from typing import Any, Literal

import numpy as np
import scipy.linalg
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from flattape.eager.blocks.block_op import Compute
from flattape.eager.linalg.common import append_as, refuse_option
from flattape.eager.linalg.svd import svdvals
from flattape.eager.rules.ties import note_entries
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import (
    as_real,
    innermost,
    open_operand,
    plain,
    shape_of,
    with_value,
)
from flattape.eager.values.stand_in import Axis, Real, RealArray, RealScalar
from flattape.eager.values.traced import Traced
from flattape.ops.op import PlainReal
from flattape.tape.ties import TieType

Ord = RealScalar | Literal["fro", "nuc"] | None  # a traced one is refused
_SAFE_RANGE = 1e-140, 1e140  # of lengths whose squares neither underflow nor overflow


def _euclidean(x: Real, value: Any) -> Any:
    """Give the plain `value` of lengths over the last axes a node each. The slope at zero is 0."""
    recording = innermost([x])
    if recording is None:
        return value
    recording.flush()
    operand, count = open_operand(recording, x), getattr(value, "size", 1)
    length, rows = _euclidean(operand.value, value), operand.value.reshape(count, -1)
    is_safe = (value > _SAFE_RANGE[0]) & (value < _SAFE_RANGE[1])
    with np.errstate(all="ignore"):
        if is_safe if count == 1 else is_safe.all():
            slopes = rows / (length.reshape(-1, 1) if shape_of(value) else length)
        else:
            largest = np.abs(plain(rows)).max(axis=1, keepdims=True)
            scaled = rows / np.where(largest == 0, 1.0, largest)
            squares = np.sum(scaled * scaled, axis=1, keepdims=True)
            slopes = scaled / np.sqrt(np.where(largest == 0, np.inf, squares))
    result = append_as(recording, length, operand.nodes().reshape(count, -1), slopes)
    if not is_safe if count == 1 else not is_safe.all():
        is_zero = np.broadcast_to(np.reshape(value, (-1, 1)) == 0, rows.shape)
        entries, lengths = np.reshape(x, rows.shape), np.reshape(result, (-1, 1))
        note_entries(TieType.KINK, is_zero, entries, result=lengths)
    return result


def _of_vectors(rows: RealArray, ord: float) -> Real:
    sizes = np.abs(rows)
    if ord in (np.inf, -np.inf):
        return np.max(sizes, axis=-1) if ord > 0 else np.min(sizes, axis=-1)
    if ord == 1:
        return np.sum(sizes, axis=-1)
    # Scaled by the entry that weighs most, the powers stay in range.
    scale = (np.max if ord > 0 else np.min)(plain(sizes), axis=-1)
    scale = np.where((scale == 0) | np.isinf(scale), 1.0, scale)
    return scale * np.sum((sizes / scale[..., None]) ** ord, axis=-1) ** (1.0 / ord)


def _of_matrices(x: RealArray, ord: Any) -> Real:
    if ord == "nuc":
        return np.sum(svdvals(x), axis=-1)
    sizes = svdvals(x) if abs(ord) == 2 else np.sum(np.abs(x), axis=-2 if abs(ord) == 1 else -1)
    return np.max(sizes, axis=-1) if ord > 0 else np.min(sizes, axis=-1)


def _norm(compute: Compute, x: Any, ord: Any, axis: Axis, is_matrix: bool | None) -> Real:
    """Record the norm that `compute` gives. If `is_matrix` is None, the axes decide."""
    if isinstance(ord, Traced):
        refuse_option("the ord of a norm", "Write np.sum(np.abs(x) ** p) ** (1 / p).")
    x = as_real(x)
    value, ndim = compute(plain(x)), len(shape_of(x))
    if 0 in shape_of(x) or ord == 0:
        return value
    axes: tuple[int, ...] = tuple(range(ndim))
    if axis is not None:
        axes = normalize_axis_tuple(axis if isinstance(axis, tuple) else int(axis), ndim)
        x = np.moveaxis(x, axes, range(-len(axes), 0))
    is_matrix = len(axes) == 2 if is_matrix is None else is_matrix
    if ord in (None, "fro", "f") or (ord == 2 and not is_matrix):
        return _euclidean(x if ndim else np.reshape(x, 1), value)
    with np.errstate(all="ignore"):
        if is_matrix:
            return with_value(_of_matrices(x, ord), value)
        return with_value(_of_vectors(np.reshape(x, (np.size(value), -1)), ord), value)


@rule(np.linalg.norm)
def _numpy_norm(x: ArrayLike, ord: Ord = None, axis: Axis = None, keepdims: bool = False) -> Real:
    return _norm(partial(np.linalg.norm, ord=ord, axis=axis, keepdims=keepdims), x, ord, axis, None)


@rule(scipy.linalg.norm)
def _scipy_norm(
    a: ArrayLike,
    ord: Ord = None,
    axis: Axis = None,
    keepdims: bool = False,
    check_finite: bool = True,
) -> Real:
    def compute(a: np.ndarray) -> PlainReal:
        return scipy.linalg.norm(a, ord, axis, keepdims, check_finite)

    return _norm(compute, a, ord, axis, None)


@rule(np.linalg.vector_norm)
def _vector_norm(
    x: ArrayLike, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2
) -> Real:
    compute = partial(np.linalg.vector_norm, axis=axis, keepdims=keepdims, ord=ord)
    return _norm(compute, x, ord, axis, is_matrix=False)


@rule(np.linalg.matrix_norm)
def _matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Ord = "fro") -> Real:
    compute = partial(np.linalg.matrix_norm, keepdims=keepdims, ord=ord)
    return _norm(compute, x, ord, (-2, -1), is_matrix=True)
