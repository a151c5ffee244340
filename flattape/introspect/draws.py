"""Saves the states of random generators, to notice a function's draws or to have it repeat them."""

import copy
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flattape.native.runtime import random_states

RandomGenerator = (
    np.random.Generator | np.random.BitGenerator | np.random.RandomState | random.Random
)


class _Source(NamedTuple):
    """The functions that get and set one generator's state."""

    get: Callable[[], object]
    set: Callable[[Any], None]


_SHARED = [
    _Source(partial(np.random.get_state, legacy=False), np.random.set_state),
    _Source(random.getstate, random.setstate),
]
_NUMBAS = _Source(random_states.get, random_states.put)  # each thread has its own


def generators_among(items: Iterable[Any]) -> list[RandomGenerator]:
    """Return each of the items that is a generator with a state, once."""
    found = {id(item): item for item in items if issubclass(type(item), RandomGenerator)}
    return [item for item in found.values() if not isinstance(item, random.SystemRandom)]


class Draws:
    """The states of some generators, and of the global ones of NumPy, `random` and Numba."""

    def __init__(self, generators: Iterable[RandomGenerator], with_numbas: bool = True) -> None:
        sources = [*_SHARED, *[_NUMBAS] * with_numbas, *map(_source_of, generators)]
        self._states = [(source, _state_of(source)) for source in sources]
        self._moved: set[_Source] = set()

    @property
    def nbytes(self) -> int:
        return sum(len(state) for _, state in self._states)

    def now(self, more: Iterable[RandomGenerator] = ()) -> "Draws":
        """Return the present states of these generators, and of `more`."""
        later = copy.copy(self)
        sources = [*(source for source, _ in self._states), *map(_source_of, more)]
        later._states = [(source, _state_of(source)) for source in sources]
        return later

    def note_moves(self) -> None:
        """Note the generators that have moved. A later seed could bring them back."""
        self._moved.update(source for source, state in self._states if _state_of(source) != state)

    def keep_moved(self) -> bool:
        """Keep only the generators that have moved, in their old states. Say whether any has."""
        self.note_moves()
        self._states = [pair for pair in self._states if pair[0] in self._moved]
        return bool(self._states)

    def have_repeated(self) -> bool:
        """Say whether every generator is in its kept state."""
        return all(_state_of(source) == state for source, state in self._states)

    def rewind(self) -> None:
        """Put the generators back in their kept states."""
        for source, state in self._states:
            source.set(pickle.loads(state))

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Undo, on leaving the `with` statement, the draws that were made within it."""
        before = [(source, source.get()) for source, _ in self._states]
        try:
            yield
        finally:
            for source, state in before:
                source.set(state)


def _source_of(generator: RandomGenerator) -> _Source:
    if isinstance(generator, random.Random):
        return _Source(generator.getstate, generator.setstate)
    if isinstance(generator, np.random.RandomState):
        return _Source(partial(generator.get_state, legacy=False), generator.set_state)
    bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
    return _Source(lambda: bits.state, partial(setattr, bits, "state"))


def _state_of(source: _Source) -> bytes:
    return pickle.dumps(source.get())
