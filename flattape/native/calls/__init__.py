"""Runs a twin on Python's recordings, and leaves no handle in what the caller can see.

Start with `call`, then `run`. `intercept` catches the calls that do not come from lifted code.
"""
