"""Compiles the user's function again for a private Numba target, as unoptimised IR.

Start with `target`, then `lowering`, which checks for handles wherever they could reach code that
is not recorded. `substitutes` has versions of the routines that Numba leaves to C, and `draws` the
rules of its rejection samplers.
"""
