"""What traced code calls in place of the functions that a symbol cannot intercept."""

from flattape.replay.substitutes import (  # noqa: F401 (they register their substitutes)
    for_builtins,
    for_copy,
    for_math,
    for_numpy,
)
from flattape.replay.substitutes.table import SUBSTITUTES

__all__ = ["SUBSTITUTES"]
