"""Records an operation on whole arrays as a block or, if it is small, as edges.

Start with `block_op`: matrix rules and solvers are subclasses of its `BlockOp`. `blocks` appends a
block, and `block_step` carries a sweep across one.
"""
