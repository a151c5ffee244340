"""Sweeps a recorded tape: backwards or forwards, in many directions, or on a GPU.

Start with `sweeps`. `non_finite` is the search of `debug_nans`.
"""
