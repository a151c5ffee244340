"""Records one call of a function: its arguments go onto the tape, and its results come off.

Start with `linearize`, which also chooses the recorder.
"""
