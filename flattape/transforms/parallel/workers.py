"""Running a task on each shard, with threads, an executor or a Dask client."""

import sys
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from contextlib import closing, nullcontext
from contextvars import Context
from functools import partial
from itertools import repeat
from typing import Any
from uuid import uuid4

import numpy as np

from flattape import threads
from flattape.config import config, options_in_force
from flattape.errors import ArgumentError, InputTypeError, describe
from flattape.transforms.results import summary

Job = Callable[[Any], Any]  # of a shard
Finished = Generator[tuple[int, Callable[[], Any]]]  # shards' numbers, and what gives each result


class Workers:
    def __init__(self, shards: Any, executor: Any) -> None:
        if hasattr(shards, "to_delayed"):  # a Dask collection
            shards = (
                np.ravel(shards.to_delayed()) if hasattr(shards, "chunks") else shards.to_delayed()
            )
        try:
            each = iter(shards)
        except TypeError:
            cause = f"The shards of parallel_sum cannot be {summary(shards)}."
            raise InputTypeError(describe(cause, "Pass a list of them.")) from None
        self.shards = list(each)
        self._executor = _checked(executor, self.shards)

    def results(
        self, task: Callable[..., Any], samples: Sequence[Any], *arrays: Any
    ) -> Generator[Any]:
        """`task(shard, sample, *arrays)` for each, in order. Closing this cancels the rest."""
        settings = options_in_force(), np.geterr()
        jobs: list[Job] = [partial(_run, settings, task, sample, arrays) for sample in samples]
        if _is_dask(self._executor, "Client"):
            finished = _by_dask(self._executor, jobs, self.shards)
        elif self._executor is None and threads.count() == 1:
            finished = ((i, partial(job, self.shards[i])) for i, job in enumerate(jobs))
        else:
            finished = _by_executor(self._executor or threads.pool(), jobs, self.shards)
        early, turn = {}, 0
        with closing(finished):
            for number, result in finished:
                try:
                    early[number] = result()
                except Exception as error:
                    note = f"This happened in shard {number} of parallel_sum."
                    vars(error).setdefault("__notes__", []).append(note)  # it may be frozen
                    raise
                while turn in early:
                    yield early.pop(turn)
                    turn += 1


def _is_dask(value: Any, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("distributed"), kind, ()))


def _checked(executor: Any, shards: list[Any]) -> Any:
    first: Any = shards[0] if shards else None
    parts = first if type(first) in (tuple, list) and len(first) < 100 else [first]
    for part in parts:
        if executor is None and _is_dask(part, "Future"):
            executor = part.client
        is_remote = _is_dask(part, "Future") or _is_lazy(part)
        if is_remote and not _is_dask(executor, "Client"):
            cause = "These shards are Dask's, but the executor is not a Dask client."
            raise ArgumentError(describe(cause, "Pass executor=client."))
    if executor is not None and not hasattr(executor, "submit"):
        fix = "Pass a concurrent.futures executor, a dask.distributed.Client, or None for threads."
        raise ArgumentError(describe(f"executor cannot be {executor!r}.", fix))
    return executor


def _is_lazy(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__")


def _run(settings: Any, task: Any, sample: Any, arrays: tuple[Any, ...], shard: Any) -> Any:
    """In a context of its own: a forked worker would otherwise be inside its parent's transform."""

    def run() -> Any:
        threads.is_shared_out.set(True)
        with config(**settings[0]) if settings[0] else nullcontext(), np.errstate(**settings[1]):
            return task(shard, sample, *arrays)

    return Context().run(run)


def _by_executor(executor: Any, jobs: list[Job], shards: list[Any]) -> Finished:
    pending = {}
    try:
        for number, job in enumerate(jobs):
            pending[executor.submit(job, shards[number])] = number
        for future in futures.as_completed(pending):
            yield pending.pop(future), future.result
    finally:
        running = [future for future in pending if not future.cancel()]
        if isinstance(executor, futures.ThreadPoolExecutor):  # they are using the caller's arrays
            futures.wait(running)


def _by_dask(client: Any, jobs: list[Job], shards: list[Any]) -> Finished:
    def on_workers(shard: Any) -> Any:
        if type(shard) is tuple:
            return tuple(map(on_workers, shard))
        return client.compute(shard) if _is_lazy(shard) and not _is_dask(shard, "Future") else shard

    pending, name = {}, f"parallel_sum-{uuid4().hex}"
    try:
        for number, job in enumerate(jobs):
            pending[client.submit(job, on_workers(shards[number]), key=(name, number))] = number
        as_completed = sys.modules["distributed"].as_completed
        for future, found in as_completed(
            pending, client.loop, with_results=True, raise_errors=False
        ):
            result = repeat(found).__next__ if future.status == "finished" else future.result
            yield pending.pop(future), result
    finally:
        if pending:
            client.cancel(list(pending))
