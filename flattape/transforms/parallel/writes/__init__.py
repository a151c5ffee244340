"""Finds, before a call is made, which of the objects that exist already it may write to.

A comparison of contents would miss a work array that ends as it began. So the source is read, with
each name standing for the real objects that it may refer to. What cannot be followed may write to
anything. Start with `calls`. `bodies` reads one function, `libraries` has the calls that go by
their names, and `referents` are what an expression may refer to.
"""
