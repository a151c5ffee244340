"""Lays words out in memory as the plain call's array would be.

The layout decides whether `ravel` and `reshape` give a view or a copy, and so whether a write to
their result is seen.
"""

import numpy as np


def in_order_of(template: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Return the C-ordered `array`, with its axes ordered in memory as `template` has them."""
    if template.ndim < 2 or template.flags.c_contiguous:
        return array
    ordered = np.empty_like(template, array.dtype, subok=False)
    ordered[...] = array
    return ordered


def with_gaps_of(template: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Copy `words` into the layout of `template`, with its gaps and its reversed axes."""
    strides, step, expected = [0] * template.ndim, 8, template.itemsize
    for axis in sorted(range(template.ndim), key=lambda i: abs(template.strides[i])):
        stride, length = template.strides[axis], template.shape[axis]
        if length > 1 and abs(stride) != expected:
            step += 8
        strides[axis] = step
        if length > 1:
            step, expected = step * length, abs(stride) * length
    laid_out = np.ndarray(template.shape, np.float64, np.empty(step // 8), 0, strides)
    laid_out = laid_out[tuple(slice(None, None, -1 if s < 0 else 1) for s in template.strides)]
    laid_out[...] = words
    return laid_out
