"""Hashes the derivatives that a tape holds, or an array's bits, to tell whether they changed."""

import numpy as np

from flattape_kernels.cpu import inlined, kernel

_ODD, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


@inlined
def _mixed(bits: np.uint64) -> np.uint64:
    bits *= _ODD
    return (bits ^ (bits >> _HALF)) + _ODD


@kernel
def hash_of_paths(
    first_edge: np.ndarray, expr_index: np.ndarray, partial_bits: np.ndarray, outputs: np.ndarray
) -> np.uint64:
    """Hash the partials on all paths to the nodes `outputs`. Work that nothing uses is left out.

    A node without edges is an input or a block's result, and is taken to use all that came before.
    """
    labels = np.zeros(len(first_edge) - 1, np.uint64)
    so_far = np.uint64(0)
    for node in range(1, len(labels)):
        label = np.uint64(0)
        for edge in range(first_edge[node], first_edge[node + 1]):
            label += _mixed(labels[expr_index[edge]] ^ _mixed(partial_bits[edge]))
        labels[node] = label if label else _mixed(so_far)
        so_far += labels[node]
    result = np.uint64(0)
    for node in outputs:
        result = _mixed(result + labels[node])
    return result


@kernel
def hash_of_bits(bits: np.ndarray) -> np.uint64:
    """Hash an array of uint64, about as fast as memory is read. The order of its entries counts."""
    result, place = np.uint64(0), np.uint64(0)
    for i in range(len(bits)):
        place += _ODD
        result += _mixed(bits[i] ^ (bits[i] >> _HALF) ^ place)
    return result
