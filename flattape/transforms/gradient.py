"""Computes the gradient of a function that returns one number, in compiled code where it can."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from flattape.config import DEFAULTS, current_settings
from flattape.eager.values.operands import holds_traced
from flattape.eager.values.stand_in import RealScalar
from flattape.errors import NonScalarOutputError, describe
from flattape.native.api.gradient import Declined, GradientSpec
from flattape.native.api.gradient_entry import GradientEntryPoints
from flattape.native.api.gradient_type import type_of_gradient
from flattape.native.calls import call as native
from flattape.native.twins.twin import plain_versions
from flattape.tape.interrupts import raise_interrupt_behind
from flattape.tape.recording import Recording, running
from flattape.tape.words import tags_in_use
from flattape.transforms.core.argnums import Argnums
from flattape.transforms.core.inputs import FIRST_INPUT
from flattape.transforms.core.results import Linearization, summary
from flattape.transforms.core.user_code import Function
from flattape.transforms.sweep import non_finite, sweeps
from flattape.transforms.ties.settling import settled

if TYPE_CHECKING:
    from numba.core.registry import CPUDispatcher


def gradient_function(f: Function, argnums: Any, has_aux: bool, with_value: bool) -> Function:
    """Return the function that does the work of `value_and_grad`, or else of `grad`."""
    selected = Argnums(argnums)
    options = argnums if selected.is_single else tuple(argnums), bool(has_aux), with_value
    spec = GradientSpec((), True, has_aux, with_value)  # `linearize` arranges the arguments itself

    def general(*args: object, **kwargs: object) -> object:
        with settled(f, args, selected, kwargs, has_aux) as linear:
            value, aux, gradient = _swept(linear)
        return spec.arranged(value, aux, [gradient], tuple)

    function: Any = general
    if native.is_compiled(f):
        function = through_entry_points(
            f, GradientEntryPoints(f, partial(read_options, *options)), general
        )
    function._numba_type_ = type_of_gradient(f, options, read_options)
    return function


def read_options(
    argnums: int | Sequence[int], has_aux: bool, with_value: bool, count: int
) -> GradientSpec:
    """Turn the options of `grad` into the spec of a compiled gradient of `count` arguments."""
    selected = Argnums(argnums)
    return GradientSpec(
        tuple(selected.positions(count)), selected.is_single, bool(has_aux), with_value
    )


def may_bypass_python(args: tuple[object, ...]) -> bool:
    """Say whether compiled code may make a call alone: it is not nested, and nothing is set."""
    is_nested = tags_in_use and (running.get() or holds_traced(args))
    return not is_nested and current_settings() is DEFAULTS


def through_entry_points(
    f: "CPUDispatcher", entry_points: GradientEntryPoints, general: Function
) -> Function:
    """Return a function that calls a compiled gradient, or `general` if that cannot serve.

    This is an optimiser's usual call, so every step here shows in its cost.
    """
    overloads = plain_versions(f)

    def function(*args: object, **kwargs: object) -> object:
        if not kwargs and may_bypass_python(args):
            if entry_points.twins.overloads != (*overloads,):
                entry_points.refresh()
            try:
                return entry_points[len(args)](*args)
            except Declined:
                pass
            except SystemError as error:
                raise_interrupt_behind(error)
                raise
        return general(*args, **kwargs)

    return function


def scalar_node(linear: Linearization) -> int:
    """Return the node of a call's result, and raise unless that is one number."""
    structure, spans = linear.outputs
    if not (structure is None or structure.is_leaf()) or spans[0].shape:
        cause = f"A gradient needs one number, but the function returned {summary(linear.value)}."
        fix = (
            "Reduce it (with np.sum, say), use jacobian, or give grad has_aux for further results."
        )
        raise NonScalarOutputError(describe(cause, fix))
    return int(linear.nodes[0])


def _swept(linear: Linearization) -> tuple[RealScalar, object, object]:
    """Sweep the tape backwards, and return the value, `aux` and the gradient."""
    recording, value = linear.recording, linear.value
    node, checks_nans = scalar_node(linear), recording.settings.debug_nans
    if checks_nans:
        non_finite.check_value(linear)
    adjoints = sweeps.gradient(recording, recording.outer, node, linear.inputs.size)
    if checks_nans:
        non_finite.check_reverse_sweep(
            linear, np.ones(1), adjoints[FIRST_INPUT:][: linear.inputs.size]
        )
    gradient = linear.inputs.unpack(recording.outer, adjoints[FIRST_INPUT:])
    return value.item() if linear.outputs.spans[0].is_array else value, linear.aux, gradient


def sweep_from_python(levels: list[Recording], question: Sequence[int]) -> int:
    """Sweep a compiled gradient's tape if it has blocks or a GPU is set, and return 1; else 0.

    Compiled code then finds the inputs' adjoints in place of their values. If it has swept them
    there itself, and says that they have left float64's range, they are only mended.
    """
    recording, (node, end, has_left_range) = levels[0], question
    if has_left_range:
        seeded = np.array([node]), np.ones(1), end - FIRST_INPUT
        sweeps.mend_adjoints(recording, recording.outer, recording.storage.values, *seeded)
        return 1
    is_needed = bool(recording.segments.blocks() or current_settings().device)
    if is_needed:
        adjoints = sweeps.gradient(recording, recording.outer, node, end - FIRST_INPUT)
        recording.storage.values[:end] = adjoints[:end]
    return int(is_needed)
