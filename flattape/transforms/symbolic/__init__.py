"""Defines the transforms for code under `jit`. They add to its trace, and so are replayed.

Start with `table`, then `section`.
"""
