"""Rewrites CPython's instructions.

Start with `rewrite`. `opcodes` has what differs between Python's versions, `tables` has what lifted
code refers to, and `jit_rewrite` has the further rules for code that `jit` traces.
"""
