"""Works out a derivative's limit at a point, from exact derivatives at two steps to each side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

RATIO = 10.0  # of a coarse step to its fine one
_ROUNDING = 1e-9


def mean_limit(fine: Sequence[Any], coarse: Sequence[Any], ratio: float = RATIO) -> Any:
    """Extrapolate the mean of the sides to a step of 0. The arrays may be traced."""
    near, far = (sum(sides[1:], sides[0]) / len(sides) for sides in (fine, coarse))
    return near + (near - far) / (ratio ** len(fine) - 1.0)


class Limits(NamedTuple):
    """The limits of a derivative's entries: the least and the greatest side's, and their mean."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    error: np.ndarray  # of the mean
    slack: np.ndarray  # of the sides
    size: np.ndarray  # of the probes' own entries

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, fine: Sequence[np.ndarray], coarse: Sequence[np.ndarray]) -> "Limits":
        near, far = np.array(fine), np.array(coarse)
        sides, error = near + (near - far) / (RATIO - 1.0), np.abs((near - far).mean(axis=0))
        size, mean = np.abs(near).max(axis=0), mean_limit(fine, coarse)
        slack = 2 * error + 1e-3 * np.abs(near - far).max(axis=0) + _ROUNDING * size
        return cls(sides.min(axis=0), sides.max(axis=0), mean, error, slack, size)

    def is_kinked(self) -> np.ndarray:
        return self.high - self.low > 2 * self.slack

    @np.errstate(all="ignore")
    def exclude(self, derivative: np.ndarray) -> np.ndarray:
        """Mark the entries of a derivative that no convention at a kink could give."""
        is_between = (self.low - self.slack <= derivative) & (derivative <= self.high + self.slack)
        is_near = np.abs(derivative - self.mean) <= 2 * self.error + _ROUNDING * self.size
        is_between &= is_near | self.is_kinked()
        is_settled = self.error < 0.1 * np.maximum(np.abs(self.low), np.abs(self.high))
        return ~is_between & np.isfinite(self.mean) & (is_settled | np.isfinite(derivative))

    @np.errstate(all="ignore")
    def to_replace(self, derivative: np.ndarray, is_noisy: bool) -> np.ndarray:
        """Mark the entries of a derivative that must give way to the mean.

        The others keep their conventions, unless a kink might couple them to one that is replaced.
        """
        is_wrong, is_kinked = self.exclude(derivative), self.is_kinked()
        is_noise = is_noisy & ~is_kinked & np.isfinite(self.mean)
        gaps = np.abs(derivative - np.array([self.low, self.high, self.mean])).min(axis=0)
        if (is_kinked & (is_wrong | (gaps > self.slack))).any() and is_wrong.any():
            return is_wrong | is_noise | (is_kinked & np.isfinite(self.mean))
        return is_wrong | is_noise
