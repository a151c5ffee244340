"""Finds whether a search or a number's text has made a staircase, whose slope no path shows."""

from collections.abc import Sequence

import numpy as np

from flattape.tape.ties import Ties, TieType
from flattape.transforms.ties.motion import generic
from flattape.transforms.ties.reruns import Reruns, Run

_FINEST, _WIDE = (
    1e-6,
    5e-3,
)  # steps, beside the input: the wide one spans several of the widest stairs
_WIDER = 4.0
_HALVINGS = 12
_ROUNDING = 1e-14


@np.errstate(all="ignore")
def is_a_staircase(reruns: Reruns, suspects: Sequence[Ties]) -> bool:
    """Say whether some result rises, over steps of two sizes, by the same slope that paths lack.

    The lack would shrink with a wider step for one jump, and grow for a curve.
    """
    direction = generic(len(reruns.point), 0) * reruns.scales
    stair = max(x.distance for x in suspects)
    fine = float(np.clip(300 * stair, _FINEST, _WIDE))
    is_known = (
        all(x.type is TieType.SEARCH for x in suspects)
        and not reruns.first.linear.recording.margins.unweighed
    )
    for step in [fine] if is_known or fine > _WIDE / 10 else [fine, _WIDE]:
        near = _ends(reruns, direction, step)
        lack, size = _lack(near, direction)
        is_short = np.abs(lack) > np.clip(3 * stair, 1e-6, 0.03) * size
        if is_short.any():
            wider = _lack(_ends(reruns, direction, _WIDER * step), direction)[0]
            is_short &= np.abs(wider / lack - 1) < (0.35 if step == _WIDE else 0.1)
        if is_short.any() and _holds_up_close(reruns, near, direction, lack, is_short):
            return True
        reruns.release()
    return False


def _ends(reruns: Reruns, direction: np.ndarray, step: float) -> dict[float, Run]:
    """Return by their steps the runs to both sides. The first run stands in for one that fails."""
    runs = {x: reruns.at(x * direction) for x in (-step, step)}
    return {x if run else 0.0: run or reruns.first for x, run in runs.items()}


def _lack(ends: dict[float, Run], direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how far each result's secant exceeds its slopes, and a size to compare that with."""
    (low, below), (high, above) = min(ends.items()), max(ends.items())
    secant = (above.values - below.values) / np.float64(high - low)
    slope = (below.slopes(direction) + above.slopes(direction)) / 2
    noise = _ROUNDING * np.abs(above.values) / np.float64(high - low)
    return np.where(np.abs(secant - slope) > 30 * noise, secant - slope, 0.0), np.abs(
        secant
    ) + np.abs(slope)


def _holds_up_close(
    reruns: Reruns,
    ends: dict[float, Run],
    direction: np.ndarray,
    lack: np.ndarray,
    is_short: np.ndarray,
) -> bool:
    """Say whether a result's lack stays as its interval is halved, which for kinks it would not."""
    which = int(np.argmax(is_short))
    sign = np.sign(lack[which])
    points = [
        (x, run.values[which], run.slopes(direction)[which]) for x, run in sorted(ends.items())
    ]

    def excess(a: tuple[float, ...], b: tuple[float, ...]) -> float:
        return sign * (b[1] - a[1]) / (b[0] - a[0]) - max(sign * a[2], sign * b[2])

    for _ in range(_HALVINGS):
        middle = 0.51 * points[0][0] + 0.49 * points[1][0]  # the user's point may be special
        if (run := reruns.at(middle * direction)) is None:
            return False
        point = middle, run.values[which], run.slopes(direction)[which]
        reruns.release()
        points = max([points[0], point], [point, points[1]], key=lambda pair: excess(*pair))
    return excess(*points) > 0.3 * abs(lack[which])
