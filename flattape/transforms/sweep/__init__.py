"""Sweeps a recorded tape: backwards or forwards, in many directions, or on a GPU.

Start with `sweeps`. `rescaling` mends what has left float64's range, and
`non_finite` is the search of `debug_nans`.
"""
