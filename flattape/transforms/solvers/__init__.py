"""`root` and `odeint`: SciPy solves with plain values, and the tape gets one block.

A block's derivatives are written with transforms and with the same block, so every order exists.
"""

from flattape.transforms.solvers.odes import odeint
from flattape.transforms.solvers.roots import root

__all__ = ["odeint", "root"]
