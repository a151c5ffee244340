"""Learns facts about parsed IR, and changes nothing in it.

Start with `expressions`, which finds the active values and their trees. `inner_loops` finds the
loops, and `straight_loops` those that vectors can run.
"""
