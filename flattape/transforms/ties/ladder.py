"""Probes a tie at steps of several sizes, and finds two steps that agree on a limit.

A step must be wide enough to leave the tie, and to spare a removable singularity its cancellation.
It must be narrow enough to reach no other kink.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from flattape.tape.ties import Ties, TieType
from flattape.transforms.ties.limits import RATIO, Limits, mean_limit
from flattape.transforms.ties.motion import generic
from flattape.transforms.ties.reruns import Reruns, Run, fingerprint_of

_NARROWEST, _WIDEST = 5e-15, 0.11  # steps, beside the input
_NARROWEST_FROM_ZERO = 1e-27  # a zero shows nothing of its units
_SETTLED = 2e-7  # an error, beside the derivative, at which no other step is tried
_BENT = 0.01
_LEAP = 3  # rungs, when a step has not left the tie or has left the domain
_MOST_TRIES = 64  # runs, to find the way into the domain from several bounds


class Ladder:
    """The probes of one tie. Rung `k` has a run to each side, `RATIO**k` first steps away.

    Its gradients are those of a fixed weighted sum of the results.
    """

    def __init__(
        self, reruns: Reruns, first: Run, suspects: Sequence[Ties], moves: np.ndarray | bool = True
    ) -> None:
        """Move only the inputs that `moves` marks."""
        self.reruns, self.first, self.suspects = reruns, first, suspects
        self.distance = max(x.distance for x in suspects)
        self.direction = generic(len(reruns.point), 0) * reruns.scales * moves
        self.is_partial = moves is not True
        self.weights = generic(len(first.values), 3) * np.isfinite(first.values)
        self._start = self._first_step()
        self._narrowest, self._widest = _NARROWEST, _WIDEST
        self._rungs: dict[float, dict[int, Run]] = {}
        self._gradients: dict[Run, np.ndarray] = {}

    def _first_step(self) -> float:
        if {x.type for x in self.suspects} <= {TieType.KINK, TieType.CHOICE, TieType.BOUND}:
            return 1e-8
        least = 1e-4 if self.first.linear.recording.margins.is_higher_order else 1e-5
        # Stopping at a distance t spoils slopes by t / step, and a mean is off by step**2.
        return RATIO ** np.ceil(np.log10(np.clip(self.distance ** (1 / 3), least, 1e-2)) - 0.01)

    def step(self, k: float) -> float:
        return self._start * RATIO**k

    def gradients(self, runs: Sequence[Run] | dict[int, Run]) -> list[np.ndarray]:
        listed = list(runs.values() if isinstance(runs, dict) else runs)
        for run in listed:
            if run not in self._gradients:
                self._gradients[run] = run.gradient(self.weights)
        return [self._gradients[run] for run in listed]

    def sides(self, offset: np.ndarray, signs: Sequence[int] = (1, -1)) -> dict[int, Run]:
        """Return by their signs the runs at an offset that are in the domain."""
        runs = {sign: self.reruns.at(sign * offset) for sign in signs}
        return {sign: run for sign, run in runs.items() if run is not None}

    def rung(self, k: float) -> dict[int, Run]:
        if k not in self._rungs and self._narrowest <= self.step(k) <= self._widest:
            signs = next((list(x) for x in self._rungs.values() if x), (1, -1))
            self._rungs[k] = self.sides(self.step(k) * self.direction, signs)
        return self._rungs.get(k, {})

    def pair(self, k: float, rise: float = 1) -> tuple[list[Run], list[Run]]:
        """Return the runs of rung `k` and of one above, on the sides where both have one."""
        fine, coarse = self.rung(k), self.rung(k + rise)
        signs = [sign for sign in fine if sign in coarse]
        return [fine[sign] for sign in signs], [coarse[sign] for sign in signs]

    def limits(self, k: int) -> Limits | None:
        fine, coarse = map(self.gradients, self.pair(k))
        return Limits.of(fine, coarse) if fine else None

    def entry_rung(self) -> int | None:
        """Return a rung that is in the domain, or None if there is none."""
        for signs in self._ways_in():
            self.direction, self._rungs = np.abs(self.direction) * signs, {}
            for k in range(0, -4 * _LEAP, -_LEAP):
                if self.rung(k):
                    return k
        return None

    def _ways_in(self) -> Iterator[np.ndarray | float]:
        """Yield signs for the inputs' moves: all up, and then inwards from upper bounds too."""
        yield 1.0
        point = self.reruns.point
        if 0 < np.count_nonzero(point == 1) < len(point):
            yield np.where(point == 1, -1.0, 1.0)
        if all(x.type is not TieType.BOUND for x in self.suspects):
            return
        signs, groups = np.zeros(len(point)), [np.arange(len(point))]
        for _ in range(_MOST_TRIES // 2):
            offset, group = np.zeros(len(point)), groups.pop()
            offset[group] = 1e-8 * np.abs(self.direction[group])
            if found := self.sides(offset):
                signs[group] = max(found)
            elif len(group) > 1:
                groups += np.array_split(group, 2)
            self.reruns.release()
            if not groups:
                yield from [signs] * bool(signs.any())
                return

    def rung_off_ties(self, k: int) -> int | None:
        """Return the lowest rung from `k` on with the fewest ties, or None if all have them all."""
        left = {}
        while self.rung(k):
            prints = [fingerprint_of(run.suspects) for run in self.rung(k).values()]
            if any(x != fingerprint_of(self.suspects) for x in prints) or not prints[0]:
                own = {x[:2] for x in self.suspects}
                left[k] = min(sum(x[2] for x in ties if x[:2] in own) for ties in prints)
                if not left[k] or len(left) > 1:
                    break
            k += _LEAP if self.step(k + _LEAP + 1) <= _WIDEST else 1
        return min(left, key=left.__getitem__, default=None)

    def rung_within_reach(self, k: int) -> int:
        """Return a lower rung if `k` has overshot a smooth stretch, and made it a jump."""
        if not (runs := self.rung(k)):
            return k
        sign = max(runs, key=lambda sign: self._bend(runs[sign]))
        ties, last = fingerprint_of(runs[sign].suspects), self._bend(runs[sign])
        for j in range(k - _LEAP, k - 8 * _LEAP, -_LEAP) if last > _BENT else ():
            step = sign * self.step(j)
            run = (
                self.reruns.at(step * self.direction) if abs(step) > _NARROWEST_FROM_ZERO else None
            )
            if run is None or len(fingerprint_of(run.suspects)) > len(ties):
                break
            bend, rise = (
                self._bend(run),
                self.weights @ np.nan_to_num(run.values - self.first.values),
            )
            if bend <= _BENT and rise:
                self._narrowest, self._widest = self.step(j - 2.5), self.step(j + 2.5)
                return j
            if abs(bend / last - 1) < 0.1 or not rise:  # a power of the step has no scale
                break
            last = bend
        return k

    def _bend(self, run: Run) -> float:
        """Return the share of a run's slope by which that misses the first run's value."""
        rise = self.weights @ np.nan_to_num(run.values - self.first.values, posinf=0.0, neginf=0.0)
        terms = np.nan_to_num(self.gradients([run])[0] * run.offset)
        noise = 1e-14 * self.weights @ np.nan_to_num(np.abs(run.values), posinf=0.0)
        return float(max(abs(rise - terms.sum()) - noise, 0.0) / (np.abs(terms).sum() + 1e-300))

    def searches(self) -> list[Ties]:
        """Return the searches that the first probes have made."""
        runs = [run for rung in self._rungs.values() for run in rung.values()][:2]
        return [x for run in runs for x in run.suspects if x.type is TieType.SEARCH]

    def keeps_its_ties(self) -> bool:
        """Say whether ties without nodes are about as many at each step, as rounding makes them."""
        near = [k for k in self._rungs if self.step(k) < 2e-2]
        counts = [
            {x[:2]: x.number for x in run.suspects} for k in near for run in self.rung(k).values()
        ]
        unweighed = self.first.linear.recording.margins.unweighed
        return any(self.step(k) > 5e-6 and self.rung(k) for k in near) and all(
            x in unweighed and 2 * own.get(x[:2], 0) > x.number
            for x in self.suspects
            for own in counts
        )

    def sizes(self, gradients: Sequence[np.ndarray], of_value: float = 0.0) -> np.ndarray:
        """Return the sizes beside which a gradient's errors count, with a share of the value's."""
        own, scales = np.nan_to_num(np.abs(gradients), posinf=0.0).max(axis=0), self.reruns.scales
        value = self.weights @ np.nan_to_num(np.abs(self.first.values), posinf=0.0)
        return own + 1e-3 * max((own * scales).max(), value * of_value) / scales + 1e-300

    def best_pair(self, k: int, is_open: np.ndarray) -> tuple[int, np.ndarray]:
        """Return the finer of the two rungs that agree best on some entries, and their errors."""
        errors: dict[int, np.ndarray] = {}
        if self.step(k) > self.distance:  # steps that are back within a tolerance would agree
            self._narrowest = max(self._narrowest, min(10 * self.distance, self.step(k)))

        def relative(j: int) -> float:
            claim, *sides = self.gradients([self.first, *self.pair(j)[0]])
            sizes = self.sizes([0.01 * claim, *sides], 1e-3)
            return float(np.nan_to_num(errors[j] / sizes, nan=np.inf)[is_open].max())

        def is_settled() -> bool:
            return any(relative(j) <= _SETTLED for j in errors)

        for way in (1, -1):
            j = k - (way < 0)
            while not is_settled() and (found := self.limits(j)):
                errors[j] = found.error
                is_worse = j - way in errors and relative(j - way) < relative(j) < 0.1
                if j - way in errors and (other := self.limits(j - way)):
                    finer = min(j, j - way)  # extrapolation has removed most of its error
                    errors[finer] = np.fmin(errors[finer], np.abs(found.mean - other.mean))
                if is_worse:
                    break
                j += way
        for j in sorted(errors, key=relative)[:2]:
            if not is_settled() and (found := self.limits(j)):
                fine, middle = map(self.gradients, self.pair(j, 0.5))
                if len(fine) == len(self.pair(j)[0]):
                    other_mean = mean_limit(fine, middle, RATIO**0.5)
                    errors[j] = np.fmin(errors[j], np.abs(found.mean - other_mean))
        best = min(errors, key=relative)
        return best, errors[best]

    def diverging(self) -> np.ndarray:
        """Mark the entries that grow as a power or a logarithm of the step, with no limit."""
        rungs = [self._rungs[k] for k in sorted(self._rungs) if k % 1 == 0]
        found = np.zeros(len(self.direction), bool)
        for sign in (1, -1):
            if len(runs := [x[sign] for x in rungs if sign in x]) > 3:
                rises = np.diff(self.gradients(runs), axis=0)
                ratios = rises[:-1] / rises[1:]
                is_steady = np.abs(ratios[:-1] / ratios[1:] - 1) < 0.05
                found |= (is_steady & (ratios[1:] > 0.95)).any(axis=0)
        return found
