"""The generators from which a function draws. They show what its values may not, at amplitude 0."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flattape.native.runtime import random_states


class _Source(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]


_SHARED = [
    _Source(partial(np.random.get_state, legacy=False), np.random.set_state),
    _Source(random.getstate, random.setstate),
]
_NUMBAS = _Source(random_states.get, random_states.put)  # each thread has its own


class Draws:
    def __init__(self, generators: list[Any], with_numbas: bool = True) -> None:
        sources = [*_SHARED, *[_NUMBAS] * with_numbas, *map(_source_of, generators)]
        self._states = [(source, _state_of(source)) for source in sources]

    def end_first_run(self) -> bool:
        """Whether anything was drawn."""
        states = [(source, old, _state_of(source)) for source, old in self._states]
        self._states = [(source, new) for source, old, new in states if new != old]
        return bool(self._states)

    def have_repeated(self) -> bool:
        """After all the steps have run again. Only steps that seed them can end as they did."""
        return all(_state_of(source) == state for source, state in self._states)

    def rewind(self) -> None:
        for source, state in self._states:
            source.set(pickle.loads(state))

    @contextmanager
    def undone(self) -> Iterator[None]:
        before = [(source, source.get()) for source, _ in self._states]
        try:
            yield
        finally:
            for source, state in before:
                source.set(state)


def _source_of(generator: Any) -> _Source:
    if isinstance(generator, random.Random):
        return _Source(generator.getstate, generator.setstate)
    if isinstance(generator, np.random.RandomState):
        return _Source(partial(generator.get_state, legacy=False), generator.set_state)
    bits = generator.bit_generator
    return _Source(lambda: bits.state, partial(setattr, bits, "state"))


def _state_of(source: _Source) -> bytes:
    return pickle.dumps(source.get())
