"""What shards share and must leave alone: the call's arrays, and the global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from flattape.errors import ArgumentError, name_of
from flattape.transforms.core.user_code import Function, fail

_MOST_COMPARED = 10_000  # entries of an array; of a larger one, a sample


@contextmanager
def unwritten(f: Function, arrays: list[np.ndarray]) -> Iterator[None]:
    """A write also explains any error that it has caused in another shard."""
    before = list(map(_sample_of, arrays))
    try:
        yield
    finally:
        if list(map(_sample_of, arrays)) != before:
            cause = f"{name_of(f)} wrote to an array that all shards of parallel_sum share."
            fail(ArgumentError, cause, "Write to a copy, or make that array within it.", f)


def _sample_of(array: np.ndarray) -> bytes:
    if array.size <= _MOST_COMPARED:
        return array.tobytes()
    return array.flat[:256].tobytes() + array.flat[:: array.size // 257].tobytes()


def global_draws() -> Any:
    state = np.random.get_state(legacy=False)["state"]
    return [np.asarray(part).tobytes() for part in state.values()], random.getstate()


def fail_as_racing(f: Function) -> None:
    cause = f"{name_of(f)} used a global random generator, for which the threads race."
    fail(ArgumentError, cause, "Make one in each shard, with np.random.default_rng(seed).", f)
