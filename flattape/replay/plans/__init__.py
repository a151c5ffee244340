"""Compiles a graph into a plan, and runs that.

Start with `compiler`, then `plan`. `cuda` does the same for a GPU.
"""
