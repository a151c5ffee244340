"""Lists the matrix routines that compiled code hands to Python, and unpacks their arrays."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from types import SimpleNamespace

import numpy as np

ARRAY_FIELDS = 6  # address, number of axes, and two each of lengths and strides


class Routine(IntEnum):
    """A matrix routine that Python records as a block. Each has its name in `np.linalg`."""

    matmul = 0
    solve = 1
    inv = 2
    cholesky = 3
    det = 4
    slogdet = 5
    eigh = 6
    svd = 7
    svdvals = 8
    qr = 9
    lstsq = 10
    pinv = 11


def arrays_at(fields: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield views of the arrays that a request describes. They must not outlive the request."""
    for start in range(0, len(fields), ARRAY_FIELDS):
        address, ndim, *sizes = fields[start : start + ARRAY_FIELDS]
        layout = {"shape": tuple(sizes[:ndim]), "strides": tuple(sizes[2 : 2 + ndim])}
        interface = {"data": (address, False), "typestr": "=f8", "version": 3, **layout}
        yield np.asarray(SimpleNamespace(__array_interface__=interface))
