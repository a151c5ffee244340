"""`lstsq` and the pseudo-inverse. The rank that the plain call found is held constant."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg

from flattape.eager.dispatch import rule
from flattape.eager.kind import Call, Kind
from flattape.eager.linalg.common import EPSILON, refuse_option
from flattape.eager.linalg.svd import svd
from flattape.eager.operands import as_real, plain, with_value
from flattape.eager.products import product


class _PseudoInverse(Kind):
    """Of a matrix whose dropped singular values are zero. It needs no singular vectors' slopes."""

    def __init__(self, value: np.ndarray, rank: np.ndarray) -> None:
        super().__init__(lambda _: value)
        self._least_rank = rank.min()

    def pullback(self, call: Call, cotangent: Any) -> Sequence[Any]:
        # With the roles of the matrix and its transpose swapped, this map is its own adjoint.
        return [self._change(call.operands[0].mT, call.results[0].mT, cotangent)]

    def pushforward(self, call: Call, da: Any) -> Sequence[Any]:
        return [self._change(call.operands[0], call.results[0], da)]

    def _change(self, a: Any, p: Any, da: Any) -> Any:
        """The order of the products avoids a square of the longer side."""
        if a.shape[-2] < a.shape[-1]:
            return self._change(a.mT, p.mT, da.mT).mT
        inner = product(p, da)
        change = -product(inner, p)
        if self._least_rank < a.shape[-2]:
            outside = da.mT - product(product(da.mT, a), p)
            change = change + product(product(p, p.mT), outside)
        if self._least_rank < a.shape[-1]:
            turned = product(inner.mT, p)
            change = change + turned - product(product(p, a), turned)
        return change


def _inverted(u: Any, s: Any, vh: Any, is_kept: np.ndarray) -> Any:
    return (vh.mT / np.where(is_kept, s, np.inf)[..., None, :]) @ u.mT


def _pseudo_inverse(a: Any, rank: Any) -> tuple[Any, Any]:
    """And the singular values."""
    u, s, vh = svd(a, full_matrices=False)
    values, rank = plain(s), np.asarray(rank)
    is_kept = np.arange(values.shape[-1]) < rank[..., None]
    if (~is_kept & (values > 4 * EPSILON * max(a.shape[-2:]) * values[..., :1])).any():
        return _inverted(u, s, vh, is_kept), s  # a truncation, which also turns with the vectors
    return _PseudoInverse(_inverted(plain(u), values, plain(vh), is_kept), rank)(a), s


def _least_squares(a: Any, b: Any, result: tuple[Any, ...]) -> tuple[Any, ...]:
    x, residuals, rank, singular_values = result
    if not a.size or not b.size:
        return result
    inverse, s = _pseudo_inverse(a, rank)
    columns = b[:, None] if b.ndim == 1 else b
    solution = inverse @ columns
    if np.size(residuals):
        squares = np.sum(np.square(columns - a @ solution), axis=-2)
        residuals = with_value(squares, residuals)
    if singular_values is not None:
        singular_values = with_value(s, singular_values)
    return type(result)([with_value(solution, x), residuals, rank, singular_values])


@rule(np.linalg.lstsq)
def _numpy_lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = as_real(a), as_real(b)
    return _least_squares(a, b, np.linalg.lstsq(plain(a), plain(b), plain(rcond)))


@rule(scipy.linalg.lstsq)
def _scipy_lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> Any:
    a, b = as_real(a), as_real(b)
    options = plain(cond), False, False, check_finite, lapack_driver
    result = scipy.linalg.lstsq(plain(a), plain(b), *options)
    if lapack_driver == "gelsy" and np.any(result[2] < min(a.shape[-2:])):
        fix = "Leave out lapack_driver."  # it truncates a QR decomposition and not the SVD
        refuse_option("scipy.linalg.lstsq with gelsy, for a matrix of deficient rank", fix)
    return _least_squares(a, b, result)


@rule(scipy.linalg.pinv)
def _pinv(a: Any, *, return_rank: bool = False, **options: Any) -> Any:
    a, options = as_real(a), {name: plain(option) for name, option in options.items()}
    value, rank = scipy.linalg.pinv(plain(a), return_rank=True, **options)
    if value.size:
        value = with_value(_pseudo_inverse(a, rank)[0], value)
    return (value, rank) if return_rank else value
