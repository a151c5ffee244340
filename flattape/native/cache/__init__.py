"""Finds what a twin is made from, and keeps its machine code on disk.

Start with `sources`, which computes the key. `disk` reads and writes the files. `frozen_values`
and `plain_code` tell what Numba's own compilations were made from.
"""
