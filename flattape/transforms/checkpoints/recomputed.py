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
from flattape.transforms.argnums import Argnums
from flattape.transforms.captures import Captures, agree
from flattape.transforms.derivatives import pulled_back, pushed_forward
from flattape.transforms.linearize import linearize

Flat = Callable[..., tuple[Any, ...]]  # from flat arrays, plain or traced, to a tuple of them


def fingerprint(recording: Recording) -> int:
    """It tells runs apart whose values agree, as under noise of amplitude 0."""
    return int(recording.storage.partial[: recording.n_edges].view(np.uint64).sum())


class Recomputed(Kind):
    cores = None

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
        return self._derivative(pulled_back, call, cotangents, call.results)

    def pushforward(self, call: Call, /, *tangents: Any) -> Sequence[Any]:
        return self._derivative(pushed_forward, call, tangents, call.operands)

    def _derivative(self, sweep: Any, call: Call, seeds: Sequence[Any], like: Sequence[Any]) -> Any:
        expected = [np.array(plain(result)) for result in call.results]
        pairs = zip(seeds, like, strict=True)
        seeds = [np.zeros(x.shape) if seed is None else seed for seed, x in pairs]
        function = partial(self._swept, sweep, len(call.operands), expected)
        return Recomputed(self._captures, function)(*call.operands, *seeds)

    def _swept(self, sweep: Any, count: int, expected: list[np.ndarray], *operands: Any) -> Any:
        with linearize(self._function, operands[:count], Argnums(range(count))) as linear:
            recording = linear.recording
            is_marked = self.mark is not None and recording.outer is None
            if (is_marked and fingerprint(recording) != self.mark) or not all(
                map(agree, plain(linear.value), expected)
            ):
                self._captures.fail_as_unrepeatable()
            return sweep(linear, operands[count:])
