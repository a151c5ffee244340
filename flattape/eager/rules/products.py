"""Differentiates matrix products: with edges for each output if small, and else as a block."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.blocks import zero_wins
from flattape.eager.blocks.block_op import BlockOp, Call, Compute, OperandNodes
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.blocks.blocks import open_for_block
from flattape.eager.blocks.edges import are_few, product_with_edges
from flattape.eager.blocks.stacks import broadcast_axes
from flattape.eager.rules.elementwise import as_ufunc
from flattape.eager.rules.sparse import entry_links, is_sparse, sparse_product
from flattape.eager.values.array import Array
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import (
    Out,
    as_real,
    deliver,
    innermost,
    plain,
    shape_of,
    words_of,
)
from flattape.eager.values.stand_in import ArrayOperand, Real, RealArray
from flattape.ops.op import PlainReal
from flattape.tape.segments.segment import Link


def product(a: RealArray, b: RealArray) -> Any:
    """Return `a @ b` for use in derivatives, where zero wins. Two vectors give a number."""
    if type(a) is type(b) is np.ndarray:
        return zero_wins.matmul(a, b)
    return _product(zero_wins.matmul, a, b)


class _Product(BlockOp):
    """A matrix product as a block. Its derivatives are products too."""

    is_transparent = True
    cores = None  # zero wins in its derivatives, which is all that unused members need

    def pullback(self, call: Call, cotangent: RealArray) -> Derivatives:
        a, b = call.operands
        right, cotangent = (b[:, None], cotangent[..., None]) if b.ndim == 1 else (b, cotangent)
        left, cotangent = (a[None], cotangent[..., None, :]) if a.ndim == 1 else (a, cotangent)
        return [
            _summed_product(cotangent, right.mT, left).reshape(a.shape) if call.active[0] else None,
            _summed_product(left.mT, cotangent, right).reshape(b.shape) if call.active[1] else None,
        ]

    def pushforward(self, call: Call, da: Any, db: Any) -> Derivatives:
        a, b = call.operands
        if da is None or db is None:
            return [product(a, db) if da is None else product(da, b)]
        return [product(da, b) + product(a, db)]

    def links(self, call: Call, operands: OperandNodes, result: np.ndarray) -> list[Link]:
        (a, b), (a_nodes, b_nodes) = call.operands, operands
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        result, links = result.reshape(*stack, a.shape[-2], b.shape[-1]), []
        if a_nodes is not None:
            factor = b.mT if b_nodes is None else None
            links.append(_column_links(factor, a_nodes.reshape(a.shape).mT, result.mT))
        if b_nodes is not None:
            factor = a if a_nodes is None else None
            links.append(_column_links(factor, b_nodes.reshape(b.shape), result))
        return links


def _column_links(factor: np.ndarray | None, operand: np.ndarray, result: np.ndarray) -> Link:
    """Link the nodes of `result = factor @ operand`, leaving out a passive factor's zeros."""
    if factor is not None and result.ndim == 2 and 2 * np.count_nonzero(factor) <= factor.size:
        return entry_links(factor, operand, result)
    count = result.size // result.shape[-2]
    operand = np.broadcast_to(operand, result.shape[:-2] + operand.shape[-2:])
    return Link(result.mT.reshape(count, -1), operand.mT.reshape(count, -1))


def _summed_product(p: RealArray, q: RealArray, like: RealArray) -> RealArray:
    """Return `p @ q`, summed over the stack axes along which `like` was broadcast, in one go."""
    if p.ndim == q.ndim == 2:
        # A transposed operand's cotangent is added to the adjoints in its own order.
        return product(q.T, p.T).T if words_of(like).flags.fnc else product(p, q)
    stack = np.broadcast_shapes(p.shape[:-2], q.shape[:-2])
    summed = broadcast_axes(stack, like.shape[:-2])

    def folded(x: RealArray) -> RealArray:
        x = np.reshape(x, (1,) * (len(stack) + 2 - x.ndim) + x.shape)
        x = np.moveaxis(x, summed, range(-len(summed) - 1, -1))
        return np.reshape(x, (*x.shape[: -len(summed) - 1], -1))

    return product(folded(p), folded(q.mT).mT) if summed else product(p, q)


def _product(compute: Compute, a: Any, b: Any) -> Any:
    """Record the product that `compute` gives for plain arrays, with the meaning of `matmul`."""
    recording = innermost((a, b))
    if recording is None:
        return compute(a, b)
    recording.flush()
    opened = [open_for_block(recording, a), open_for_block(recording, b)]
    a_shape, b_shape = shape_of(a), shape_of(b)
    terms = math.prod(a_shape) * (b_shape[1] if len(b_shape) == 2 else 1)
    if len(a_shape) > 2 or len(b_shape) > 2 or not are_few(terms):
        return _Product(compute).record(recording, opened)
    (left, left_place), (right, right_place) = opened
    a, b = left.value, right.value
    value = compute(a, b) if recording.outer is None else _product(compute, a, b)
    return product_with_edges(recording, value, a, b, [left_place, right_place])


def _matmul(a: object, b: object) -> Real:
    if (type(a) is not Array and is_sparse(a)) or (type(b) is not Array and is_sparse(b)):
        return sparse_product(a, b)
    return _product(np.matmul, as_real(a), as_real(b))


rule(np.matmul, np.linalg.matmul)(as_ufunc(_matmul))


@rule(np.dot)
def dot(a: Any, b: Any, out: Out = None) -> Real:
    a, b = as_real(a), as_real(b)
    if not shape_of(a) or not shape_of(b):
        return deliver(np.multiply(a, b), out)
    if b.ndim <= 2:
        return deliver(_product(np.dot, a, b), out)
    if a.shape[-1] != b.shape[-2]:
        np.dot(plain(a), plain(b))  # fails in NumPy's own words
    rest = b.shape[:-2] + b.shape[-1:]
    columns = np.moveaxis(b, -2, 0).reshape(b.shape[-2], math.prod(rest))
    return deliver(_product(np.dot, a, columns).reshape(a.shape[:-1] + rest), out)


def _of_vectors(
    function: Callable[..., PlainReal], is_vector: tuple[bool, bool]
) -> Callable[..., Real]:
    """Return the rule of a product whose operands are stacks of vectors or of matrices."""
    row, column = (0 if flag else slice(None) for flag in is_vector)
    as_matrix = tuple(None if flag else slice(None) for flag in is_vector)

    def compute(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.asarray(function(a[..., row, :], b[..., column]))[(..., *as_matrix)]

    def call(a: ArrayOperand, b: ArrayOperand) -> Real:
        a, b = as_real(a), as_real(b)
        if np.ndim(a) < 2 - is_vector[0] or np.ndim(b) < 2 - is_vector[1]:
            function(plain(a), plain(b))  # fails in NumPy's own words
        result = _product(compute, a[..., as_matrix[0], :], b[..., as_matrix[1]])
        return result[..., row, column][()]

    return as_ufunc(call)


_vecdot = _of_vectors(np.vecdot, (True, True))


@rule(np.vecdot, np.linalg.vecdot)
def vecdot(a: ArrayLike, b: ArrayLike, axis: int = -1, **options: object) -> Real:
    if axis != -1:
        a, b = np.moveaxis(as_real(a), axis, -1), np.moveaxis(as_real(b), axis, -1)
    return _vecdot(a, b, **options)


for _name, _is_vector in {"matvec": (False, True), "vecmat": (True, False)}.items():
    if hasattr(np, _name):  # from NumPy 2.2
        rule(getattr(np, _name))(_of_vectors(getattr(np, _name), _is_vector))
