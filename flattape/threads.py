"""The one pool of threads. It has as many as Numba would use, and starts them when first needed.

It is no `ThreadPoolExecutor`: Ctrl-C can leave one of that class's locks held, and every later call
then hangs. Here the threads share only locks and queues that are written in C.
"""

import os
from _thread import LockType
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Generic, NoReturn, TypeVar

from numba import config

Item = TypeVar("Item")
Result = TypeVar("Result")
# A job's number, and a call that returns or raises its outcome, once.
Finished = tuple[int, Callable[[], Result]]

# Work that has been shared out is not shared out again: it could wait for its own thread.
is_shared_out = ContextVar("flattape_is_shared_out", default=False)


def count() -> int:
    """Return how many threads may share some work: 1 within work that is already shared out."""
    return 1 if is_shared_out.get() else int(config.NUMBA_NUM_THREADS)


class _Pool:
    """Daemon threads that take work from one queue."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._starting, self._started = Lock(), 0

    def submit(self, work: Callable[[], None]) -> None:
        with self._starting:
            while self._started < config.NUMBA_NUM_THREADS:
                Thread(target=self._serve, name=f"flattape_{self._started}", daemon=True).start()
                self._started += 1
        self._inbox.put(work)

    def _serve(self) -> None:
        while True:
            self._inbox.get()()


_pool = _Pool()


class Batch(Generic[Result]):
    """Some jobs that run on the pool. Call `start` inside a `try` whose `finally` calls `stop`."""

    def __init__(self, jobs: Sequence[Callable[[], Result]]) -> None:
        self._waiting, self._count = deque(enumerate(jobs)), len(jobs)
        self._finished: SimpleQueue[Finished[Result]] = SimpleQueue()
        self._shifts = [Lock() for _ in jobs[: config.NUMBA_NUM_THREADS]]  # held while working

    def start(self) -> Iterator[Finished[Result]]:
        """Hand the jobs to the pool, and return an iterator over their outcomes as they finish."""
        for shift in self._shifts:
            _pool.submit(partial(self._work, shift))
        return (self._finished.get() for _ in range(self._count))

    def stop(self) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        self._waiting.clear()
        for shift in self._shifts:
            with shift:
                pass

    def _work(self, shift: LockType) -> None:
        """Run jobs until none is left, and hold `shift` meanwhile so that `stop` can wait."""
        with shift, suppress(IndexError):
            while True:
                self._run(*self._waiting.popleft())

    def _run(self, number: int, job: Callable[[], Result]) -> None:
        try:
            self._finished.put((number, [job()].pop))
        except BaseException as error:
            self._finished.put((number, partial(_raise, [error])))


def _raise(errors: list[BaseException]) -> NoReturn:
    raise errors.pop()  # a frame that kept it would be in a cycle with its traceback


def each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Call `function` on all the items in parallel, and return the results in order.

    This thread takes the first item. Whatever happens, no call is still running when this one ends.
    """
    if len(items) == 1:
        return [function(items[0])]
    batch = Batch([partial(function, item) for item in items[1:]])
    try:
        others = batch.start()
        # Not `map` or a generator: they would not pass a job's StopIteration on.
        return [function(item) for item in items[:1]] + [result() for _, result in sorted(others)]
    finally:
        batch.stop()


def spans(whole: range) -> list[range]:
    """Cut a range into one span for each thread, of about equal lengths."""
    parts = max(1, min(count(), len(whole)))
    ends = [whole.start + len(whole) * i // parts for i in range(parts + 1)]
    return list(map(range, ends, ends[1:]))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # a child has none of the threads
