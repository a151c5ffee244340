"""Defines `check_grad`, which compares derivatives with central differences.

The differences are refined by Richardson's extrapolation.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import optree

from flattape.errors import ArgumentError, GradientCheckError, describe, name_of
from flattape.transforms.core.argnums import FIRST
from flattape.transforms.core.leaves import Layout
from flattape.transforms.core.linearize import linearize
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.jacobians import matrix_of

_EPSILON = np.finfo(float).eps
_SHRINK = 6.3  # from one step to the next; a whole number could keep in step with a period
_FIRST_STEP, _LAST_STEP = 0.01, 1e-9  # of the entry's size; the first is no less than of 1
_NOISE = 8  # roundings of a value that a difference may be off by
_VAGUE = 1e-3  # the relative error past which differences decide nothing
_APART = 100  # errors between two estimates, from which noise cannot be the reason
_MOST_LISTED = 10


@dataclass(frozen=True)
class GradientCheck:
    """The findings of a check that has passed. The matrices have a column for each entry of `x`."""

    derivative: np.ndarray
    differences: np.ndarray
    undecided: list[str]  # the entries for which differences are too noisy to tell

    def __str__(self) -> str:
        text = f"{self.derivative.size - len(self.undecided):,} entries agree with differences."
        listed = ", ".join(self.undecided[:_MOST_LISTED])
        return text + (f" {len(self.undecided):,} are undecided: {listed}" if listed else "")


_Extrapolation = tuple[np.ndarray, np.ndarray, np.ndarray]  # estimates, errors, rounding's share


class _Judgement(NamedTuple):
    """The best difference for each derivative, its error, and whether the two agree."""

    estimates: np.ndarray
    errors: np.ndarray
    agrees: np.ndarray


def check_grad(
    f: Function, x: object, /, *args: object, rtol: float = 1e-6, atol: float = 0.0
) -> GradientCheck:
    """Raise `GradientCheckError` unless the derivative of `f(x, *args)` in `x` fits differences.

    `x` and the result are numbers, arrays or pytrees. An entry agrees if it is within the
    tolerances and the differences' own error. That takes some twenty calls of `f` for each of `x`.
    """
    check_callable("check_grad", f)
    if not all(isinstance(tol, int | float) and tol >= 0 for tol in (rtol, atol)):
        cause = f"The tolerances cannot be rtol={rtol!r}, atol={atol!r}."
        raise ArgumentError(describe(cause, "Pass numbers that are not negative."))
    with linearize(f, _copied((x, *args)), FIRST) as linear:
        matrix, outputs = matrix_of(linear), linear.outputs
        inputs = Layout(
            linear.inputs.structure, [s._replace(dtype=None) for s in linear.inputs.spans]
        )
        centre = outputs.pack(linear.value, "The result", "itself")[1]
    if not np.isfinite(centre).all():
        _fail(f"{name_of(f)} is not finite at this point.", "Try config(debug_nans=True).", [])
    point = inputs.pack(x, "x", "itself")[1]

    def value_at(j: int, entry: float) -> np.ndarray:
        moved = point.copy()
        moved[j] = entry
        try:
            return outputs.pack(
                f(inputs.unpack(None, moved), *_copied(args)), "The result", "the first"
            )[1]
        except (ArithmeticError, ValueError, RuntimeError):  # the step has left its domain
            return np.full(outputs.size, np.nan)

    found = _differences(value_at, point, centre, matrix, rtol, atol)

    def name(i: int, j: int) -> str:
        entry = _entry_name("x", inputs, j)
        return entry if outputs.size == 1 else f"{_entry_name('result', outputs, i)} by {entry}"

    _require_agreement(f, matrix, found, name)
    undecided = [name(i, j) for i, j in np.argwhere(~found.agrees).tolist()]
    return GradientCheck(matrix, found.estimates, undecided)


def _differences(
    value_at: Callable[[int, float], np.ndarray],
    point: np.ndarray,
    centre: np.ndarray,
    matrix: np.ndarray,
    rtol: float,
    atol: float,
) -> _Judgement:
    """Judge `matrix` by columns. `value_at(j, entry)` is the result with entry `j` moved."""
    found = _Judgement(np.empty_like(matrix), np.empty_like(matrix), np.empty(matrix.shape, bool))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for j, entry in enumerate(point.tolist()):
            steps = _extrapolations(partial(value_at, j), entry, centre)
            for whole, column in zip(found, _judged(steps, matrix[:, j], rtol, atol), strict=True):
                whole[:, j] = column
    return found


def _require_agreement(
    f: Function, matrix: np.ndarray, found: _Judgement, name: Callable[[int, int], str]
) -> None:
    """Raise if a derivative is surely wrong, or if the differences confirm none."""
    estimates, errors, agrees = found
    with np.errstate(all="ignore"):
        is_wrong = ~agrees & ~(abs(matrix - estimates) <= errors)
    is_wrong &= np.isfinite(errors) | ~np.isfinite(matrix)
    if is_wrong.any():
        wrong = np.argwhere(is_wrong).tolist()
        lines = [
            f"  {name(i, j)}: {matrix[i, j]:.10g}, but differences give "
            f"{estimates[i, j]:.10g} (within {errors[i, j]:.1g})"
            for i, j in wrong[:_MOST_LISTED]
        ]
        head = f"{len(wrong):,} of the {matrix.size:,} derivatives of {name_of(f)} disagree:"
        fix = (
            "Look for a wrong custom rule, a stop_gradient, a kink or jump at this very point, "
            "a slope hidden by rounding, a cache or bisection, random draws, "
            "or a solver whose tolerance is looser than rtol."
        )
        _fail("\n".join([head, *lines]), fix, [name(i, j) for i, j in wrong])
    if agrees.size and not agrees.any():
        cause = f"The differences of {name_of(f)} are too noisy to confirm any entry."
        _fail(cause, "Seed its draws, tighten its solvers, or move away from a kink or jump.", [])


def _fail(cause: str, fix: str, entries: list[str]) -> NoReturn:
    error = GradientCheckError(describe(cause, fix))
    error.entries = entries
    raise error


def _copied(x: Any) -> Any:
    return optree.tree_map(lambda leaf: leaf.copy() if type(leaf) is np.ndarray else leaf, x)


def _extrapolations(
    value_at: Callable[[float], np.ndarray], entry: float, centre: np.ndarray
) -> Iterator[_Extrapolation]:
    """Yield for ever smaller steps estimates of sixth order, their errors, and rounding's share."""
    size = abs(entry) if 0 < abs(entry) < math.inf else 1.0
    step, row = _FIRST_STEP * max(size, 1.0), list[np.ndarray]()
    while step > _LAST_STEP * min(size, 1.0) and entry - step < entry < entry + step:
        above, below = value_at(entry + step), value_at(entry - step)
        new = [(above - below) / ((entry + step) - (entry - step))]
        for order, old in enumerate(row[:2], 1):
            new.append(new[-1] + (new[-1] - old) / (_SHRINK ** (2 * order) - 1))
        if len(new) == 3:
            # Rounding spoils the values, and also moves the point along the curve.
            moved = abs(entry) * abs(above + below - 2 * centre) / step
            noise = _NOISE * _EPSILON * (np.maximum(abs(above), abs(below)) + moved) / step
            yield new[2], abs(new[2] - row[1]) + noise, noise
        step, row = step / _SHRINK, new
        if step < _LAST_STEP and step > _FIRST_STEP * size:  # on to the scale of a tiny entry
            step, row = _FIRST_STEP * size, []


def _judged(
    steps: Iterator[_Extrapolation], claimed: np.ndarray, rtol: float, atol: float
) -> _Judgement:
    """Pick each entry's best estimate. A small step overrules larger ones that jumped a feature."""
    best = _Judgement(
        np.full(len(claimed), np.nan), np.full(len(claimed), np.inf), np.zeros(len(claimed), bool)
    )
    for estimates, errors, noise in steps:
        scale = np.maximum(abs(claimed), abs(estimates))
        allowed = atol + rtol * scale
        # A zero has no scale, and agrees if only rounding is left.
        is_sharp = (errors <= atol + _VAGUE * scale) | ((claimed == 0) & (errors <= 2 * noise))
        has_settled = errors <= allowed + 2 * noise
        agrees = is_sharp & has_settled & (abs(claimed - estimates) <= allowed + errors)
        is_apart = abs(estimates - best.estimates) > allowed + _APART * (errors + best.errors)
        overrules = is_apart & (errors < _VAGUE * abs(estimates))
        is_better = overrules | (~best.agrees & (agrees | (errors < best.errors)))
        for kept, new in zip(best, (estimates, errors, agrees & np.isfinite(claimed)), strict=True):
            kept[is_better] = new[is_better]
    return best


def _entry_name(root: str, layout: Layout, position: int) -> str:
    """Name the entry at a flat `position` as Python would reach it, such as `x['a'][2]`."""
    paths = layout.structure.accessors() if layout.structure else []
    leaf, span = next((i, x) for i, x in enumerate(layout.spans) if x.start <= position < x.stop)
    index = ", ".join(map(str, np.unravel_index(position - span.start, span.shape)))
    return (paths[leaf].codify(root) if paths else root) + (f"[{index}]" if index else "")
