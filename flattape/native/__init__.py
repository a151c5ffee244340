"""Native recording: an `@njit` function writes the tape in machine code.

Words are float64, so a compiled function keeps all its types, and only its floating-point
instructions change. The way from the user's function to its recording *twin*:

1. `target`, `lowering` and `attach` compile it again for a private Numba target, unoptimised, with
   guards wherever handles could reach code that is not recorded.
2. `opaque` hides comparisons from LLVM, which may then optimise without losing a derivative.
3. `rewrite` turns the result (parsed by `ir`) into the twin: `expressions` finds the expression
   trees, and `nodes` records each as one node. Under nesting this repeats for each level.
4. `twin` makes machine code of it, and `call` runs that on a recording.

This is the only package that touches Numba's internals.
"""
