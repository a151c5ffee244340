"""Records Python and NumPy code as it runs, through traced values.

Start with `values`. The derivatives of array functions are in `rules` for NumPy, in `linalg` for
matrices, and in `special` for those of `scipy.special` that are not rows of `flattape.ops`.
`blocks` has what matrix rules are made with. `compiled` and `compiled_blocks` pass calls to and
from `@njit` code.
"""
