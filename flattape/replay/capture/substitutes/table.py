"""Holds the substitutes, by the function that each stands in for."""

from flattape.registry import Table
from flattape.replay.symbols.symbol import Function

SUBSTITUTES: Table[Function, Function] = Table()
substitutes = SUBSTITUTES.register
