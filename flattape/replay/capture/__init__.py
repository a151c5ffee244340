"""Runs the user's code for one trace, and chooses all that it calls.

Start with `tracing`, then `callees`, which knows what is pure enough to be replayed.
"""
