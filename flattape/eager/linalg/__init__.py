"""Rules for `numpy.linalg` and `scipy.linalg`.

The plain function computes the value, so errors, warnings and layouts are its own. It is never
allowed to overwrite an operand, which may be a view of the tape. The derivative is a `BlockOp`, or a
composition of kinds that `with_value` gives the plain function's value.

Start with `flattape.eager.blocks.block_op`, then `solve`.
"""
