"""Differentiates the eigenvalues and eigenvectors of symmetric matrices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from flattape.eager.blocks.block_op import BlockOp, Call, Compute
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.blocks.stacks import is_seeded
from flattape.eager.linalg import degenerate
from flattape.eager.linalg.cholesky import cholesky
from flattape.eager.linalg.common import refuse_option, total
from flattape.eager.linalg.entries import Symmetric, diagonal_of
from flattape.eager.linalg.solve import triangular_solve
from flattape.eager.rules.products import product
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real, plain, with_value
from flattape.eager.values.stand_in import ArrayOperand, RealArray


class _Eigh(BlockOp):
    """The eigenvalues and vectors of the symmetric matrix that one triangle stands for."""

    unneeded = (0,)

    def __init__(self, compute: Compute, lower: bool) -> None:
        super().__init__(compute)
        self._entries = Symmetric(bool(lower))

    def compute(self, a: np.ndarray) -> Sequence[np.ndarray]:
        result = super().compute(a)
        with np.errstate(all="ignore"):
            self.needs_read_masks = bool(degenerate.tied(result[0]).any())
        return result

    def pullback(
        self, call: Call, of_values: RealArray | None, of_vectors: RealArray | None
    ) -> Derivatives:
        values, vectors = call.results
        if self.needs_read_masks:
            used = of_values is not None and is_seeded(of_values)
            seeded, read = degenerate.seeded_columns(of_vectors), call.is_read[1].any(axis=-2)
            degenerate.check_unneeded(degenerate.tied(plain(values)), seeded, used, read)
        scaled = None if of_values is None else vectors * of_values[..., None, :]
        turned = None
        if of_vectors is not None:
            turned = product(
                vectors, degenerate.inverse_gaps(values) * product(vectors.mT, of_vectors)
            )
        return [self._entries.collect(product(total(scaled, turned), vectors.mT))]

    def pushforward(self, call: Call, da: RealArray) -> Derivatives:
        values, vectors = call.results
        inner = product(vectors.mT, product(self._entries.expand(da), vectors))
        d_vectors = product(vectors, degenerate.inverse_gaps(values) * inner)
        if self.needs_read_masks:
            is_tied = degenerate.tied(plain(values))
            degenerate.check_unneeded(is_tied, False, call.is_read[0], call.is_read[1].any(axis=-2))
            d_vectors = np.where(is_tied[..., None, :], np.nan, d_vectors)
        return diagonal_of(inner), d_vectors


def _values_only(compute: Compute, lower: bool, a: ArrayLike) -> RealArray:
    """Record the eigenvalues of `compute`. The vectors are found too, for the derivatives."""
    decompose = partial(np.linalg.eigh, UPLO="L" if lower else "U")
    return _Eigh(lambda a: (compute(a), decompose(a)[1]), lower)(a)[0]


@rule(np.linalg.eigh)
def eigh(a: ArrayLike, UPLO: str = "L") -> tuple[RealArray, RealArray]:
    return _Eigh(partial(np.linalg.eigh, UPLO=UPLO), UPLO.upper() == "L")(a)


@rule(np.linalg.eigvalsh)
def _eigvalsh(a: ArrayLike, UPLO: str = "L") -> RealArray:
    return _values_only(partial(np.linalg.eigvalsh, UPLO=UPLO), UPLO.upper() == "L", a)


@rule(scipy.linalg.eigh)
def _scipy_eigh(
    a: ArrayOperand, b: ArrayOperand | None = None, **options: Any
) -> RealArray | Sequence[RealArray]:
    options |= {"overwrite_a": False, "overwrite_b": False}
    compute, lower = partial(scipy.linalg.eigh, **options), options.get("lower", True)
    subset, values_only = options.get("subset_by_index"), options.get("eigvals_only")
    if options.get("subset_by_value") is not None or options.get("type", 1) != 1:
        fix = "Use subset_by_index, and write the problem as a @ v = w * b @ v."
        refuse_option("scipy.linalg.eigh with subset_by_value or type", fix)
    if b is None and subset is None:
        return _values_only(compute, lower, a) if values_only else _Eigh(compute, lower)(a)

    a, b = as_real(a), None if b is None else as_real(b)
    result, entries = compute(plain(a), plain(b)), Symmetric(bool(lower))
    chosen = slice(None) if subset is None else slice(int(subset[0]), int(subset[1]) + 1)
    matrix = entries.expand(a)
    if b is not None:
        matrix, factor = np.broadcast_arrays(matrix, cholesky(entries.expand(b)))
        matrix = triangular_solve(factor, triangular_solve(factor, matrix, True).mT, True)
    values, vectors = (part[..., chosen] for part in eigh(matrix))
    if values_only:
        return with_value(values, result)
    expected = result[1] if b is None else plain(factor).mT @ result[1]
    vectors = vectors * np.where((plain(vectors) * expected).sum(-2, keepdims=True) < 0, -1.0, 1.0)
    if b is not None:
        vectors = triangular_solve(factor, vectors, lower=True, transposed=True)
    return type(result)(map(with_value, (values, vectors), result))


@rule(scipy.linalg.eigvalsh)
def _scipy_eigvalsh(
    a: ArrayOperand, b: ArrayOperand | None = None, **options: object
) -> RealArray | Sequence[RealArray]:
    return _scipy_eigh(a, b, eigvals_only=True, **options)
