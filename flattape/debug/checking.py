"""Defines `check_grad`, which compares derivatives with central differences.

Fine steps show the slope at the point, and coarse ones whether that is only one stair's.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import optree

from flattape.errors import ArgumentError, GradientCheckError, describe, name_of
from flattape.transforms.core.argnums import FIRST
from flattape.transforms.core.leaves import Layout
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.custom.differences import Line, Slopes, quietly
from flattape.transforms.custom.stairs import above_stairs, find_stairs
from flattape.transforms.jacobians import matrix_of
from flattape.transforms.ties.settling import settled

_VAGUE = 1e-3  # the relative error past which differences decide nothing
_APART = 100  # errors between two estimates, from which noise cannot be the reason
_MOST_LISTED = 10
_LOOK_FOR = (
    "Look for a wrong custom rule, a stop_gradient, a kink or jump at this very point, "
    "a slope hidden by rounding, a cache or bisection, random draws, "
    "or a solver whose tolerance is looser than rtol."
)
_MEND_STAIRS = (
    "A search, rounding or a count makes stairs, and the derivative is only that of one stair. "
    "End a search with a Newton step, or use root or custom_vjp; smooth a count; "
    "or wrap code that you cannot edit in by_differences."
)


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


_Step = tuple[np.ndarray, np.ndarray, np.ndarray]  # estimates, errors, rounding's share


class _Judgement(NamedTuple):
    """The best difference for each derivative, its error, and whether the two agree."""

    estimates: np.ndarray
    errors: np.ndarray
    agrees: np.ndarray
    is_lost_in_stairs: np.ndarray  # the derivative is one stair's, and the estimate the staircase's


def check_grad(
    f: Function, x: object, /, *args: object, rtol: float = 1e-6, atol: float = 0.0
) -> GradientCheck:
    """Raise `GradientCheckError` unless the derivative of `f(x, *args)` in `x` fits differences.

    `x` and the result are numbers, arrays or pytrees. An entry agrees if it is within the
    tolerances and the differences' own error. That takes some thirty calls of `f` for each of `x`.
    """
    check_callable("check_grad", f)
    if not all(isinstance(tol, int | float) and tol >= 0 for tol in (rtol, atol)):
        cause = f"The tolerances cannot be rtol={rtol!r}, atol={atol!r}."
        raise ArgumentError(describe(cause, "Pass numbers that are not negative."))
    with settled(f, _copied((x, *args)), FIRST) as linear:
        matrix, outputs = matrix_of(linear), linear.outputs
        inputs = Layout(
            linear.inputs.structure, [s._replace(dtype=None) for s in linear.inputs.spans]
        )
        centre = outputs.pack(linear.value, "The result", "itself")[1]
    if not np.isfinite(centre).all():
        _fail(f"{name_of(f)} is not finite at this point.", "Try config(debug_nans=True).", [])
    point = inputs.pack(x, "x", "itself")[1]

    def value_at(moved: np.ndarray) -> np.ndarray:
        result = f(inputs.unpack(None, moved), *_copied(args))
        return outputs.pack(result, "The result", "the first")[1]

    found = _Judgement(*(np.empty(matrix.shape, dtype) for dtype in (float, float, bool, bool)))
    with quietly():
        for j in range(len(point)):
            column = _judged_along(Line(value_at, point, j, centre), matrix[:, j], rtol, atol)
            for whole, part in zip(found, column, strict=True):
                whole[:, j] = part

    def name(i: int, j: int) -> str:
        entry = _entry_name("x", inputs, j)
        return entry if outputs.size == 1 else f"{_entry_name('result', outputs, i)} by {entry}"

    _require_agreement(f, matrix, found, name)
    undecided = [name(i, j) for i, j in np.argwhere(~found.agrees).tolist()]
    return GradientCheck(matrix, found.estimates, undecided)


def _judged_along(line: Line, claimed: np.ndarray, rtol: float, atol: float) -> _Judgement:
    """Judge one column. A staircase is judged by its trend, whatever fine steps say."""
    fits = map(line.central_fit, line.rungs)
    found = _judged(
        [(x.slopes.values, x.odd_errors, x.rounding) for x in fits], claimed, rtol, atol
    )
    below_all = np.full(len(claimed), line.rungs[-1] + 1)
    is_lost, trends = find_stairs(line, Slopes(claimed, atol + rtol * abs(claimed), below_all))
    # A rule may rightly give the trend, from which fine differences then differ.
    fine = np.where(is_lost | found.agrees, np.nan, found.estimates)
    were_stairs, above = above_stairs(line, Slopes(fine, found.errors, below_all))
    values, errors, _ = above.replaced(is_lost, trends)
    coarse = _judged([(values, errors, np.zeros_like(errors))], claimed, rtol, atol)
    coarse = coarse._replace(agrees=coarse.agrees & ~is_lost, is_lost_in_stairs=is_lost)
    return _Judgement(
        *(np.where(is_lost | were_stairs, *x) for x in zip(coarse, found, strict=True))
    )


def _require_agreement(
    f: Function, matrix: np.ndarray, found: _Judgement, name: Callable[[int, int], str]
) -> None:
    """Raise if a derivative is surely wrong, or if the differences confirm none."""
    estimates, errors, agrees, is_lost_in_stairs = found
    with np.errstate(all="ignore"):
        is_wrong = ~agrees & ~(abs(matrix - estimates) <= errors)
    is_wrong &= np.isfinite(errors) | ~np.isfinite(matrix)
    if is_wrong.any():
        wrong = np.argwhere(is_wrong).tolist()
        sources = np.where(is_lost_in_stairs, "it is a staircase of slope", "differences give")
        lines = [
            f"  {name(i, j)}: {matrix[i, j]:.10g}, but {sources[i, j]} "
            f"{estimates[i, j]:.10g} (within {errors[i, j]:.1g})"
            for i, j in wrong[:_MOST_LISTED]
        ]
        head = f"{len(wrong):,} of the {matrix.size:,} derivatives of {name_of(f)} disagree:"
        fixes = [_MEND_STAIRS if x else _LOOK_FOR for x in np.unique(is_lost_in_stairs[is_wrong])]
        _fail("\n".join([head, *lines]), "\n".join(fixes), [name(i, j) for i, j in wrong])
    if agrees.size and not agrees.any():
        cause = f"The differences of {name_of(f)} are too noisy to confirm any entry."
        _fail(cause, "Seed its draws, tighten its solvers, or move away from a kink or jump.", [])


def _fail(cause: str, fix: str, entries: list[str]) -> NoReturn:
    error = GradientCheckError(describe(cause, fix))
    error.entries = entries
    raise error


def _copied(x: Any) -> Any:
    return optree.tree_map(lambda leaf: leaf.copy() if type(leaf) is np.ndarray else leaf, x)


def _judged(steps: Iterable[_Step], claimed: np.ndarray, rtol: float, atol: float) -> _Judgement:
    """Pick each entry's best estimate. A small step overrules larger ones that jumped a feature."""
    best = _Judgement(*(np.full(len(claimed), x) for x in (np.nan, np.inf, False, False)))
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
        agrees &= np.isfinite(claimed)
        for kept, new in zip(best[:3], (estimates, errors, agrees), strict=True):
            kept[is_better] = new[is_better]
    return best


def _entry_name(root: str, layout: Layout, position: int) -> str:
    """Name the entry at a flat `position` as Python would reach it, such as `x['a'][2]`."""
    paths = layout.structure.accessors() if layout.structure else []
    leaf, span = next((i, x) for i, x in enumerate(layout.spans) if x.start <= position < x.stop)
    index = ", ".join(map(str, np.unravel_index(position - span.start, span.shape)))
    return (paths[leaf].codify(root) if paths else root) + (f"[{index}]" if index else "")
