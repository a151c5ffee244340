"""Holds what traced code calls in place of the functions that a symbol cannot intercept.

Start with `table`, then `for_math`. A new file must be imported in `flattape.wiring`.
"""
