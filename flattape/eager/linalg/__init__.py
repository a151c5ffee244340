"""Differentiates `numpy.linalg` and `scipy.linalg`, with a file for each family of functions.

The plain function computes the value, so errors, warnings and layouts are its own. It is never
allowed to overwrite an operand, which may be a view of the tape. The derivative is a `BlockOp`, or
a composition of them that `with_value` gives the plain function's value.

To add a matrix rule, start with `flattape.eager.blocks.block_op`, then follow `exponential` or
`solve`. `@rule` enters it in the table, and `jit` needs nothing more. A new file must be imported
in `flattape.wiring`. The cases are in `tests/eager/test_linalg.py`, and the manual's list is in
`docs/linear-algebra.md`.
"""
