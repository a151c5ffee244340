"""The one pool of threads. It has as many as Numba would use, and starts them when first needed."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar
from functools import cache
from typing import Any

from numba import config

# Work that has been shared out is not shared out again: it could wait for its own thread.
is_shared_out = ContextVar("flattape_is_shared_out", default=False)


def count() -> int:
    return 1 if is_shared_out.get() else int(config.NUMBA_NUM_THREADS)


@cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(config.NUMBA_NUM_THREADS, thread_name_prefix="flattape")


def each(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """This thread takes the first item. Whatever happens, none is running when this ends."""
    if len(items) == 1:
        return [function(items[0])]
    futures = [pool().submit(function, item) for item in items[1:]]
    try:
        return [*map(function, items[:1]), *(future.result() for future in futures)]
    finally:
        wait([future for future in futures if not future.cancel()])


def spans(whole: range) -> list[range]:
    """One for each thread, of about equal lengths."""
    parts = max(1, min(count(), len(whole)))
    ends = [whole.start + len(whole) * i // parts for i in range(parts + 1)]
    return list(map(range, ends, ends[1:]))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)  # a child has none of the threads
