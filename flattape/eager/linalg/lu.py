"""Differentiates `lu_factor` and `lu_solve`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

from flattape.eager.blocks.block_op import BlockOp, Call
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.linalg.common import no_derivative, refuse_option
from flattape.eager.linalg.entries import STRICTLY_LOWER, UPPER, diagonal_of
from flattape.eager.linalg.solve import triangular_solve
from flattape.eager.rules.products import product
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real, plain, with_value
from flattape.eager.values.stand_in import ArrayOperand, RealArray


def _row_order(pivots: np.ndarray) -> np.ndarray:
    """Turn LAPACK's swaps into the matrix's row for each row of `L @ U`."""
    orders = []
    for swaps in pivots.reshape(-1, pivots.shape[-1]).tolist():
        order = list(range(len(swaps)))
        for i, j in enumerate(swaps):
            order[i], order[j] = order[j], order[i]
        orders.append(order)
    return np.reshape(orders, pivots.shape)


def _rows(matrix: RealArray, order: np.ndarray) -> RealArray:
    return np.take_along_axis(matrix, order[..., None], axis=-2)


class _Factorisation(BlockOp):
    """The packed LU factors and their pivots, which the derivatives hold constant."""

    unneeded = (0,)

    def pullback(self, call: Call, cotangent: RealArray, _: None) -> Derivatives:
        low, up, order = self._parts(call)
        inner = STRICTLY_LOWER.expand(
            product(low.mT, STRICTLY_LOWER.expand(cotangent)),
            product(UPPER.expand(cotangent), up.mT),
        )
        half = triangular_solve(low, inner, lower=True, transposed=True)
        return [_rows(triangular_solve(up, half.mT, lower=False).mT, np.argsort(order))]

    def pushforward(self, call: Call, da: RealArray) -> Derivatives:
        low, up, order = self._parts(call)
        half = triangular_solve(low, _rows(da, order), lower=True)
        inner = triangular_solve(up, half.mT, lower=False, transposed=True).mT
        return product(low, STRICTLY_LOWER.expand(inner)) + product(UPPER.expand(inner), up), None

    def _parts(self, call: Call) -> tuple[RealArray, RealArray, np.ndarray]:
        """Return `L`, `U` and the order of the rows, or raise if the matrix is singular."""
        lu, pivots = call.results
        if not plain(diagonal_of(lu)).all():
            no_derivative("the LU factors of a singular matrix", "Use det or lstsq for it.")
        return STRICTLY_LOWER.expand(lu, np.eye(lu.shape[-1])), UPPER.expand(lu), _row_order(pivots)


@rule(scipy.linalg.lu_factor)
def _lu_factor(
    a: ArrayOperand, overwrite_a: bool = False, check_finite: bool = True
) -> Sequence[RealArray]:
    a = as_real(a)
    compute = partial(scipy.linalg.lu_factor, check_finite=check_finite)
    if np.ndim(a) < 2 or a.shape[-1] != a.shape[-2]:
        compute(plain(a))  # SciPy's own error, if it has one
        refuse_option("scipy.linalg.lu_factor of a matrix that is not square", "Use qr.")
    return _Factorisation(compute)(a)


@rule(scipy.linalg.lu_solve)
def _lu_solve(
    lu_and_piv: Sequence[Any],
    b: ArrayOperand,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> RealArray:
    lu, pivots = lu_and_piv
    lu, b = as_real(lu), as_real(b)
    value = scipy.linalg.lu_solve((plain(lu), pivots), plain(b), trans, False, check_finite)
    if not value.size:
        return value
    x, order = b[:, None] if b.ndim == 1 else b, _row_order(np.asarray(pivots))
    if lu.ndim > 2 or x.ndim > 2:
        stack = np.broadcast_shapes(lu.shape[:-2], x.shape[:-2], order.shape[:-1])
        lu, x = (np.broadcast_to(matrix, stack + matrix.shape[-2:]) for matrix in (lu, x))
        order = np.broadcast_to(order, x.shape[:-1])
    if trans:
        x = triangular_solve(lu, x, lower=False, transposed=True)
        x = _rows(triangular_solve(lu, x, True, transposed=True, unit=True), np.argsort(order))
    else:
        x = triangular_solve(lu, triangular_solve(lu, _rows(x, order), True, unit=True), False)
    return with_value(x, value)
