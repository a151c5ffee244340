"""The substitutes, by the function that each stands in for."""

from collections.abc import Callable
from typing import Any

from flattape.registry import Table

SUBSTITUTES: Table[Any, Callable[..., Any]] = Table()
substitutes = SUBSTITUTES.register
