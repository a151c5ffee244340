"""Notices a function's draws of random numbers, which its values may not show at amplitude 0."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flattape.native.runtime import random_states

RandomGenerator = np.random.Generator | np.random.RandomState | random.Random


class _Source(NamedTuple):
    """The functions that get and set one generator's state."""

    get: Callable[[], object]
    set: Callable[[Any], None]


_SHARED = [
    _Source(partial(np.random.get_state, legacy=False), np.random.set_state),
    _Source(random.getstate, random.setstate),
]
_NUMBAS = _Source(random_states.get, random_states.put)  # each thread has its own


class Draws:
    """The states of some generators, and of the global ones of NumPy, `random` and Numba."""

    def __init__(self, generators: Iterable[RandomGenerator], with_numbas: bool = True) -> None:
        sources = [*_SHARED, *[_NUMBAS] * with_numbas, *map(_source_of, generators)]
        self._states = [(source, _state_of(source)) for source in sources]

    def end_first_run(self) -> bool:
        """Keep only the generators that have moved, in their new states. Say whether any has."""
        states = [(source, old, _state_of(source)) for source, old in self._states]
        self._states = [(source, new) for source, old, new in states if new != old]
        return bool(self._states)

    def have_repeated(self) -> bool:
        """Say whether every generator is in its kept state.

        After all of a loop's steps have run again, that is only so if the steps seed them.
        """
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
    bits = generator.bit_generator
    return _Source(lambda: bits.state, partial(setattr, bits, "state"))


def _state_of(source: _Source) -> bytes:
    return pickle.dumps(source.get())
