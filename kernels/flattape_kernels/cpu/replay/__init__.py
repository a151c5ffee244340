"""Holds the kernels that rewrite, differentiate and run the graphs of `flattape.replay`.

Start with `graph`, which lays out the tables. `passes` simplifies a graph, `schedule` and `batches`
batch it, `adjoint` differentiates it, and `layout` fuses it and places its results. `machine` runs
it, with `arithmetic` and `products`.

Numba's cache notices a change only in a kernel's own file. After editing a file that others use,
delete the `__pycache__` here.
"""
