"""Native recording: an `@njit` function writes the tape in machine code.

Words are float64, so a compiled function keeps all its types, and only its floating-point
instructions change. The way from the user's function to its recording *twin*:

1. `sources` finds all that it is made from. With luck, `cache` then has the twin.
2. `target`, `copies`, `lowering` and `attach` compile it again for a private Numba target,
   unoptimised, with `substitutes`, and with guards wherever handles could reach unrecorded code.
3. `opaque` hides comparisons from LLVM, which may then optimise without losing a derivative.
4. `rewrite` turns the result (parsed by `ir`) into the twin: `expressions` finds the expression
   trees, and `nodes` records each as one node. Under nesting `taping` repeats this for each level.
5. `machine` makes machine code of it, and `twin` keeps that.

`call` runs a twin on Python's recordings, through an `entry`. `gradient` runs one on a tape from
`slots`, for Python (`gradient_door`) or for compiled code (`gradient_type`). Either way, the twin's
`requests` go to Python. `loops` and `steppers` are the compiled side of checkpoints.

This is the only package that touches Numba's internals.
"""

from flattape.native.versions import check_numba

try:
    from flattape.native.calls import call  # noqa: F401
except (ImportError, AttributeError):  # another release may lack the internals
    check_numba()
    raise
