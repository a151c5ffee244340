"""Decides from a ladder of probes whether the first derivative stands, or must be mended.

It stands where it is a limit from nearby, a true kink's convention, or that of a true step.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from flattape.tape.ties import TieType
from flattape.transforms.ties.ladder import Ladder
from flattape.transforms.ties.limits import RATIO, Limits
from flattape.transforms.ties.motion import generic
from flattape.transforms.ties.reruns import PERSISTENT, Run

_EQUAL, _ACCEPTED, _USELESS = 1e-7, 1e-6, 1e-2  # errors, beside the derivative
_FEW_TIES, _MOST_DIRECTIONS = 8, 48  # random directions reach every side of so many kinks
_MOST_ROUNDS = 4  # of probes in further directions


class Mend(NamedTuple):
    """The probes whose limit replaces the first derivative where that is wrong."""

    fine: list[Run]
    coarse: list[Run]
    jumps: np.ndarray  # marks the results that lie apart from their neighbours, and so are kept


class Finding(Enum):
    """What the probes have shown, if it is not a `Mend`."""

    STUCK = auto()  # no step leaves the ties
    CORNERED = auto()  # or stays in the domain
    ERRATIC = auto()  # the function depends on state that cannot be wound back
    CONFIRMED = auto()  # the first derivative is a side's, or their mean
    VALID = auto()  # it is allowed, provided that the function can be repeated
    UNSETTLED = auto()  # it is not confirmed, and the probes agree on no other


@np.errstate(all="ignore")
def judge(ladder: Ladder, trusts_state: bool = False) -> Mend | Finding:
    """Probe as far as it takes to tell what the derivative is.

    It `trusts_state` if the first run is known to have begun in the state that probes begin in.
    """
    if not ladder.weights.any():
        return Finding.CONFIRMED
    if (entry := ladder.entry_rung()) is None:
        is_on_bound = any(x.type is TieType.BOUND for x in ladder.suspects)
        return Finding.UNSETTLED if is_on_bound else Finding.CORNERED
    if (k := ladder.rung_off_ties(entry)) is None:
        return Finding.STUCK
    (claim,) = ladder.gradients([ladder.first])
    k = ladder.rung_within_reach(k)
    is_open = ~_are_confirmed(ladder, claim, k) & (ladder.direction != 0)
    if not is_open.any():
        return Finding.CONFIRMED
    if _is_erratic(ladder, k, trusts_state):
        return Finding.ERRATIC
    if ladder.limits(k) is None and ladder.limits(k := k - 1) is None:
        return Finding.UNSETTLED
    is_noisy = ladder.first.linear.recording.margins.holds_limits
    is_open &= is_noisy | ~_are_approached(ladder, claim, k)
    if not is_open.any():
        return Finding.VALID
    k, errors = ladder.best_pair(k, is_open)
    limits, (fine, coarse) = ladder.limits(k), ladder.pair(k)
    assert limits is not None
    jumps, is_wrong = _jumps(ladder.first, fine, coarse), is_open & limits.exclude(claim)
    errors = errors / ladder.sizes([claim, *ladder.gradients(fine)], of_value=1.0)
    # An early exit is no more exact than its own tolerance lets it be.
    is_vague = is_open & ~(errors <= max(_ACCEPTED, 3 * ladder.distance**0.5))
    is_vague &= (is_wrong | ~(errors <= _USELESS)) & np.isfinite(claim)
    if jumps.all():
        # The step may be in other inputs than the shortcut.
        if ladder.is_partial or is_wrong.all() or not is_wrong.any():
            return Finding.VALID
        apart = judge(Ladder(ladder.reruns, ladder.first, ladder.suspects, is_wrong), True)
        return apart if type(apart) is Mend else Finding.VALID
    if (is_vague & ~ladder.diverging()).any():
        return Finding.UNSETTLED
    if not (is_wrong := is_wrong & ~is_vague).any():
        # In a sum of several results, one's kink may hide another's error.
        may_differ = (is_noisy or len(jumps) > 1) and (errors <= _USELESS)[is_open].all()
        return Mend(fine, coarse, jumps) if may_differ else Finding.VALID
    if _is_a_convention(ladder, claim, k, limits, is_wrong) or _is_a_feature(ladder, claim, k):
        return Finding.VALID
    is_in_hull = limits.is_kinked().any() and _is_in_hull(ladder, claim, k)
    return Finding.VALID if is_in_hull else Mend(fine, coarse, jumps)


def _is_erratic(ladder: Ladder, k: int, trusts_state: bool) -> bool:
    """Say whether a probe depends on the runs before it, if there is any sign that it may."""
    limits, run = ladder.limits(k), next(iter(ladder.rung(k).values()))
    is_rough = limits is None or (limits.error > 1e-3 * ladder.sizes([limits.size])).any()
    if ladder.reruns.changes_state and not trusts_state:
        return not ladder.reruns.follows_from_state(run)
    return bool(is_rough) and not run.is_repeated_by(ladder.reruns.at(run.offset))


def _are_confirmed(ladder: Ladder, claim: np.ndarray, k: int) -> np.ndarray:
    """Mark the entries of the first gradient that are one side's, or the mean of both."""
    sides = ladder.gradients(ladder.rung(k))
    gaps = np.abs(claim - np.array([*sides, np.mean(sides, axis=0)])).min(axis=0)
    is_equal = gaps <= _EQUAL * (np.abs(claim) + 1e-3 * ladder.sizes(sides))
    return is_equal & np.isfinite(claim)


def _are_approached(ladder: Ladder, claim: np.ndarray, k: int) -> np.ndarray:
    """Mark the entries, perhaps infinite, that the probes' approach as the step shrinks."""
    near, far = (np.mean(ladder.gradients(runs), axis=0) for runs in ladder.pair(k))
    grows = (np.abs(near) > 1.01 * np.abs(far)) & ~np.isfinite(claim)
    is_closer = 2 * np.abs(near - claim) < np.abs(far - claim)
    return grows | (is_closer & (ladder.step(k) < 2e-4))


def _jumps(first: Run, fine: Sequence[Run], coarse: Sequence[Run]) -> np.ndarray:
    """Mark the results that no side comes closer to as the step shrinks."""
    centre, margins = first.values, first.linear.recording.margins
    if margins.is_higher_order and margins.unweighed:  # an inner derivative may not be mended
        return ~np.isfinite(centre)
    near, far = (np.abs([run.values - centre for run in runs]) for runs in (fine, coarse))
    is_apart = (near > 0.5 * far) & (near > 1e-9 * np.abs(centre) + 1e-12)
    return is_apart.all(axis=0) | ~np.isfinite(centre)


def _is_a_convention(
    ladder: Ladder, claim: np.ndarray, k: int, limits: Limits, is_wrong: np.ndarray
) -> bool:
    """Say whether the gradient lies among those of the sides, once more than two are seen.

    The further probes go where the first gradient differs from those so far. It is no subgradient
    if none of them goes as far that way.
    """
    fine, coarse = map(ladder.gradients, ladder.pair(k))
    gap = np.nan_to_num(claim - limits.mean)
    drift = 10 * (np.abs(np.subtract(fine, coarse)).max(axis=0) + limits.slack) + 0.01 * abs(gap)
    is_smooth = not limits.is_kinked().any()
    for _ in range(_MOST_ROUNDS if len(claim) > 1 else 0):
        toward = np.sign(gap) * is_wrong * generic(len(gap), 1) * ladder.reruns.scales
        if len(fine) == 1:  # on a bound, only the size of each move may change
            offset = np.where(is_wrong, generic(len(gap), 1), 0.1) * ladder.direction
            signs = list(ladder.rung(k))
        else:
            offset, signs = toward + 0.03 * ladder.direction, [1] if is_smooth else [1, -1]
        more = ladder.gradients(ladder.sides(ladder.step(k) * offset, signs))
        has_moved = is_wrong & (np.abs(np.array([*more, *fine]) - limits.mean) > drift).any(axis=0)
        reach = max(np.nan_to_num(x) @ toward for x in [*more, *fine]) + drift @ np.abs(toward) / 10
        is_scattered = is_smooth and (has_moved == is_wrong).all()  # as sqrt(x * y) is at 0
        if not has_moved.any() or not (is_scattered or np.nan_to_num(claim) @ toward <= reach):
            return False
        # Entries that share a slope equally belong to one kink.
        is_wrong = is_wrong & ~has_moved & ~np.isin(claim, claim[has_moved & (claim != 0)])
        if not is_wrong.any():
            break
    return len(claim) > 1


def _is_in_hull(ladder: Ladder, claim: np.ndarray, k: int) -> bool:
    """Say whether the gradient is a mixture of those all around, at a few ties that have no nodes.

    Such ties could not be weighed, and may each be a true kink that stands alone.
    """
    from scipy.optimize import nnls  # it loads slowly

    unweighed = ladder.first.linear.recording.margins.unweighed
    if not 1 < sum(x.number for x in unweighed) <= _FEW_TIES or not np.isfinite(claim).all():
        return False
    seen, rng = ladder.gradients(ladder.rung(k)), np.random.default_rng(0)
    sizes, slack, stale = ladder.sizes([claim, *seen]), 100 * ladder.step(k) + _ACCEPTED, 0
    for _ in range(_MOST_DIRECTIONS if len(claim) > 1 else 0):
        offset = ladder.step(k) * rng.normal(size=len(claim)) * ladder.direction
        more = ladder.gradients(ladder.sides(offset))
        new = [x for x in more if (np.abs(x - np.array(seen)) / sizes).max(axis=1).min() > slack]
        seen, stale = seen + new, 0 if new else stale + 1
        rows = np.nan_to_num(np.vstack([(np.array(seen) / sizes).T, np.ones(len(seen))]))
        if new and nnls(rows, np.append(claim / sizes, 1.0))[1] <= slack:
            return True
        if stale > _MOST_DIRECTIONS // 3:
            break
    return False


def _is_a_feature(ladder: Ladder, claim: np.ndarray, k: int) -> bool:
    """Say whether a tolerance is a true, narrow part of the function, as a dead zone is.

    The sides then have their limits already near its edge, and their values do not meet.
    """
    limits, direction, step = ladder.limits(k), ladder.direction, 4 * ladder.distance
    is_persistent = any(x.type in PERSISTENT for x in ladder.suspects)
    if limits is None or step < 1e-9 or is_persistent or len(ladder.pair(k)[0]) < 2:
        return False

    def offset(sides: dict[int, Run], step: float) -> float:
        rise = ladder.weights @ np.nan_to_num(sides[1].values - sides[-1].values)
        return rise - step * np.sum(ladder.gradients(sides), axis=0) @ direction

    gap = abs((claim - limits.mean) @ direction)
    near, far = (offset(ladder.rung(j), ladder.step(j)) for j in (k, k + 1))
    if abs(near + (near - far) / (RATIO**3 - 1)) < 0.1 * gap * step:
        return False
    if len(sides := ladder.sides(step * direction)) < 2:
        return False
    change = (np.mean(ladder.gradients(sides), axis=0) - limits.mean) @ direction
    return bool(abs(change) < 0.01 * gap and abs(offset(sides, step)) > 0.2 * gap * step)
