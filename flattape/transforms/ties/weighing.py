"""Decides which of a recording's ties could make its derivative wrong.

A path that holds on one whole side of the input gives a valid derivative. So a tie is a suspect
only if it moves with the input, and the path holds on a sliver: for one value, within a tolerance,
or between two margins that are one but for their signs.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from flattape.tape.margins import DEEP, MOST_NOTES, Column, Margins, Site
from flattape.tape.recording import Recording
from flattape.tape.ties import LOGGED, WIDEST, Ties, TieType
from flattape.transforms.ties.motion import Motion, feeding

_STILL = 1e-13  # a slope that rounding alone can leave, beside the input
_CANCELLED = 1e-9  # and beside the slopes of the margin's two sides
_CONVERGED, _FAR = 1e-7, 1e-9  # a slope, beside most on the tape; and its least distance
_BY_CHANCE = 1e-2  # of a site's near ties, the share that chance may explain
_WINDOWS = (3, 8, 20)  # comparisons, over which a search's margins fall at least threefold
_LATE_EVENTS = 6


def suspects_of(
    recording: Recording, inputs: np.ndarray, outputs: np.ndarray, notes: np.ndarray
) -> list[Ties]:
    """Return the ties that need a probe, among the `notes` and those that have no nodes."""
    margins, unweighed = recording.margins, list(recording.margins.unweighed)
    searches = {key: site for key, site in margins.items() if _may_be_a_search(site)}
    found = [] if not len(notes) and _are_alone(unweighed, margins) else unweighed
    has_others = any(x.type in (TieType.KINK, TieType.CHOICE) for x in unweighed)
    is_nested = False
    if (is_kink := notes[:, Column.TYPE] == TieType.KINK).any():
        matters, is_nested = _kinks_that_matter(recording, outputs, notes)
        # Kinks that do not feed each other give the mean of the two sides, as probes would.
        are_even = is_kink.all() and not (is_nested or has_others or margins.is_higher_order)
        notes = notes[:0] if are_even else notes[matters | ~is_kink]
    if not (len(notes) or searches):
        return found
    logged = [max(event[:2]) for site in searches.values() for event in site.log]
    last = max([int(notes[:, Column.LEFT : Column.RIGHT + 1].max(initial=0)), *logged])
    motion = Motion(recording, inputs, last)
    found += [x for key, site in searches.items() for x in _as_search(key, site, motion)]
    if len(notes):
        is_suspect, distances = _weigh(notes, margins, motion, is_nested, has_others)
        if is_suspect.any():
            found += _by_site(notes[is_suspect], distances[is_suspect], margins)
    return found + _unseen(notes, margins)


def _are_alone(unweighed: Sequence[Ties], margins: Margins) -> bool:
    """Say whether some ties without nodes are one kink, or none, and so cannot cancel."""
    if len(unweighed) != 1:
        return not unweighed
    (ties,) = unweighed
    if ties.type is TieType.KINK:
        return not margins.is_higher_order
    return ties.type is TieType.CHOICE and ties.number == 1


def _unseen(notes: np.ndarray, margins: Margins) -> list[Ties]:
    """Return the ties that were too many to note. Kinks and tolerances go by those that were."""
    full = [key for key, site in margins.items() if site.n_notes > MOST_NOTES]
    found = []
    for key in full:
        types = notes[notes[:, Column.SITE] == key, Column.TYPE]
        for tie in (x for x in (TieType.EQUALITY, TieType.BOUND) if x in types):
            found.append(Ties(key, tie, margins[key].n_notes, 0.0, margins[key].line))
    return found


@np.errstate(all="ignore")
def _weigh(
    notes: np.ndarray, margins: Margins, motion: Motion, is_nested: bool, has_others: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return which notes are suspects, and how far the input must move to leave each.

    `has_others` says that there are kinks without nodes too, with which any of these may cancel.
    """
    tie = notes[:, Column.TYPE]
    left, right = notes[:, Column.LEFT].astype(int), notes[:, Column.RIGHT].astype(int)
    is_kink, is_branch = tie == TieType.KINK, tie == TieType.BRANCH
    slopes, floor = motion.slopes, _STILL * min(1.0, motion.scales.max(initial=0.0))
    slope = slopes[left] - slopes[right]
    noise = floor + _CANCELLED * (np.abs(slopes[left]) + np.abs(slopes[right]))
    is_hidden, is_sloped = ~np.isfinite(slope), np.abs(slope) > noise
    speed = np.where(is_sloped, np.abs(slope), 0.0)
    if not (is_sloped | is_hidden).all():
        bends = motion.bends()
        bend = bends[left] + bends[right]
        is_hidden |= ~is_sloped & np.isnan(bend)
        speed = np.where(~is_sloped & (bend > floor), bend, speed)
    distances = np.where(is_hidden, notes[:, Column.MARGIN], notes[:, Column.MARGIN] / speed)
    is_near = distances <= WIDEST
    if not is_near.any():
        return is_near, distances
    is_near &= ~_are_by_chance(notes, distances, is_near, margins)
    is_far = is_near & (tie == TieType.TOLERANCE) & (distances > _FAR) & ~is_hidden
    if is_far.any():  # in a very sensitive input, even a converged slope makes a short distance
        sizes = np.abs(slopes[(slopes != 0) & np.isfinite(slopes)])
        is_near &= ~is_far | (speed > _CONVERGED * np.quantile(sizes, 0.75))
    is_suspect = is_near & ~(is_kink | is_branch)
    is_suspect |= is_near & ~is_sloped & (is_branch | is_nested)
    if margins.is_higher_order or has_others:
        is_suspect |= is_near & (is_kink | has_others)
    paired = is_near & is_sloped & (is_kink | is_branch)
    inward = (np.sign(slope) * notes[:, Column.SIDE])[paired]
    if len(inward) > 1 and (is_nested or inward.min() != inward.max()):
        others = motion.along(1)
        ratios = (others[left] - others[right])[paired] / slope[paired]
        is_suspect[paired] |= _are_at_odds(ratios, inward, is_nested)
    return is_suspect, distances


def _kinks_that_matter(
    recording: Recording, outputs: np.ndarray, notes: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Mark the kinks that the outputs may need, and say whether any kink feeds one of those."""
    is_kink, results = notes[:, Column.TYPE] == TieType.KINK, notes[:, Column.RESULT].astype(int)
    if recording.margins.is_higher_order:
        return is_kink, False
    is_kink &= results > 0
    sides = notes[:, Column.LEFT : Column.RIGHT + 1]
    if not is_kink.any() or results[is_kink].min() > sides[is_kink].max():
        return is_kink, False
    matters = is_kink & feeding(recording, outputs, results)
    targets = sides[matters].astype(int).ravel()
    return matters, bool(len(targets) and feeding(recording, targets, results[is_kink]).any())


def _are_by_chance(
    notes: np.ndarray, distances: np.ndarray, is_near: np.ndarray, margins: Margins
) -> np.ndarray:
    """Mark the values within a tolerance that so many comparisons at their site would put there."""
    is_inside = is_near & (notes[:, Column.TYPE] == TieType.TOLERANCE)
    keys = notes[is_inside, Column.SITE].astype(np.int64).tolist()
    near = Counter(keys)
    shares = np.array([margins[key].count / near[key] for key in keys])
    is_inside[is_inside] = shares * distances[is_inside] > _BY_CHANCE
    return is_inside & (notes[:, Column.SIDE] > DEEP)


def _are_at_odds(ratios: np.ndarray, inward: np.ndarray, kinks_differ: bool) -> np.ndarray:
    """Mark the ties that share a margin with one that took another side of it.

    Shared margins have equal `ratios` of slopes in two directions. `inward` is 0 for both sides.
    """
    order = np.argsort(ratios)
    ratios, inward = ratios[order], inward[order]
    starts = np.flatnonzero(np.diff(ratios, prepend=-np.inf) > _CANCELLED * np.abs(ratios))
    starts = np.union1d(starts, [0])
    sizes = np.diff(starts, append=len(ratios))
    low, high = np.minimum.reduceat(inward, starts), np.maximum.reduceat(inward, starts)
    at_odds = (low != high) | (kinks_differ & (low == 0) & (sizes > 1))
    return np.repeat(at_odds, sizes)[np.argsort(order)]


def _by_site(notes: np.ndarray, distances: np.ndarray, margins: Margins) -> list[Ties]:
    found = []
    for key, tie in sorted({*map(tuple, notes[:, : Column.LEFT].astype(np.int64).tolist())}):
        own = (notes[:, Column.SITE] == key) & (notes[:, Column.TYPE] == tie)
        farthest = float(distances[own].max())
        found.append(Ties(key, TieType(tie), int(own.sum()), farthest, margins[key].line))
    return found


def _end_of_descent(sizes: Sequence[float]) -> float | None:
    """Return the least level to which sizes fall steadily from window to window, if they do."""
    ends = []
    for width in _WINDOWS:
        peaks = [*map(max, *(sizes[i:] for i in range(width)))]
        trios = zip(peaks, peaks[width:], peaks[2 * width :], strict=False)
        ends += [c for a, b, c in trios if a >= 3 * b >= 9 * c > 0 and np.inf > a >= 16 * c]
    return min(ends, default=None)


def _may_be_a_search(site: Site) -> bool:
    """Say whether a site's margins fell far."""
    if len(site.log) < 3 * _WINDOWS[0] or site.line is None:
        return False
    is_late = len(site.log) >= LOGGED + _LATE_EVENTS
    return is_late or _end_of_descent([abs(a - b) for _, _, a, b in site.log]) is not None


@np.errstate(all="ignore")
def _as_search(key: int, site: Site, motion: Motion) -> list[Ties]:
    """Return a site as a search if the input would have to move ever less to change its outcome."""
    left, right, a, b = np.array(site.log).T
    gaps = a - b
    slope = motion.slopes[left.astype(np.int64)] - motion.slopes[right.astype(np.int64)]
    distances = np.abs(gaps) / np.where(np.isnan(slope), site.largest, np.abs(slope))
    end = _end_of_descent(distances[:LOGGED].tolist())
    late = np.sort(distances[LOGGED:])[_LATE_EVENTS - 1 :][:1]
    if len(late) and late[0] * site.count < _BY_CHANCE:
        end = min(late[0], end or np.inf)
    # A test of convergence has one outcome until its last, and its distances fall a little too.
    is_two_sided = np.count_nonzero(np.diff(gaps > 0)) > 1
    if end is None or end > (8 * WIDEST if is_two_sided else WIDEST):
        return []
    return [Ties(key, TieType.SEARCH, 1, float(end), site.line)]
