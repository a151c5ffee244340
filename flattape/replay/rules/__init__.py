"""Turns NumPy's calls on symbols into nodes of the graph, or else into opaque steps.

Start with `dispatch`, then `ufuncs` and `opaque_calls`. A new module of rules must be imported in
`flattape.wiring`.
"""
