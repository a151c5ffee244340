"""Checks that shards leave alone what they share: the call's arrays, and global generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from flattape.errors import ArgumentError, name_of
from flattape.introspect.changes import ArraySnapshot, LargeArrays
from flattape.transforms.core.user_code import Function, fail


@contextmanager
def unwritten(f: Function, arrays: list[np.ndarray]) -> Iterator[None]:
    """Raise if `f` writes to `arrays`, even over another error, which such a write may explain."""
    before = ArraySnapshot(dict(enumerate(arrays)), LargeArrays.SAMPLED)
    try:
        yield
    finally:
        if before.changed():
            cause = f"{name_of(f)} wrote to an array that all shards of parallel_sum share."
            fail(ArgumentError, cause, "Write to a copy, or make that array within it.", f)


def fail_as_racing(f: Function) -> None:
    cause = f"{name_of(f)} used a global random generator, for which the threads race."
    fail(ArgumentError, cause, "Make one in each shard, with np.random.default_rng(seed).", f)
