"""Differentiates NumPy's functions.

Start with `elementwise`, the one rule for all rows of the op table, then `reductions`. A function
without a rule here is lifted: see `flattape.lifting.substitutes.fallback`. A new module of rules
must be imported in `flattape.wiring`.
"""
