"""Stands in for the library functions that would not hand a traced value over by themselves.

There is a file for each library. Start with `for_math`, then `for_numpy` and `fallback`. A new file
must be imported in `flattape.wiring`.
"""
