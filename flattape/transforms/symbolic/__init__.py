"""The transforms as traced code calls them: they add to its trace, and so are replayed too.

Start with `table`, then `section`.
"""
