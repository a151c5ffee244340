"""Differentiates the matrix exponential."""

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from flattape.eager.blocks.block_op import BlockOp, Call
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real, plain
from flattape.eager.values.stand_in import RealArray


def _as_if_full(a: np.ndarray) -> np.ndarray:
    """Compute `expm` without SciPy's shortcut for a triangular matrix.

    The shortcut cancels where diagonal entries nearly coincide. A tiny separate 2 x 2 corner, with
    an entry on either side of the diagonal, keeps it from being taken.
    """
    size = a.shape[-1]
    bordered = np.zeros((*a.shape[:-2], size + 2, size + 2))
    bordered[..., :size, :size] = a
    bordered[..., -1, -2] = bordered[..., -2, -1] = 2.0**-30
    return scipy.linalg.expm(bordered)[..., :size, :size]


def _directional(a: RealArray, direction: RealArray) -> RealArray:
    """Return the derivative along `direction`: the upper right of exp([[a, direction], [0, a]])."""
    # A large direction would add squarings, and their errors. Powers of two scale exactly.
    largest = np.abs(plain(direction)).max(axis=(-2, -1), keepdims=True)
    scale, size = np.ldexp(0.5, np.frexp(largest)[1]), a.shape[-1]
    upper = np.concatenate([a, direction / scale], axis=-1)
    lower = np.concatenate([np.zeros(a.shape), a], axis=-1)
    whole = _Exponential(_as_if_full)(np.concatenate([upper, lower], axis=-2))
    return whole[..., :size, size:] * scale


class _Exponential(BlockOp):
    """The matrix exponential, whose derivatives are exponentials of twice the size."""

    def pullback(self, call: Call, cotangent: RealArray) -> Derivatives:
        return [_directional(call.operands[0].mT, cotangent)]

    def pushforward(self, call: Call, da: RealArray) -> Derivatives:
        return [_directional(call.operands[0], da)]


@rule(scipy.linalg.expm)
def _expm(A: ArrayLike) -> RealArray:
    a = as_real(A)
    is_number = np.ndim(a) < 2 and np.size(a) == 1
    return _Exponential(scipy.linalg.expm)(np.reshape(a, (1, 1)) if is_number else a)
