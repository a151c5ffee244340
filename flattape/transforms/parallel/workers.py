"""Runs a task on each shard, with threads, an executor or a Dask client."""

import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import closing, contextmanager, nullcontext
from contextvars import Context
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import numpy as np
import optree

from flattape import threads
from flattape.config import config, options_in_force
from flattape.eager.values.stand_in import RealArray
from flattape.errors import ArgumentError, InputTypeError, Line, describe, on_behalf_of, user_line
from flattape.introspect.draws import Draws
from flattape.native.calls.call import is_compiled
from flattape.transforms.core.results import summary
from flattape.transforms.parallel.remote import brought_back, run_remotely
from flattape.transforms.parallel.shard_call import ShardCall
from flattape.transforms.parallel.sharing import fail_as_racing, unwritten
from flattape.transforms.parallel.shipping import Shipped, ShippedShard
from flattape.transforms.parallel.turns import must_take_turns

Result = TypeVar("Result")
Job = Callable[[object], Result]  # takes a shard
Outcomes = Generator[threads.Finished[Result]]
_turn = threading.RLock()  # for executors that we cannot hold back, whose workers may have threads


class _Caller(NamedTuple):
    """What a worker takes over from the caller of `parallel_sum`."""

    options: dict[str, Any]
    float_errors: Mapping[str, Any]
    line: Line
    shares_generators: bool
    takes_turns: bool
    handler: object = None  # of floating-point errors

    def __reduce__(self) -> tuple[object, ...]:
        return _Caller, self[:-1]  # the handler is called in its own process


class Workers:
    """The shards of one sum, and the executor that runs them."""

    def __init__(self, shards: Any, executor: object) -> None:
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
        self.is_on_cluster = _is_dask(self._executor, "Client")

    def results(
        self,
        task: Callable[..., Result],
        call: ShardCall,
        samples: Sequence[np.ndarray | None],
        *arrays: RealArray,
    ) -> Generator[Result]:
        """Yield `task(call, shard, sample, *arrays)` for each shard in order.

        Closing the generator cancels the rest.
        """
        executor = self._executor
        on_pool = executor is None and threads.count() > 1 and len(self.shards) != 1
        may_race = on_pool or isinstance(executor, futures.ThreadPoolExecutor)
        is_alone = (executor is None and not on_pool) or isinstance(
            executor, futures.ProcessPoolExecutor
        )
        takes_turns = not is_alone and must_take_turns(
            call, [] if self.is_on_cluster else self.shards
        )
        caller = _Caller(
            options_in_force(),
            np.geterr(),
            user_line(),
            may_race and not is_compiled(call.f),
            takes_turns and not may_race,
            np.geterrcall(),
        )
        jobs: list[Job[Result]] = [
            partial(_run, caller, task, call, sample, arrays) for sample in samples
        ]
        if self.is_on_cluster:
            finished = _by_dask(executor, jobs, self.shards, call.shipped_params)
        elif takes_turns if may_race else executor is None:
            finished = ((i, partial(job, self.shards[i])) for i, job in enumerate(jobs))
        elif on_pool:
            finished = _by_threads(jobs, self.shards)
        else:
            finished = _by_executor(executor, jobs, self.shards, call.shipped_params)
        early, turn = {}, 0
        with closing(finished):
            for number, result in finished:
                with in_shard(number):
                    early[number] = result()
                while turn in early:
                    yield early.pop(turn)
                    turn += 1


@contextmanager
def in_shard(number: int) -> Iterator[None]:
    """Add a shard's number to any error that is raised within."""
    try:
        yield
    except Exception as error:
        note = f"This happened in shard {number} of parallel_sum."
        vars(error).setdefault("__notes__", []).append(note)  # it may be frozen
        raise


def _is_dask(value: object, class_name: str) -> bool:
    """Say whether `value` is of a class in `dask.distributed`, without importing that."""
    return isinstance(value, getattr(sys.modules.get("distributed"), class_name, ()))


def _checked(executor: object, shards: list[object]) -> Any:
    """Check that `executor` can run these shards, and return it, or else their futures' client."""
    for part in _parts_of(shards):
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


def _parts_of(shards: Any) -> list[Any]:
    """Return the leaves of the first shard, which stands for all; none unless Dask is loaded."""
    return optree.tree_leaves(shards[:1]) if "dask" in sys.modules else []


def _is_lazy(value: object) -> bool:
    return hasattr(type(value), "__dask_graph__")


def _run(
    caller: _Caller,
    task: Callable[..., Result],
    call: ShardCall,
    sample: np.ndarray | None,
    arrays: tuple[RealArray, ...],
    shard: object,
) -> Any:
    """Run `task` on one shard, with the caller's settings but in a context of its own.

    A forked worker would otherwise be inside its parent's transform.
    """
    sent, shard = (
        (shard, shard.content) if isinstance(shard, Shipped) else (call.shipped_params, shard)
    )

    def run() -> Result:
        threads.is_shared_out.set(True)
        on_behalf_of.set((caller.line, run.__code__))
        draws = Draws([], with_numbas=False) if caller.shares_generators else None
        settings = config(**caller.options) if caller.options else nullcontext()
        turn = _turn if caller.takes_turns else nullcontext()
        with settings, np.errstate(**caller.float_errors), turn, unwritten(call.f, call.shared):
            found = task(call, shard, sample, *arrays)
        if draws and not draws.have_repeated():
            fail_as_racing(call.f)
        return found

    if sent.is_copy:
        return Context().run(run_remotely, run, sent)
    return Context().run(np.errstate(call=caller.handler)(run))


def _by_threads(jobs: list[Job[Result]], shards: list[object]) -> Outcomes[Result]:
    batch = threads.Batch(list(map(partial, jobs, shards)))
    try:
        yield from batch.start()
    finally:
        batch.stop()


def _by_executor(
    executor: futures.Executor, jobs: list[Job[Result]], shards: list[object], params: Shipped[Any]
) -> Outcomes[Result]:
    pending = {}
    try:
        for number, job in enumerate(jobs):
            shard = ShippedShard(shards[number], after=params)
            pending[executor.submit(job, shard)] = number, shard
        for future in futures.as_completed(pending):
            number, shard = pending.pop(future)
            yield number, partial(brought_back, future.result, shard)
    finally:
        running = [future for future in pending if not future.cancel()]
        if isinstance(executor, futures.ThreadPoolExecutor):  # they are using the caller's arrays
            futures.wait(running)


def _by_dask(
    client: Any, jobs: list[Job[Result]], shards: Any, params: Shipped[Any]
) -> Outcomes[Result]:
    def on_workers(part: object) -> object:
        return client.compute(part) if _is_lazy(part) and not _is_dask(part, "Future") else part

    if any(map(_is_lazy, _parts_of(shards))):
        shards = optree.tree_map(on_workers, shards)
    pending, name = {}, f"parallel_sum-{uuid4().hex}"
    try:
        for number, job in enumerate(jobs):
            pending[client.submit(job, shards[number], key=(name, number))] = number
        as_completed = sys.modules["distributed"].as_completed
        for future, found in as_completed(
            pending, client.loop, with_results=True, raise_errors=False
        ):
            result = repeat(found).__next__ if future.status == "finished" else future.result
            yield pending.pop(future), partial(brought_back, result, params)
    finally:
        if pending:
            client.cancel(list(pending))
