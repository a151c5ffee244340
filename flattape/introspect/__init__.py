"""Finds what the user's objects hold, and what has changed in them.

Start with `objects`, the graph of what an object refers to, then `changes`. `search` looks for
traced values and borrowed arrays within a call's reach.
"""
