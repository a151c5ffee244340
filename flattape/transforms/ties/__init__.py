"""Mends the derivative where the path taken misleads: at ties, shortcuts, early exits and searches.

Start with `settling`. It has `weighing` judge a recording's notes, and `reruns` make the probes.
"""
