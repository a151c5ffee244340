"""Serves compiled code while it records: tapes, arguments, and its requests to Python.

Start with `slots`, the tapes of compiled gradients, then `requests`.
"""
