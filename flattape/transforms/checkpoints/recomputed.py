"""The block of a function of flat arrays that is recorded again for each derivative.

Its derivatives are such blocks too, so the bound on memory holds at every order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from flattape.eager.kind import Call, Kind
from flattape.eager.operands import plain
from flattape.tape.recording import Recording
from flattape.transforms import lanes
from flattape.transforms.argnums import Argnums
from flattape.transforms.captures import Captures, agree
from flattape.transforms.derivatives import pulled_back, pushed_forward
from flattape.transforms.linearize import linearize

Flat = Callable[..., tuple[Any, ...]]  # from flat arrays, plain or traced, to a tuple of them


def fingerprint(recording: Recording) -> int:
    """It tells runs apart whose values agree, as under noise of amplitude 0."""
    return int(recording.storage.partial[: recording.n_edges].view(np.uint64).sum())


class Recomputed(Kind):
    cores, takes_lanes = None, True

    def __init__(
        self,
        captures: Captures,
        function: Flat,
        mark: int | None = None,
        first_run: Flat | None = None,
    ) -> None:
        """`mark` is the fingerprint that a recording of the function must have."""
        super().__init__(first_run or function)
        self._captures, self._function, self.mark = captures, function, mark

    def compute(self, *operands: Any) -> Any:
        with self._captures.rewound():
            return super().compute(*operands)

    def pullback(self, call: Call, /, *cotangents: Any) -> Sequence[Any]:
        return self._derivative(call, cotangents, is_forward=False)

    def pushforward(self, call: Call, /, *tangents: Any) -> Sequence[Any]:
        return self._derivative(call, tangents, is_forward=True)

    def _derivative(self, call: Call, seeds: Sequence[Any], is_forward: bool) -> Any:
        expected = [np.array(plain(result)) for result in call.results]
        pairs = zip(seeds, call.operands if is_forward else call.results, strict=True)
        width = next(seed.shape[1:] for seed in seeds if seed is not None)
        seeds = [np.zeros(x.shape + width) if seed is None else seed for seed, x in pairs]
        function = partial(self._swept, is_forward, len(call.operands), expected)
        return Recomputed(self._captures, function)(*call.operands, *seeds)

    def _swept(
        self, is_forward: bool, count: int, expected: list[np.ndarray], *operands: Any
    ) -> Any:
        with linearize(self._function, operands[:count], Argnums(range(count))) as linear:
            recording = linear.recording
            is_marked = self.mark is not None and recording.outer is None
            if (is_marked and fingerprint(recording) != self.mark) or not all(
                map(agree, plain(linear.value), expected)
            ):
                self._captures.fail_as_unrepeatable()
            seeds = operands[count:]
            if seeds[0].ndim == 2:
                return lanes.carried(linear, is_forward, seeds)
            return (pushed_forward if is_forward else pulled_back)(linear, seeds)
