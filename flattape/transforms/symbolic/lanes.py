"""Runs `vmap` within a trace: each path that a lane takes runs on all, and `where` chooses."""

from typing import Any, cast

import numpy as np
import optree

from flattape.eager.values.stand_in import RealArray
from flattape.introspect.objects import ObjectGraph
from flattape.lifting.bytecode.tables import live_tracer
from flattape.lifting.hooks.calls import call
from flattape.replay.refusal import Unreplayable, traced_line
from flattape.replay.rules.ufuncs import require_none
from flattape.replay.symbols.classify import GENERATORS
from flattape.replay.symbols.forms import FLOAT64, form_of, forms_of
from flattape.replay.symbols.operands import as_operand, as_tensor, run_of
from flattape.replay.symbols.tensor import Tensor, from_words, next_serial
from flattape.transforms.batches import axes
from flattape.transforms.batches.axes import Arguments
from flattape.transforms.core.user_code import Function
from flattape.transforms.symbolic.section import Section

_MOST_PATHS = 16


def in_lanes(
    f: Function,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    in_axes: object,
    out_axes: object,
) -> object:
    """Trace `vmap(f)` a path at a time, or lane by lane if one lane cannot stand for others."""
    given = axes.split(in_axes, args, kwargs)
    given = given._replace(mapped=tuple(map(as_tensor, given.mapped)))
    if not given.count:
        raise Unreplayable("It maps a function over no lanes.", may_pass=True)
    result, lane, is_left = None, 0, None
    steps = any(map(_has_state, ObjectGraph((f, given.shared)).objects.values()))
    for _ in range(0 if steps else _MOST_PATHS):
        found, guard_sums = _path(f, given, lane)
        if found is None:
            break
        if result is None:
            result = found
        else:
            _check_alike(result, found)
            result = optree.tree_map(lambda old, new, m=is_left: _where(m, new, old), result, found)
        if guard_sums is None:
            return axes.arranged(out_axes, result)
        is_left = guard_sums != 0 if is_left is None else is_left & (guard_sums != 0)
        left = np.flatnonzero(is_left.peek())
        live_tracer.get().trace.decisions.append((traced_line(), len(left) > 0))
        if not len(left):
            require_none(is_left)
            return axes.arranged(out_axes, result)
        lane = int(left[0])
    calls = (given.of_lane([array[i] for array in given.mapped]) for i in range(given.count))
    results = [call(f, *args, **kwargs) for args, kwargs in calls]
    return axes.arranged(out_axes, axes.stacked(results, as_tensor))


def _has_state(item: object) -> bool:
    """Say whether using `item` changes it unseen, so that one lane cannot stand for all."""
    return isinstance(item, GENERATORS) or hasattr(type(item), "__next__")


def _check_alike(*results: Any) -> None:
    leaves, structures = zip(*map(optree.tree_flatten, results), strict=True)
    axes.check_alike(list(structures), [[x.shape for x in some] for some in leaves])


def _where(mask: Tensor, chosen: Tensor, other: Tensor) -> RealArray:
    return np.where(mask.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def _path(f: Function, given: Arguments, lane: int) -> tuple[Any, Tensor | None]:
    """Run all lanes on the path of `lane`, and return their results and any guard sums.

    There are no results if the path has opaque steps, which each lane must make by itself.
    """
    tracing = live_tracer.get()
    trace, examples = tracing.trace, [array[lane] for array in given.mapped]
    starts = [run_of(trace, cast(Tensor, array))[0] for array in given.mapped]
    forms = forms_of(examples)
    section, guard_sum, effects = Section(examples, forms), trace.guard_sum, tracing.effects()
    args, kwargs = given.of_lane(section.arguments)
    near, before = ObjectGraph((f, given.shared)), trace.first_writable
    trace.first_writable = next_serial()
    leaves, structure = optree.tree_flatten(call(f, *args, **kwargs))
    trace.first_writable = before
    changed = [near.objects[key] for key in near.changed()]
    if tracing.effects() != effects or not all(map(tracing.outside.knows, changed)):
        raise Unreplayable("It maps a function that draws random numbers or changes state.")
    for leaf in leaves:
        axes.check_numeric(leaf)
    program, has_guards = (
        section.end([as_operand(leaf) for leaf in leaves]),
        trace.guard_sum != guard_sum,
    )
    trace.guard_sum = guard_sum
    if program.has_calls:
        return None, None
    feeds = np.tile(section.feeds, (given.count, 1))
    feeds[:, section.own] = starts + np.arange(given.count)[:, None] * [form.size for form in forms]
    words = trace.inline(trace.compiler.simplified(program.graph), feeds)

    def stacked(first: np.ndarray, leaf: object) -> Tensor:
        form: Any = form_of(leaf)
        entries = (first[:, None] + np.arange(form.size)).reshape(len(first), *form.shape)
        return from_words(trace, entries, form.dtype)

    guard_sums = from_words(trace, words[:, 0].copy(), FLOAT64) if has_guards else None
    if words.shape[1] > 1 + len(leaves):
        tie_sums: Any = from_words(trace, words[:, -1].copy(), FLOAT64)
        on_path = tie_sums if guard_sums is None else np.where(guard_sums == 0, tie_sums, 0.0)
        trace.add_ties(run_of(trace, np.sum(on_path))[0])
    return structure.unflatten(map(stacked, words.T[1:], leaves)), guard_sums
