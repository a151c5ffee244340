"""Runs the lanes of a `vmap`.

Start with `axes`. The lanes then go to `planned_lanes`, or for an `@njit` function to
`compiled_lanes`.
"""
