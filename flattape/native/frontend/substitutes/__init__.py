"""Replaces, for the private target, the routines that Numba leaves to C or takes shortcuts in.

The substitutes are overloads for that target alone. They declare no derivative: small problems are
loops that are recorded like the user's, and large ones are handed to the blocks that eager code
uses. Start with `common`, then `products`.
"""
