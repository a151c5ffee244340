"""Defines `parallel_sum`, and puts its totals on the caller's tape."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import optree

from flattape.config import current_settings
from flattape.eager.blocks.block_op import BlockOp, Call
from flattape.eager.values.announcements import announcing
from flattape.eager.values.array import Array
from flattape.eager.values.operands import append_nodes, holds_traced, open_operand, plain, words_of
from flattape.eager.values.stand_in import RealArray, Shape
from flattape.errors import (
    ON_PURPOSE,
    LostDerivativeError,
    OutputTypeError,
    TapeMismatchError,
    name_of,
)
from flattape.introspect.search import hides_handles
from flattape.lifting.hooks.calls import call_lifted
from flattape.lifting.hooks.views import traced_views
from flattape.transforms.checkpoints.recomputed import RunAgain
from flattape.transforms.closures.skeletons import sample_of
from flattape.transforms.core.leaves import Layout, Structure
from flattape.transforms.core.results import summary
from flattape.transforms.core.user_code import Function, check_callable, fail
from flattape.transforms.parallel import tasks
from flattape.transforms.parallel.shard_call import ShardCall, taken_apart
from flattape.transforms.parallel.tasks import FlatArrays, Task
from flattape.transforms.parallel.workers import Workers, in_shard


def parallel_sum(
    f: Function, shards: Iterable[object], *params: object, executor: object = None
) -> Any:
    """Add up `f(shard, *params)` over the shards, in their order however many workers there are.

    `executor` is one from `concurrent.futures`, a `dask.distributed.Client`, or None for threads.
    With Dask, the shards may be futures or a collection's partitions, which stay on their workers.
    """
    check_callable("parallel_sum", f)
    workers = Workers(shards, executor)
    if not workers.shards:
        return 0.0
    call, x = taken_apart(f, params)
    if x is not None and current_settings().debug_nans and not workers.is_on_cluster:
        with announcing("parallel_sum", (shards, *params)):
            return _on_this_tape(f, workers.shards, params)
    if hides_handles(call, workers.shards):
        _fail_as_hidden(call)
    try:
        with announcing("parallel_sum", (shards, *params)):
            return _plain_total(call, workers) if x is None else _traced_total(call, workers, x)
    except TapeMismatchError as error:
        error.add_note(_ONLY_PARAMETERS)
        raise


_ONLY_PARAMETERS = "Traced values must be parameters of parallel_sum, not in a shard or a global."


def _fail_as_hidden(call: ShardCall) -> None:
    cause = f"{name_of(call.f)} can reach a traced value that parallel_sum cannot send to a worker."
    fail(LostDerivativeError, cause, f"{_ONLY_PARAMETERS}\n{ON_PURPOSE}", call.f)


def _fail_as_unlike(call: ShardCall, number: int) -> None:
    cause = f"The results of shards 0 and {number} differ in structure or shape."
    fail(OutputTypeError, cause, "Sum over each shard's own entries, with np.sum.", call.f)


def _on_this_tape(f: Function, shards: list[object], params: tuple[object, ...]) -> object:
    """Add up the shards on the caller's tape, which alone can show what NaN reaches the result."""
    total: Any = None
    for number, shard in enumerate(shards):
        with in_shard(number):
            term = traced_views(call_lifted(f, shard, *params))
        total = optree.tree_map(np.add, total, term) if number else optree.tree_map(copy, term)
    return total


def _plainly(call: ShardCall, shard: object, sample: None) -> tuple[list[Any], optree.PyTreeSpec]:
    """Run a shard that has no traced values, and return its result's leaves and structure."""
    leaves, structure = optree.tree_flatten(call.plainly(shard), none_is_leaf=True)
    for leaf in leaves:
        if holds_traced(leaf):
            _fail_as_hidden(call)
        if not isinstance(leaf, np.ndarray | np.number | np.bool_ | float | int | complex):
            cause = f"parallel_sum cannot add up {summary(leaf)}."
            fail(OutputTypeError, cause, "Return numbers, arrays or pytrees of them.", call.f)
    return [leaf + 0 for leaf in leaves], structure  # f may fill the same array each time


def _plain_total(call: ShardCall, workers: Workers) -> object:
    with closing(workers.results(_plainly, call, [None] * len(workers.shards))) as results:
        total, structure = next(results)
        shapes = list(map(np.shape, total))
        for number, (leaves, own) in enumerate(results, 1):
            if own != structure or list(map(np.shape, leaves)) != shapes:
                _fail_as_unlike(call, number)
            total = [a + b for a, b in zip(total, leaves, strict=True)]
    return structure.unflatten(total)


def _traced_total(call: ShardCall, workers: Workers, x: Array) -> object:
    """Add up the shards' values and Jacobians in `x`, and record the totals on the tape of `x`."""
    samples, nothing = [], [None] * len(workers.shards)
    with closing(workers.results(tasks.first_run, call, nothing, plain(x))) as results:
        for number, found in enumerate(results):
            if holds_traced(found.arrays):
                _fail_as_hidden(call)
            samples.append(sample_of(found.arrays[0]))
            if not number:
                layout, totals = found
            elif _form_of(found.layout) == _form_of(layout):
                totals = _added(totals, found.arrays)
            else:
                _fail_as_unlike(call, number)
    recording = x.recording
    may_run_again = recording.outer is not None or len(totals) == 1
    as_it_was = call.kept(recording) if may_run_again else lambda: call

    def rerun(task: Task, *arrays: RealArray) -> Generator[FlatArrays]:
        return workers.results(task, as_it_was(), samples, *arrays)

    summed = _Summed(rerun, partial(tasks.again, layout), totals)
    if len(totals) == 1:
        (value,) = summed(x)
    else:
        recording.flush()
        opened = open_operand(recording, x)
        value, matrix = summed(opened.value)  # a block only on the tapes outside this one
        nodes = np.broadcast_to(opened.nodes(), (layout.size, x.size))
        value = append_nodes(recording, value, nodes, matrix.reshape(nodes.shape))
    return layout.unpack(recording, words_of(value))


def _form_of(layout: Layout) -> tuple[Structure, list[Shape]]:
    structure = None if layout.structure is None or layout.structure.is_leaf() else layout.structure
    return structure, [span.shape for span in layout.spans]


@np.errstate(all="ignore")
def _added(totals: FlatArrays, arrays: FlatArrays) -> FlatArrays:
    return tuple(a + b for a, b in zip(totals, arrays, strict=True))


class _Summed(RunAgain):
    """The sum of a task over the shards. Its derivatives are such sums too."""

    def __init__(
        self,
        rerun: Callable[..., Generator[FlatArrays]],
        task: Task,
        known: FlatArrays | None = None,
    ) -> None:
        super().__init__(lambda *arrays: known or self._total(arrays))
        self._rerun, self._task = rerun, task

    def _total(self, arrays: FlatArrays) -> FlatArrays:
        with closing(self._rerun(self._task, *arrays)) as results:
            totals = tuple(next(results))
            for found in results:
                totals = _added(totals, found)
        return totals

    def derivative(self, call: Call, is_forward: bool) -> BlockOp:
        task = partial(tasks.derivative, self._task, is_forward, len(call.operands))
        return _Summed(self._rerun, task)
