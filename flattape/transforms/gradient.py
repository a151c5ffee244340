"""The gradient of a function that returns one number."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from flattape.config import DEFAULTS, current_settings
from flattape.eager.values.operands import holds_traced
from flattape.errors import NonScalarOutputError, describe
from flattape.native.api.gradient import GradientSpec
from flattape.native.api.gradient_entry import Declined, GradientEntryPoints
from flattape.native.api.gradient_type import type_of_gradient
from flattape.native.calls import call as native
from flattape.native.twins.twin import plain_versions
from flattape.tape.interrupts import raise_interrupt_behind
from flattape.tape.recording import Recording, running
from flattape.tape.words import tags_in_use
from flattape.transforms.core.argnums import Argnums
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.linearize import linearize
from flattape.transforms.core.results import Linearization, summary
from flattape.transforms.sweep import non_finite, sweeps

Function = Callable[..., Any]


def gradient_function(f: Function, argnums: Any, has_aux: bool, with_value: bool) -> Function:
    """What `grad` or `value_and_grad` returns."""
    selected = Argnums(argnums)
    options = argnums if selected.is_single else tuple(argnums), bool(has_aux), with_value
    result = GradientSpec(
        (), True, has_aux, with_value
    )  # `linearize` arranges the arguments itself

    def general(*args: Any, **kwargs: Any) -> Any:
        with linearize(f, args, selected, kwargs, has_aux) as linear:
            value, aux, gradient = _swept(linear)
        return result.arranged(value, aux, [gradient], tuple)

    function: Any = general
    if native.is_compiled(f):
        function = through_entry_points(
            f, GradientEntryPoints(f, partial(read_options, *options)), general
        )
    function._numba_type_ = type_of_gradient(f, options, read_options)
    return function


def read_options(argnums: Any, has_aux: bool, with_value: bool, count: int) -> GradientSpec:
    selected = Argnums(argnums)
    return GradientSpec(
        tuple(selected.positions(count)), selected.is_single, bool(has_aux), with_value
    )


def may_bypass_python(args: tuple[Any, ...]) -> bool:
    """Say whether compiled code may make a call alone: it is not nested, and nothing is set."""
    is_nested = tags_in_use and (running.get() or holds_traced(args))
    return not is_nested and current_settings() is DEFAULTS


def through_entry_points(f: Any, doors: GradientEntryPoints, general: Function) -> Function:
    """An optimiser's usual call runs wholly as compiled code. Every step here shows in its cost."""
    overloads = plain_versions(f)

    def function(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and may_bypass_python(args):
            if doors.twins.overloads != (*overloads,):
                doors.refresh()
            try:
                return doors[len(args)](*args)
            except Declined:
                pass
            except SystemError as error:
                raise_interrupt_behind(error)
                raise
        return general(*args, **kwargs)

    return function


def scalar_node(linear: Linearization) -> int:
    structure, spans = linear.outputs
    if not (structure is None or structure.is_leaf()) or spans[0].shape:
        cause = f"A gradient needs one number, but the function returned {summary(linear.value)}."
        fix = (
            "Reduce it (with np.sum, say), use jacobian, or give grad has_aux for further results."
        )
        raise NonScalarOutputError(describe(cause, fix))
    return int(linear.nodes[0])


def _swept(linear: Linearization) -> tuple[Any, Any, Any]:
    recording, value = linear.recording, linear.value
    node, checks_nans = scalar_node(linear), recording.settings.debug_nans
    if checks_nans:
        non_finite.check_value(linear)
    adjoints = sweeps.gradient(recording, recording.outer, node)
    if checks_nans:
        non_finite.check_pullback(linear, np.ones(1), adjoints[FIRST_INPUT:][: linear.inputs.size])
    gradient = linear.inputs.unpack(recording.outer, adjoints[FIRST_INPUT:])
    return value.item() if linear.outputs.spans[0].is_array else value, linear.aux, gradient


def sweep_from_python(levels: list[Recording], question: Sequence[int]) -> int:
    """For a compiled gradient, which expects the inputs' adjoints in place of their values."""
    recording, (node, end) = levels[0], question
    is_needed = bool(recording.segments.blocks() or current_settings().device)
    if is_needed:
        adjoints = sweeps.gradient(recording, recording.outer, node)
        recording.storage.values[:end] = adjoints[:end]
    return int(is_needed)
