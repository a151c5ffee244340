"""Probes a tie at steps of several sizes, and finds whether the first derivative holds there.

A step must be wide enough to leave the tie, and to spare a removable singularity its cancellation.
It must be narrow enough to reach no other kink. So a limit counts only if two steps agree on it.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flattape.tape.ties import Ties, TieType
from flattape.transforms.ties.limits import RATIO, Limits
from flattape.transforms.ties.motion import generic
from flattape.transforms.ties.reruns import PERSISTENT, Reruns, Run, fingerprint_of

_NARROWEST, _WIDEST = 5e-14, 5e-2  # steps, beside the input
_EQUAL, _SETTLED, _ACCEPTED = 1e-7, 3e-7, 1e-6  # errors, beside the derivative
_LEAP = 3  # rungs, when a step has not left the tie or has left the domain


class Mend(NamedTuple):
    """The probes whose limit replaces the first derivative where that is wrong."""

    fine: list[Run]
    coarse: list[Run]
    jumps: np.ndarray  # marks the results that lie apart from their neighbours, and so are kept


class Unsettled(Exception):
    """The probes contradict the first derivative, and do not agree on another."""


class Ladder:
    """The probes of one tie. Rung `k` has a run to each side, `RATIO**k` first steps away."""

    def __init__(self, reruns: Reruns, first: Run, suspects: Sequence[Ties]) -> None:
        self._reruns, self._first, self._suspects = reruns, first, suspects
        self._distance = max(x.distance for x in suspects)
        self._start = self._first_step()
        self._direction = generic(len(reruns.point), 0) * reruns.scales
        self._weights = generic(len(first.values), 3) * np.isfinite(first.values)
        self._rungs: dict[int, dict[int, Run]] = {}
        self._gradients: dict[Run, np.ndarray] = {}
        self.is_stuck = False  # whether no step left the ties, while staying in the domain
        self.has_jumped = False

    def _first_step(self) -> float:
        types = {x.type for x in self._suspects}
        if types <= {TieType.KINK, TieType.CHOICE, TieType.BOUND}:
            return 1e-8
        least = 1e-4 if self._first.linear.recording.margins.is_higher_order else 1e-5
        # Stopping at a distance t spoils slopes by t / step, and a mean is off by step**2.
        return float(np.clip(self._distance ** (1 / 3), least, _WIDEST / RATIO))

    def _step(self, k: int) -> float:
        return self._start * RATIO**k

    def _gradient(self, run: Run) -> np.ndarray:
        if run not in self._gradients:
            self._gradients[run] = run.gradient(self._weights)
        return self._gradients[run]

    def _sides(self, offset: np.ndarray, signs: Sequence[int] = (1, -1)) -> dict[int, Run]:
        runs = {sign: self._reruns.at(sign * offset) for sign in signs}
        return {sign: run for sign, run in runs.items() if run is not None}

    def _rung(self, k: int) -> dict[int, Run]:
        if k not in self._rungs:
            is_allowed = _NARROWEST <= self._step(k) <= _WIDEST * (1 + 1e-9)
            known = next((list(x) for x in self._rungs.values() if x), (1, -1))
            self._rungs[k] = (
                self._sides(self._step(k) * self._direction, known) if is_allowed else {}
            )
        return self._rungs[k]

    def _first_rung(self) -> int | None:
        """Return a rung that is in the domain and off the ties, or None if there is none."""
        for signs in self._signs():
            self._direction, self._rungs = np.abs(self._direction) * signs, {}
            if self._rung(0):
                break
        k, ties = 0, fingerprint_of(self._suspects)
        while not self._rung(k) and self._step(k - _LEAP) >= _NARROWEST:
            k -= _LEAP
        while ties and (runs := self._rung(k).values()):
            if any(fingerprint_of(run.suspects) != ties for run in runs):
                return k
            k += _LEAP if self._step(k + _LEAP) <= _WIDEST else 1
        return k if self._rung(k) else None

    def _signs(self) -> list[np.ndarray | float]:
        """List the ways to go: all up, and then inwards from upper bounds as well as from zeros."""
        point = self._reruns.point
        inwards = [np.where(x, -1.0, 1.0) for x in (point == 1, point > 0, point == point.max())]
        mixed = {x.tobytes(): x for x in inwards if x.min() != x.max()}
        return [1.0, *mixed.values()]

    def _sizes(self, gradients: Sequence[np.ndarray]) -> np.ndarray:
        """Return the size of each entry of the gradient, beside which its error counts."""
        own = np.nan_to_num(np.abs(gradients), posinf=0.0).max(axis=0)
        scales, value = (
            self._reruns.scales,
            self._weights @ np.abs(np.nan_to_num(self._first.values, posinf=0.0, neginf=0.0)),
        )
        return own + 1e-3 * max((own * scales).max(), value) / scales + 1e-300

    def _pair(self, k: int) -> tuple[list[Run], list[Run]]:
        """Return the runs of rung `k` and of the next, on the sides where both have one."""
        fine, coarse = self._rung(k), self._rung(k + 1)
        signs = [sign for sign in fine if sign in coarse]
        return [fine[sign] for sign in signs], [coarse[sign] for sign in signs]

    def _limits(self, k: int) -> Limits | None:
        fine, coarse = ([*map(self._gradient, runs)] for runs in self._pair(k))
        return Limits.of(fine, coarse) if fine else None

    @cached_property
    def _claim(self) -> np.ndarray:
        return self._gradient(self._first)

    @np.errstate(all="ignore")
    def mend(self) -> Mend | None:
        """Return the probes that mend the first derivative, or None if that stands."""
        if not self._weights.any() or (k := self._first_rung()) is None:
            self.is_stuck = bool(self._weights.any())
            return None
        is_open = ~self._are_confirmed(k)
        if not is_open.any():
            return None
        if self._limits(k) is None and self._limits(k := k - 1) is None:
            return None
        is_open &= ~self._are_approached(k)
        if not is_open.any():
            return None
        k, is_accurate = self._best_pair(k, is_open)
        limits, (fine, coarse) = self._limits(k), self._pair(k)
        assert limits is not None
        jumps = self._jumps(fine, coarse)
        is_wrong = is_open & limits.exclude(self._claim)
        if not is_accurate:
            self.has_jumped = True
            if (is_wrong & ~self._diverge()).any() and not jumps.all():
                raise Unsettled
            return None
        if jumps.all() or (len(jumps) == 1 and not is_wrong.any()):
            return None
        if is_wrong.any() and (
            self._is_a_convention(k, limits, is_wrong) or self._is_a_feature(limits)
        ):
            return None
        return Mend(fine, coarse, jumps)

    def _are_confirmed(self, k: int) -> np.ndarray:
        """Mark the entries of the first gradient that are one side's, or the mean of both."""
        sides = [*map(self._gradient, self._rung(k).values())]
        gaps = np.abs(self._claim - np.array([*sides, np.mean(sides, axis=0)])).min(axis=0)
        return gaps <= _EQUAL * np.abs(self._claim) + 1e-5 * _EQUAL * self._sizes(sides)

    def _are_approached(self, k: int) -> np.ndarray:
        """Mark the entries, perhaps infinite, that the probes' approach as the step shrinks."""
        near, far = (np.mean([*map(self._gradient, runs)], axis=0) for runs in self._pair(k))
        grows = (np.abs(near) > 1.01 * np.abs(far)) & ~np.isfinite(self._claim)
        is_closer = 2 * np.abs(near - self._claim) < np.abs(far - self._claim)
        return grows | (is_closer & (len(self._weights) == 1))

    def _best_pair(self, k: int, is_open: np.ndarray) -> tuple[int, bool]:
        """Return the finer of the two rungs that agree best, and whether they agree well enough."""
        errors: dict[int, float] = {}

        def relative(error: np.ndarray, k: int) -> float:
            sizes = self._sizes([*map(self._gradient, self._pair(k)[0]), self._claim])
            return float(np.nan_to_num(error / sizes, nan=np.inf)[is_open].max())

        for way in (1, -1):
            j, last = k - (way < 0), errors.get(k, np.inf)
            while min(errors.values(), default=np.inf) > _SETTLED and (found := self._limits(j)):
                errors[j] = own = relative(found.error, j)
                if j - way in errors and (other := self._limits(j - way)):
                    finer = min(j, j - way)  # extrapolation has removed most of its error
                    errors[finer] = min(errors[finer], relative(np.abs(found.mean - other.mean), j))
                if own > last and own < 1e-2 * RATIO:
                    break
                j, last = j + way, own
        best = min(errors, key=errors.__getitem__)
        return best, errors[best] <= max(_ACCEPTED, self._distance**0.5)

    def _diverge(self) -> np.ndarray:
        """Mark the entries that grow as a power or a logarithm of the step, with no limit."""
        rungs = [self._rungs[k] for k in sorted(self._rungs) if self._rungs[k]]
        found = np.zeros(len(self._claim), bool)
        for sign in (1, -1):
            rises = np.diff([self._gradient(x[sign]) for x in rungs if sign in x] or [[]], axis=0)
            for a, b in zip(rises[:-2] / rises[1:-1], rises[1:-1] / rises[2:], strict=True):
                found |= (a > 0.95) & (np.abs(a / b - 1) < 0.05)
        return found

    def _jumps(self, fine: Sequence[Run], coarse: Sequence[Run]) -> np.ndarray:
        """Mark the results that no side comes closer to as the step shrinks."""
        centre = self._first.values
        near, far = (np.abs([run.values - centre for run in runs]) for runs in (fine, coarse))
        is_apart = (near > 0.5 * far) & (near > 1e-9 * np.abs(centre) + 1e-12)
        self.has_jumped = bool(is_apart.any())
        margins = self._first.linear.recording.margins
        if margins.is_higher_order and margins.unweighed:  # an inner derivative was not mended
            return ~np.isfinite(centre)
        return is_apart.all(axis=0) | ~np.isfinite(centre)

    def _is_a_convention(self, k: int, limits: Limits, is_wrong: np.ndarray) -> bool:
        """Say whether the gradient lies among those of the sides, once more than two are seen.

        The further probes go where the first gradient differs most from those so far.
        """
        if len(self._claim) == 1:
            return False
        gap = np.where(is_wrong, np.nan_to_num(self._claim - limits.mean), 0.0)
        toward = np.sign(gap) * generic(len(gap), 1) * self._reruns.scales
        is_smooth = (limits.high - limits.low <= 2 * limits.slack).all()
        if len(self._pair(k)[0]) == 1:  # on a bound, only the size of each entry may change
            offset, signs = (
                self._direction * np.where(is_wrong, generic(len(gap), 1), 0.1),
                [*self._rung(k)],
            )
        else:
            offset, signs = toward + 0.03 * self._direction, [1] if is_smooth else [1, -1]
        more = [*map(self._gradient, self._sides(self._step(k) * offset, signs).values())]
        fine, coarse = ([*map(self._gradient, runs)] for runs in self._pair(k))
        drift = np.abs(np.subtract(fine, coarse)).max(axis=0) + limits.slack
        moved = [
            x
            for x in more
            if (np.abs(x - limits.mean) > 10 * drift + 1e-2 * np.abs(gap))[is_wrong].any()
        ]
        if not moved:
            return False
        if is_smooth:
            return all(
                (np.abs(x - limits.mean) > 10 * drift)[is_wrong].all() for x in moved
            ) or self._is_within(toward, moved + fine)
        return self._is_within(toward, moved + fine)

    def _is_within(self, toward: np.ndarray, gradients: Sequence[np.ndarray]) -> bool:
        """Say whether some gradient goes as far along `toward` as the first does."""
        own, slack = (
            np.nan_to_num(self._claim) @ toward,
            1e-6 * self._sizes(gradients) @ np.abs(toward),
        )
        return bool(own <= max(np.nan_to_num(x) @ toward for x in gradients) + slack)

    def _is_a_feature(self, limits: Limits) -> bool:
        """Say whether a tolerance is a true, narrow part of the function, as a dead zone is.

        The sides then have their limits already at its edge, and their values do not meet.
        """
        if not self._distance > 1e-9 or any(x.type in PERSISTENT for x in self._suspects):
            return False
        step = 4 * self._distance
        sides = self._sides(step * self._direction)
        if len(sides) < 2:
            return False
        slopes = [self._gradient(run) @ self._direction for run in sides.values()]
        limit, claim = limits.mean @ self._direction, self._claim @ self._direction
        secant = self._weights @ np.nan_to_num(sides[1].values - sides[-1].values) / (2 * step)
        gap = abs(claim - limit)
        return bool(abs(np.mean(slopes) - limit) < 0.01 * gap and abs(secant - limit) > 0.05 * gap)
