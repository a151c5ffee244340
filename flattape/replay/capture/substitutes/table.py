"""The substitutes, by the function that each stands in for."""

from collections.abc import Callable
from typing import Any

from flattape.eager.values.dispatch import registrar

SUBSTITUTES: dict[Any, Callable[..., Any]] = {}
substitutes = registrar(SUBSTITUTES)
