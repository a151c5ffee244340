"""The private target's own versions of routines that Numba leaves to C, or takes shortcuts in.

They are overloads for that target alone. They declare no derivative: small problems are loops that
are recorded like the user's, and large ones are handed to the blocks that eager code uses. Start
with `common`, then `products`.
"""
