"""Differentiates a passive `scipy.sparse` matrix times a traced vector or matrix, either way."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flattape.eager.blocks import zero_wins
from flattape.eager.blocks.block_op import BlockOp, Call, Compute
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.values.operands import as_real, innermost, real_array
from flattape.eager.values.stand_in import Real, RealArray
from flattape.errors import InputTypeError
from flattape.ops.op import PlainReal
from flattape.tape.recording import refused
from flattape.tape.segments.segment import Link

if TYPE_CHECKING:
    from flattape.eager.blocks.zero_wins import Matrix, Sparse


def is_sparse(operand: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # whoever has such a matrix has imported it
    return sparse is not None and sparse.issparse(operand)


class _SparseProduct(BlockOp):
    """The product with a constant sparse matrix. Without `compute`, zero wins in it."""

    is_transparent = True
    cores, unneeded = None, (0,)

    def __init__(self, compute: Compute | None, matrix: "Sparse", is_left: bool) -> None:
        super().__init__(compute or self._carefully)
        self._matrix, self._is_left = matrix, is_left

    def _carefully(self, x: np.ndarray) -> PlainReal:
        return zero_wins.matmul(*((self._matrix, x) if self._is_left else (x, self._matrix)))

    def pullback(self, call: Call, cotangent: RealArray) -> Derivatives:
        return [_SparseProduct(None, self._matrix.T, self._is_left)(cotangent)]

    def pushforward(self, call: Call, tangent: RealArray) -> Derivatives:
        return [_SparseProduct(None, self._matrix, self._is_left)(tangent)]

    def links(self, call: Call, operands: Sequence[Any], result: np.ndarray) -> list[Link]:
        if self._is_left:
            return [entry_links(self._matrix, operands[0], result)]
        return [entry_links(self._matrix.T, operands[0].T, result.T)]


def entry_links(matrix: "Matrix", operand: np.ndarray, result: np.ndarray) -> Link:
    """Link the nodes of `result = matrix @ operand`, once for each term that is not zero."""
    rows, columns = matrix.nonzero()
    return Link(result[rows].reshape(-1, 1), operand[columns].reshape(-1, 1))


def sparse_product(a: Any, b: Any) -> Real:
    """Return `a @ b`, where one of them is sparse. The tape keeps a copy of that one."""
    is_left = is_sparse(a)
    matrix, x = (a, as_real(b)) if is_left else (b, as_real(a))
    recording = innermost([x])
    if recording is None:
        return a @ b
    if matrix.ndim != 2 or x.ndim > 2:
        x.lack_rule(
            f"a product of a {matrix.ndim}-D sparse array and a {x.ndim}-D array",
            "Make the sparse operand a matrix, and the other a vector or a matrix.",
        )
    rows = matrix if matrix.format in ("csr", "csc") else matrix.tocsr()
    try:
        entries = real_array(rows.data, "A sparse operand of a traced value")
    except InputTypeError as error:
        raise refused(error) from None
    recording.check_live()
    parts = tuple(map(recording.keep, (entries, rows.indices, rows.indptr)))
    block_op = _SparseProduct(
        lambda x: np.asarray(matrix @ x if is_left else x @ matrix, np.float64),
        type(rows)(parts, shape=rows.shape),
        is_left,
    )
    return block_op(x)
