"""Compiles flattape's own functions for `@njit` code: gradients, checkpointed loops, densities.

Start with `gradient`, in which every compiled gradient ends. Python calls one through
`gradient_entry`, and compiled code through `gradient_type`.
"""
