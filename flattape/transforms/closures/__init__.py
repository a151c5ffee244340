"""Packs a function and its data, so that a block can call it again during a sweep.

Start with `captures`.
"""
