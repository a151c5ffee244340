"""Holds flattape's loops over plain arrays, which import nothing from flattape.

`cpu` has those that Numba compiles, and `cuda` those in CUDA C. Start with `cpu.sweeps`.
`kernel_cache` keeps the machine code of the former on disk, through `cache_files`.
"""
