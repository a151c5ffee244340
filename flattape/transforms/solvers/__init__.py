"""Differentiates solvers: SciPy solves with plain values, and the tape gets one block.

A block's derivatives are written with transforms and with the same block, so every order exists. To
add a solver, start with `system`, which turns the user's equations into a function of flat arrays,
then follow `roots`. Export it in `flattape/__init__.py`, enter it in
`flattape.transforms.symbolic.table` so that `jit` can call it, and describe it in
`docs/solvers.md`.
"""
