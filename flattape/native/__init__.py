"""Records `@njit` functions: a *twin* of each writes the tape in machine code.

Words are float64, so a compiled function keeps all its types, and only its floating-point
instructions change. This is the only package that touches Numba's internals. Start with
`twins.twin`, then follow the way from the user's function to its twin:

1. `cache` finds all that it is made from. With luck, the twin is on disk already.
2. `frontend` compiles it again, unoptimised, for a private Numba target.
3. `llvm` hides comparisons from the optimiser, runs that, and parses the result.
4. `analysis` finds the expression trees and the loops in it.
5. `rewrite` turns it into the twin, once for each level of nesting.
6. `twins` makes machine code of that, and keeps it.

`calls` runs a twin on Python's recordings. `api` runs one inside a compiled gradient, on a tape
from `runtime`, which also answers what a running twin asks of Python.
"""

from flattape.native.versions import check_numba

try:
    import flattape.native.calls.call  # noqa: F401
except (ImportError, AttributeError):  # another release may lack the internals
    check_numba()
    raise
