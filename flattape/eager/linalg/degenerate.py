"""Finds eigenvalues and singular values that coincide, whose vectors have no derivative.

A reverse sweep that needs such a vector raises. A forward sweep cannot know whether it is needed,
and gives it a NaN tangent. Zero would win over either in `V * f(w) @ V.T` where `f(w)` is zero, so
both also raise if the program went on to use the tied values and their vectors together.
"""

from typing import NoReturn

import numpy as np

from flattape.eager.blocks.stacks import is_seeded
from flattape.eager.linalg.common import EPSILON, no_derivative
from flattape.eager.values.operands import plain
from flattape.eager.values.stand_in import RealArray

# A derivative divides by the gap, so values that share more digits would leave it fewer than six.
_NARROWEST_RELATIVE_GAP = 1e-10
Flags = np.ndarray | np.bool_ | bool  # a flag for each value, or one for them all


def resolution(values: np.ndarray) -> np.ndarray:
    """Return the gap that rounding alone can make between these values."""
    largest = np.abs(values).max(axis=-1, keepdims=True, initial=0.0)
    return 8 * EPSILON * values.shape[-1] * largest


def _widest_tie(values: np.ndarray) -> np.ndarray:
    return resolution(values) + _NARROWEST_RELATIVE_GAP * np.abs(values)


def tied(values: np.ndarray) -> np.ndarray:
    """Mark the sorted `values` that have a neighbour too close to tell their vectors apart."""
    widest = _widest_tie(values)
    is_close = np.abs(np.diff(values)) <= np.minimum(widest[..., 1:], widest[..., :-1])
    found = np.zeros(values.shape, bool)
    found[..., 1:] = is_close
    found[..., :-1] |= is_close
    return found


def inverse_gaps(values: RealArray) -> RealArray:
    """Return `1 / (values[j] - values[i])` at (i, j), and 0 where they are tied."""
    gaps = values[..., None, :] - values[..., :, None]
    widest = _widest_tie(plain(values))
    is_tie = np.abs(plain(gaps)) <= np.minimum(widest[..., None, :], widest[..., :, None])
    return 1.0 / np.where(is_tie, np.inf, gaps)


def seeded_columns(cotangent: RealArray | None) -> Flags:
    """Mark the columns of a cotangent that are not all plain zeros."""
    return cotangent is not None and is_seeded(cotangent).any(axis=-2)


def check_unneeded(
    is_tied: np.ndarray, seeded: Flags, values_used: Flags, vectors_read: Flags
) -> None:
    """Raise if tied vectors have cotangents, or were read along with tied values that count."""
    together = (is_tied & values_used).any(axis=-1) & (is_tied & vectors_read).any(axis=-1)
    if (is_tied & seeded).any() or together.any():
        _refuse()


def _refuse() -> NoReturn:
    no_derivative(
        "the vectors of a repeated eigenvalue, or of a repeated or zero singular value",
        "Write the step with solve, cholesky or expm, or give it a rule with custom_vjp.",
    )
