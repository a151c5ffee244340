"""Differentiates the functions of `scipy.special` that are not rows of the op table.

A function of up to three numbers, with known partials in at most two, belongs in `flattape.ops`
instead. For one that can be written in terms of such rows, start with `special`.
"""
