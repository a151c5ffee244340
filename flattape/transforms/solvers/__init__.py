"""`root` and `odeint`: SciPy solves with plain values, and the tape gets one block.

A block's derivatives are written with transforms and with the same block, so every order exists.
"""
