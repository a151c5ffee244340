"""Loops over plain arrays, for the CPU and for CUDA. They import nothing from flattape.

Start with `cpu.sweeps`.
"""
