"""Eager recording: Python and NumPy code runs as it is, on `Var` and `Array`.

Every NumPy call on a traced value arrives in `dispatch`. The modules imported here fill its
tables with rules. A rule opens its operands, computes values and partials with ordinary NumPy
calls, and appends nodes. Under nesting the opened values are traced values of the outer level, so
those same calls record the rule itself.
"""

from flattape.eager import composites, elementwise, linalg, moves, passive, products, reductions

__all__ = ["composites", "elementwise", "linalg", "moves", "passive", "products", "reductions"]
