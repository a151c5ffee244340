"""`vmap`. One lane is traced, and its plan runs on many. Those that fail its guards regroup."""

from typing import Any

import numpy as np
import optree

from flattape import lifting
from flattape.eager.operands import plain
from flattape.errors import ArgumentError, describe
from flattape.lifting.hooks import watcher
from flattape.lifting.recipes import Recipe, recipes
from flattape.replay.cache import MOST_PLANS, Path, PlanCache
from flattape.replay.forms import form_of, is_exact
from flattape.replay.refusal import OUT_OF_DOMAIN, Unreplayable
from flattape.transforms import axes
from flattape.transforms.axes import Arguments
from flattape.transforms.compiled_lanes import in_compiled_code
from flattape.transforms.jitted import Jitted, Replayed, can_replay, is_compiled_within
from flattape.transforms.user_code import Function, check_callable
from flattape_kernels.cpu.replay import graph as g

# A plan for lanes is made for a power of two of them, within these bounds.
_MOST_LANES, _MOST_NODES, _MOST_FLOATS = 2048, 1 << 16, 1 << 23
_FEW_LANES, _MOST_RARE_PATHS = 16, 4  # after so many paths with few lanes, the rest go one by one
_MOST_ASKS = 32


def vmap(f: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """`f` for each lane: each index along the axes `in_axes` of its arguments.

    An axis is an integer, or None for an argument that all lanes share. Each option is one axis,
    or a pytree of them that begins as the arguments, or the result, do. Keywords have the axis 0.
    """
    check_callable("vmap", f)
    axes.check_axes("in_axes", in_axes)
    axes.check_axes("out_axes", out_axes)
    return Mapped(f, in_axes, out_axes)


class Mapped(Replayed):
    def __init__(self, f: Function, in_axes: Any, out_axes: Any) -> None:
        function, options = (f.function, f.options) if type(f) is Jitted else (f, (True, "auto"))
        super().__init__(function, "vmap", _enter, options)
        self.in_axes, self._out_axes = in_axes, out_axes
        recipes[self] = Recipe(vmap, f, {"in_axes": in_axes, "out_axes": out_axes})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if watcher.get() is not None:
            return lifting.call(self, *args, **kwargs)
        given = axes.split(self.in_axes, args, kwargs)
        if not given.count:
            result = self._without_lanes(given)
        elif is_compiled_within(self.function):
            lanes = in_compiled_code(self.function, given)
            result = axes.stacked(lanes) if lanes else self._one_by_one(given, range(given.count))
        else:
            result = self._regrouping(given)
        return axes.arranged(self._out_axes, result)

    def _one_by_one(self, given: Arguments, lanes: Any) -> Any:
        calls = (given.of_lane([array[lane] for array in given.mapped]) for lane in lanes)
        results = [lifting.call_lifted(self.function, *args, **kwargs) for args, kwargs in calls]
        return axes.stacked(results)

    def _without_lanes(self, given: Arguments) -> Any:
        """A short trace of an invented lane tells the shapes. It changes nothing."""

        def enter(*call: Any) -> Any:
            watcher.get().trace.asks_left = _MOST_ASKS
            return _enter(*call)

        def empty(path: Path, tracing: Any) -> Any:
            values = [np.empty((0, *form.shape), form.dtype) for form in path.traced.forms]
            result = path.traced.build(values)
            tracing.undo()
            return [optree.tree_map(lambda x: x if np.ndim(x) else np.full(0, x), result)]

        leaves = tuple(np.full(x.shape[1:], x.dtype.kind == "f", x.dtype)[()] for x in given.mapped)
        call: tuple[Any, Any] = (leaves, given.shared, given.layout), {}
        cache = PlanCache(self.function, enter, "", None, self.options)
        if is_compiled_within(self.function) or not (found := cache.attempt(*call, empty)):
            cause = "vmap has no lanes, and cannot tell the shapes of this function's results."
            raise ArgumentError(describe(cause, "Handle the empty case before the call."))
        return found[0]

    def _regrouping(self, given: Arguments) -> Any:
        cache, pending, groups = self.cache, np.arange(given.count), []

        def example() -> tuple[Any, Any]:
            leaves = [plain(array[pending[0]]) for array in given.mapped]
            leaves = [x.copy() if type(x) is np.ndarray else x for x in leaves]
            return (tuple(leaves), given.shared, given.layout), {}

        def take(path: Path, inputs: list[Any]) -> bool:
            nonlocal pending
            is_done, result = _run_lanes(path, given, inputs, pending)
            if is_done.any():
                groups.append((pending[is_done], result))
                pending = pending[~is_done]
            return bool(is_done.any())

        def take_new(path: Path, tracing: Any) -> bool | None:
            call, runs = example(), not (path.traced.obstacle or path.program.has_calls)
            if runs and not take(path, path.traced.inputs):
                raise Unreplayable(OUT_OF_DOMAIN, may_pass=True)
            cache.keep(path, *call, is_retrace=len(groups) == 1)
            return runs or None

        can_trace = can_replay() and all(form_of(x) and is_exact(x) for x in given.mapped)
        try:
            for path, inputs in cache.matching(cache.paths if can_trace else (), *example()):
                can_trace &= not path.program.has_calls  # each lane would make them by itself
                if not path.program.has_calls and len(pending) and take(path, inputs):
                    cache.note_replay(path)
        except Unreplayable:  # there is no plan of this width, or no derivative of it
            can_trace = False
        while len(pending) and can_trace and len(groups) < MOST_PLANS:
            few = min(_FEW_LANES, given.count // _FEW_LANES)
            if sum(len(lanes) < few for lanes, _ in groups) >= _MOST_RARE_PATHS:
                break
            with cache.lock:
                can_trace = cache.attempt(*example(), take_new)
        if len(pending):
            groups.append((pending, self.afresh(self._one_by_one, given, pending.tolist())))
        cache.warn()
        return _merged(groups)


def _enter(function: Function, call: tuple[Any, ...], no_keywords: Any) -> Any:
    leaves, shared, layout = call
    for leaf in leaves:
        if isinstance(leaf, np.ndarray):
            leaf.memory.is_frozen = True  # type: ignore[attr-defined]
    args, kwargs = Arguments((), shared, layout).of_lane(leaves)
    return lifting.call(function, *args, **kwargs)


def _run_lanes(path: Path, given: Arguments, inputs: list[Any], lanes: np.ndarray) -> Any:
    """Which lanes pass the path's guards, and their results. The mapped inputs come first."""
    program, mapped = path.program, len(given.mapped)
    sizes = program.graph.nodes[:, g.SIZE][program.graph.nodes[:, g.CODE] > g.VIEW]
    floats = int(sizes.sum()) + sum(program.sizes[:mapped])
    most = min(_MOST_LANES, _MOST_NODES // (len(sizes) + 1), _MOST_FLOATS // (floats + 1))
    width = min(1 << max(most, 1).bit_length() - 1, 1 << (len(lanes) - 1).bit_length())
    in_lanes, chunks = program.in_lanes(mapped, width), []
    padded = np.resize(lanes, -(-len(lanes) // width) * width)
    for chunk in padded.reshape(-1, width):
        chunks.append(in_lanes([*(array[chunk] for array in given.mapped), *inputs[mapped:]]))
    faults, *outputs = [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
    is_done = plain(faults)[: len(lanes)] == 0
    done = np.flatnonzero(is_done)
    values = [
        output.reshape(len(padded), *form.shape)[done].astype(form.dtype, copy=False)
        for output, form in zip(outputs, path.traced.forms, strict=True)
    ]

    def with_lanes(leaf: Any) -> Any:
        axes.check_numeric(leaf)
        return leaf if any(leaf is value for value in values) else np.full(len(done), leaf)

    return is_done, optree.tree_map(with_lanes, path.traced.build(values))


def _merged(groups: list[tuple[np.ndarray, Any]]) -> Any:
    if len(groups) == 1:
        return groups[0][1]
    leaves, structures = zip(*[optree.tree_flatten(result) for _, result in groups], strict=True)
    axes.check_alike(list(structures), [[x.shape[1:] for x in group] for group in leaves])
    order = np.argsort(np.concatenate([lanes for lanes, _ in groups]), kind="stable")
    return structures[0].unflatten([np.concatenate(x)[order] for x in zip(*leaves, strict=True)])
