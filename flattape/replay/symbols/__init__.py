"""Defines the symbols, `Scalar` and `Tensor`, with which `jit` traces a function.

Start with `symbol`, then `trace`, which they add their nodes to. What Python learns of a symbol's
value, as in a branch, becomes a guard there.
"""
