"""Declares each scalar derivative once, in the op table, and prints its rows as code.

Start with `op`, which says what a row holds, then `table`. To add a function of NumPy, `math` or
`scipy.special`, add a row to the file of its family: `elementary`, `exponential`, `gamma`,
`normal`, `incomplete`, `bessel` or `losses`. A new family is listed in `table`. Every recorder then
has the row. Give `tests/support/exact_rows.py` its mpmath counterpart, and `pytest tests/ops -m
'not long'` covers it. List it in `docs/special-functions.md`, and in `docs/gpu.md` unless CUDA can
compute it.
"""
