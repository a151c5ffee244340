"""Checks `argnums`, which says what positional arguments a transform differentiates."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from flattape.errors import ArgnumsError, describe


class Argnums:
    """A checked `argnums` option. It `is_single` if it was one integer, and not a sequence."""

    def __init__(self, argnums: int | Sequence[int]) -> None:
        self.is_single = not isinstance(argnums, tuple | list | range)
        given: Any = [argnums] if self.is_single else argnums
        try:
            if any(isinstance(number, bool) for number in given):
                raise TypeError
            self._numbers = [operator.index(number) for number in given]
        except TypeError:
            fix = "Pass an integer or a tuple of integers."
            raise ArgnumsError(describe(f"argnums cannot be {argnums!r}.", fix)) from None
        self._given = argnums
        self._by_count: dict[int, list[int]] = {}

    def positions(self, count: int) -> list[int]:
        """Return the chosen positions in a call of `count` arguments, none of them negative."""
        if count not in self._by_count:
            if not all(-count <= number < count for number in self._numbers):
                cause = f"argnums={self._given!r}, but the call has {count} positional arguments."
                fix = "Count from 0, and pass the arguments to differentiate by position."
                raise ArgnumsError(describe(cause, fix))
            positions = [number % count for number in self._numbers]
            if len(set(positions)) < len(positions):
                cause = f"argnums={self._given!r} names an argument twice."
                raise ArgnumsError(describe(cause, "Name each argument once."))
            self._by_count[count] = positions
        return self._by_count[count]


FIRST = Argnums(0)


@functools.cache
def all_of(count: int) -> Argnums:
    """Return the `Argnums` that choose each of `count` arguments."""
    return Argnums(range(count))
