"""Declares each scalar derivative once, in the op table, and prints its rows as code.

Start with `op`, which says what a row holds, then `table`. To add a function of NumPy, `math` or
`scipy.special`, add a row to the file of its family: `elementary`, `exponential`, `gamma`,
`normal`, `incomplete`, `bessel` or `losses`. Every recorder then has it. Give
`tests/support/exact_rows.py` its mpmath counterpart, and the tests of the table cover it.
"""
