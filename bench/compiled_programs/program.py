from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Program:
    """A deterministic scalar function f(x, *args), smooth at x; args are passive data."""

    name: str
    kind: str
    f: Callable
    x: np.ndarray
    args: tuple


def programs(cases):
    """One Program for each (f, x, args), named after f."""
    return [
        Program(f.__name__, "numba", f, np.array(x, dtype=np.float64), args) for f, x, args in cases
    ]
