"""Traces a function once for `jit`, and replays it for as long as its guards hold.

Start with `cache`, which decides between the two. `capture` runs the user's code on `symbols`,
whose operations `rules` turns into a `graph`, and `plans` compiles and runs that. To change what
`jit` guards, go to `outside` for arguments, globals and attributes, and to `symbols.trace` for
branches on traced values.
"""
