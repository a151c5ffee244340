"""Defines `vmap`. One lane is traced, and its plan runs on many; those that fail it regroup."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import optree

from flattape.device import cuda_device, is_on_device
from flattape.eager.values.operands import plain
from flattape.errors import ArgumentError, describe
from flattape.introspect.recipes import Recipe, recipes
from flattape.lifting.bytecode.tables import live_tracer, tracer
from flattape.lifting.hooks.calls import call, call_lifted
from flattape.replay.cache import MOST_PLANS, Path, PlanCache
from flattape.replay.capture.tracing import Tracing
from flattape.replay.plans.compiler import Options
from flattape.replay.plans.tied_calls import Tie
from flattape.replay.refusal import OUT_OF_DOMAIN, Unreplayable
from flattape.replay.symbols.forms import NUMBERS, form_of, is_exact
from flattape.transforms.batches import axes
from flattape.transforms.batches.axes import Arguments, MappedArray
from flattape.transforms.batches.compiled_lanes import in_compiled_code
from flattape.transforms.batches.host_copies import holds_device_arrays, to_device, to_host
from flattape.transforms.batches.planned_lanes import run_lanes
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.jitted import Jitted, Replayed, can_replay, is_compiled_within

_FEW_LANES, _MOST_RARE_PATHS = 16, 4  # after so many paths with few lanes, the rest go one by one
_MOST_ASKS, _MOST_MISFITS = 32, 8

# What a `PlanCache` gets for one lane: its leaves, then `shared` and `layout`; and no keywords.
_LaneCall = tuple[tuple[object, ...], dict[str, object]]
_Ties = dict[int, Tie]  # by lane


def vmap(f: Function, in_axes: object = 0, out_axes: object = 0) -> Function:
    """Return a function that calls `f` for each lane: each index along `in_axes` of its arguments.

    An axis is an integer, or None for an argument that all lanes share. Each option is one axis,
    or a pytree of them that begins as the arguments, or the result, do. Keywords have the axis 0.
    """
    check_callable("vmap", f)
    axes.check_axes("in_axes", in_axes)
    axes.check_axes("out_axes", out_axes)
    return Mapped(f, in_axes, out_axes)


class Mapped(Replayed):
    """A function that `vmap` has made."""

    def __init__(self, f: Function, in_axes: object, out_axes: object) -> None:
        function, options = (f.function, f.options) if type(f) is Jitted else (f, Options())
        super().__init__(function, "vmap", _enter, options)
        self.in_axes, self._out_axes = in_axes, out_axes
        recipes[self] = Recipe(vmap, f, {"in_axes": in_axes, "out_axes": out_axes})

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if tracer.get() is not None:
            return call(self, *args, **kwargs)
        given = axes.split(self.in_axes, args, kwargs)
        stays = holds_device_arrays((args, kwargs))
        if not given.count:
            groups = [self._without_lanes(given)]
        elif is_compiled_within(self.function):
            groups = [self.afresh(self._compiled, *given)]
        else:
            lanes, groups = zip(*self._regrouping(given, stays), strict=True)
        groups = to_device(groups) if stays else groups
        result = groups[0] if len(groups) == 1 else _merged(lanes, groups)
        return axes.arranged(self._out_axes, result)

    def _compiled(self, *parts: Any) -> object:
        """Run the lanes of an `@njit` function, given the fields of its `Arguments`."""
        given = Arguments(*parts)
        lanes = in_compiled_code(self.function, given)
        return axes.stacked(lanes) if lanes else self._one_by_one(range(given.count), *given)

    def _one_by_one(self, lanes: Iterable[int], *parts: Any) -> object:
        """Make a plain call for each of `lanes`, given the fields of the `Arguments`."""
        given = Arguments(*parts)
        calls = (given.of_lane([array[lane] for array in given.mapped]) for lane in lanes)
        results = [call_lifted(self.function, *args, **kwargs) for args, kwargs in calls]
        return axes.stacked(results)

    def _without_lanes(self, given: Arguments) -> object:
        """Return empty results, shaped by a short trace of an invented lane, which is undone."""

        def enter(*call: Any) -> object:
            live_tracer.get().trace.asks_left = _MOST_ASKS
            return _enter(*call)

        def empty(path: Path, tracing: Tracing) -> list[object]:
            values = [np.empty((0, *form.shape), form.dtype) for form in path.captured.forms]
            result = path.captured.build(values)
            tracing.undo()
            return [optree.tree_map(lambda x: x if np.ndim(x) else np.full(0, x), result)]

        leaves = tuple(np.full(x.shape[1:], x.dtype.kind == "f", x.dtype)[()] for x in given.mapped)
        call: _LaneCall = (leaves, given.shared, given.layout), {}
        cache = PlanCache(self.function, enter, "", None, self.options)
        if is_compiled_within(self.function) or not (found := cache.attempt(*call, empty)):
            cause = "vmap has no lanes, and cannot tell the shapes of this function's results."
            raise ArgumentError(describe(cause, "Handle the empty case before the call."))
        return found[0]

    def _regrouping(self, given: Arguments, stays: bool) -> list[tuple[np.ndarray, object]]:
        """Run the lanes in groups that take the same path, and return each one's lanes and results.

        With `stays`, results are left on the GPU. Lanes that no plan serves are the last group.
        """
        cache, pending, groups = self.cache, np.arange(given.count), []
        misfits: list[int] = []  # a GPU can round a lane out of the path that its own trace took
        tied: list[tuple[Callable[[np.ndarray], tuple[np.ndarray, _Ties]], _Ties]] = []

        def example(lane: int | None = None) -> _LaneCall:
            leaves = [_lane_of(array, lane or 0, lane is not None) for array in given.mapped]
            return (tuple(leaves), given.shared, given.layout), {}

        def run(path: Path, inputs: list[Any], lanes: np.ndarray) -> tuple[np.ndarray, _Ties]:
            device = cuda_device() if stays else cache.device_for(path)
            is_done, result, ties = run_lanes(path, given, inputs, lanes, device, stays)
            if is_done.any():
                groups.append((lanes[is_done], result))
            return lanes[~is_done], ties

        def take(path: Path, inputs: list[Any]) -> bool:
            nonlocal pending
            count, (pending, ties) = len(pending), run(path, inputs, pending)
            if ties:
                tied.append((partial(run, path, inputs), ties))
                pending = np.setdiff1d(pending, list(ties))
            return len(pending) < count

        def take_new(lane: int, path: Path, tracing: Tracing) -> bool | None:
            lane_call, runs = example(), not (path.captured.obstacle or path.program.has_calls)
            if runs and not take(path, path.captured.inputs):
                if not (stays or cache.device_for(path)) or len(misfits) == _MOST_MISFITS:
                    raise Unreplayable(OUT_OF_DOMAIN, may_pass=True)
                misfits.append(lane)
                return True
            cache.keep(path, *lane_call, is_retrace=max(len(groups), len(tied)) == 1)
            return runs or None

        can_trace = can_replay() and all(map(_fits_a_plan, given.mapped))
        try:
            for path, inputs in cache.matching(cache.paths if can_trace else (), *example()):
                can_trace &= not path.program.has_calls  # each lane would make them by itself
                if not path.program.has_calls and len(pending) and take(path, inputs):
                    cache.note_replay(path)
        except Unreplayable:  # there is no plan of this width, or no derivative of it
            can_trace = False
        while len(pending) and can_trace and max(len(groups), len(tied)) < MOST_PLANS:
            few = min(_FEW_LANES, given.count // _FEW_LANES)
            sizes = [len(lanes) for lanes, _ in groups], [len(ties) for _, ties in tied]
            if max(sum(size < few for size in some) for some in sizes) >= _MOST_RARE_PATHS:
                break
            others = [x for x in pending[: len(misfits) + 1].tolist() if x not in misfits]
            if not others:
                break
            with cache.lock:
                can_trace = bool(cache.attempt(*example(others[0]), partial(take_new, others[0])))
        for again, ties in tied:
            harmless = self._at_ties(ties, given, groups)
            pending = np.union1d(pending, again(harmless)[0]) if len(harmless) else pending
        if len(pending):
            groups.append((pending, self.afresh(self._one_by_one, pending.tolist(), *given)))
        cache.warn()
        return groups

    def _at_ties(
        self, ties: _Ties, given: Arguments, groups: list[tuple[np.ndarray, object]]
    ) -> np.ndarray:
        """Add plain calls for tied lanes to `groups`, and return those that prove to need none."""
        harmless = []
        for lane, tie in ties.items():
            if tie.is_harmless():
                harmless.append(lane)
            else:
                groups.append(
                    (np.array([lane]), self.at_tie(tie, self._one_by_one, [lane], *given))
                )
        return np.array(harmless, int)


def _fits_a_plan(array: Any) -> bool:
    """Say whether a plan's floats can hold the entries of `array` exactly."""
    is_known = array.dtype.type in NUMBERS if is_on_device(array) else form_of(array)
    return bool(is_known) and is_exact(array)


def _lane_of(array: MappedArray, lane: int, needs_values: bool) -> object:
    """Return one lane of `array` on the host.

    Unless it `needs_values`, a GPU's lane comes as zeros: guards read only its type and shape.
    """
    if not is_on_device(array):
        leaf = plain(array[lane])
    else:
        entries = to_host(array[lane]) if needs_values else np.zeros(array.shape[1:], array.dtype)
        leaf = entries[()]
    return leaf.copy() if type(leaf) is np.ndarray else leaf


def _enter(function: Function, lane: tuple[Any, ...], no_keywords: dict[str, object]) -> object:
    """Call `function` on one lane's symbols, which it may not write to."""
    leaves, shared, layout = lane
    for leaf in leaves:
        if isinstance(leaf, np.ndarray):
            leaf.memory.is_frozen = True  # type: ignore[attr-defined]
    args, kwargs = Arguments((), shared, layout).of_lane(leaves)
    return call(function, *args, **kwargs)


def _merged(lanes: tuple[np.ndarray, ...], results: Sequence[Any]) -> object:
    """Join the results of the groups, with the lanes back in their order."""
    leaves, structures = zip(*map(optree.tree_flatten, results), strict=True)
    axes.check_alike(list(structures), [[x.shape[1:] for x in group] for group in leaves])
    order = np.argsort(np.concatenate(lanes), kind="stable")
    return structures[0].unflatten([np.concatenate(x)[order] for x in zip(*leaves, strict=True)])
