"""Checkpoints: blocks that keep their operands, and record their function again in each sweep.

Start with `api`. A call is a loop of one step. `first_run` finds a loop's result, and what else it
writes to, and leaves `marks`. `loop_tree` is the loop as a tree of `recomputed` blocks, which a
sweep opens one at a time.
"""
