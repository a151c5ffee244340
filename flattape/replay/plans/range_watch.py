"""Gives up a replay whose derivatives may have left float64's range, as only a tape can rescale.

The processor's flags tell of an overflow or an underflow. The first matters if an output is not
finite, and the second if anything is `LARGE` enough to amplify it. So while a plan keeps
underflowing, its runs also note the largest of their results.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flattape.replay.graph.graph import PlainValue
from flattape.replay.plans.plan import Plan
from flattape.replay.plans.steps import run_steps
from flattape.replay.refusal import Unreplayable
from flattape.tape.float_flags import OVERFLOW, UNDERFLOW, take_range_flags
from flattape_kernels.cpu.scaled_sweeps import has_large

OUT_OF_RANGE = "A derivative may have left the range of float64 on its way."


class RangeWatch:
    """Runs one plan. The flags that folding its constants has set count for each run."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._flags = plan, plan.graph.store.range_flags
        self._has_calls = bool(plan.graph.calls())
        self._has_large_constant = has_large(plan.graph.store.pool[: plan.graph.store.size])
        self._has_underflowed = bool(self._flags & UNDERFLOW)  # in the last run

    def run(self, inputs: Sequence[PlainValue]) -> list[np.ndarray] | None:
        """Return what the plan does, or raise `Unreplayable`."""
        met_large = np.zeros(1) if self._has_underflowed else None
        outputs, flags = self._flagged_run(inputs, met_large)
        self._has_underflowed = bool(flags & UNDERFLOW)
        if outputs is None or not flags:
            return outputs
        is_spoilt = flags & OVERFLOW and not all(np.isfinite(x).all() for x in outputs)
        if not is_spoilt and flags & UNDERFLOW:
            if met_large is None and not self._has_calls:
                self._flagged_run(inputs, met_large := np.zeros(1))
            is_spoilt = met_large is None or met_large[0] or self._takes_large(inputs)
        if is_spoilt:
            raise Unreplayable(OUT_OF_RANGE, may_pass=True)
        return outputs

    def run_for_tape(self, inputs: Sequence[PlainValue]) -> tuple[list[np.ndarray] | None, bool]:
        """Return what the plan does, and whether it left the range.

        Anything large raises `Unreplayable`, since sweeps in either direction may follow.
        """
        outputs, flags = self._flagged_run(inputs, met_large := np.zeros(1))
        if outputs is not None and (met_large[0] or self._takes_large(inputs)):
            raise Unreplayable(OUT_OF_RANGE, may_pass=True)
        return outputs, bool(flags)

    def _flagged_run(
        self, inputs: Sequence[PlainValue], met_large: np.ndarray | None
    ) -> tuple[list[np.ndarray] | None, int]:
        flags = self._flags

        def driver(*arguments: Any) -> None:
            nonlocal flags
            take_range_flags()
            flags |= run_steps(*arguments, met_large=met_large)

        outputs = self._plan.run(inputs, driver)
        return outputs, flags

    def _takes_large(self, inputs: Sequence[PlainValue]) -> bool:
        arrays = (np.asarray(x, np.float64).ravel("K") for x in inputs)
        return self._has_large_constant or any(map(has_large, arrays))
