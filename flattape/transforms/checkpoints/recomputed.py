"""Defines the block of a function of flat arrays that is recorded again for each derivative.

Its derivatives are such blocks too, so the bound on memory holds at every order.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from flattape.eager.blocks.block_op import BlockOp, Call
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.values.operands import plain
from flattape.eager.values.stand_in import RealArray
from flattape.transforms.core.argnums import all_of
from flattape.transforms.core.linearize import linearize
from flattape.transforms.core.results import Linearization
from flattape.transforms.derivatives import pulled_back, pushed_forward
from flattape.transforms.sweep import directions

FlatFunction = Callable[..., tuple[RealArray, ...]]  # from flat arrays to a tuple of them


class RunAgain(BlockOp):
    """A block whose derivative is another block, of its operands and then the seeds."""

    cores, takes_directions = None, True

    def derivative(self, call: Call, is_forward: bool) -> BlockOp:
        """Return the operation whose results are the tangents, or else the cotangents."""
        raise NotImplementedError

    def pullback(self, call: Call, /, *cotangents: RealArray | None) -> Derivatives:
        return self._seeded(call, cotangents, is_forward=False)

    def pushforward(self, call: Call, /, *tangents: RealArray | None) -> Derivatives:
        return self._seeded(call, tangents, is_forward=True)

    def _seeded(
        self, call: Call, seeds: Sequence[RealArray | None], is_forward: bool
    ) -> Derivatives:
        pairs = zip(seeds, call.operands if is_forward else call.results, strict=True)
        width = next(seed.shape[1:] for seed in seeds if seed is not None)
        seeds = [np.zeros(x.shape + width) if seed is None else seed for seed, x in pairs]
        return self.derivative(call, is_forward)(*call.operands, *seeds)


class Recomputed(RunAgain):
    """A block that keeps only its operands, and records its function again in each sweep."""

    def __init__(
        self,
        function: FlatFunction,
        scope: Callable[[], AbstractContextManager[object]],
        check: Callable[[Linearization, np.ndarray], None] | None = None,
        first_run: FlatFunction | None = None,
    ) -> None:
        """Keep `function`, which always runs within `scope`.

        `check` gets each new recording and the first result. `first_run` computes that result.
        """
        super().__init__(first_run or function)
        self._function, self._scope, self._check = function, scope, check

    def compute(self, *operands: np.ndarray) -> tuple[RealArray, ...]:
        with self._scope():
            return super().compute(*operands)

    def derivative(self, call: Call, is_forward: bool) -> BlockOp:
        old = np.array(plain(call.results[0])) if self._check else None
        return Recomputed(partial(self._swept, is_forward, len(call.operands), old), self._scope)

    def _swept(
        self, is_forward: bool, count: int, old: Any, *arrays: RealArray
    ) -> tuple[RealArray, ...]:
        """Record the function on the first `count` arrays, and sweep it with the rest as seeds."""
        operands, seeds = arrays[:count], arrays[count:]
        with linearize(self._function, operands, all_of(count)) as linear:
            if self._check:
                self._check(linear, old)
            return swept(linear, is_forward, seeds)


def swept(
    linear: Linearization, is_forward: bool, seeds: Sequence[RealArray]
) -> tuple[RealArray, ...]:
    """Sweep a recorded function of flat arrays. The seeds may have an axis of directions."""
    if seeds[0].ndim == 2:
        return directions.carried(linear, is_forward, seeds)
    return (pushed_forward if is_forward else pulled_back)(linear, seeds)
