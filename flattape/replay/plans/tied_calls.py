"""Decides whether a plan's result stands, or the plain call must serve a tie in its place.

A plan's tie sums notice ties, and those that a nudge does not move are dropped. The rest are the
call's *signature*, which needs no second plain call once one has found it harmless.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from flattape.config import current_settings
from flattape.device import Device, cuda_device, is_on_device
from flattape.eager.values.operands import plain
from flattape.replay.graph.graph import Input, Output
from flattape.tape.recording import running
from flattape.tape.ties import verdicts

if TYPE_CHECKING:
    from flattape.replay.program import Program

_MOST_HARMLESS = 4096


class Tie(Exception):
    """Hands a call to the plain function, because a derivative in it may lie on a tie."""

    def __init__(self, program: "Program", signature: Hashable) -> None:
        """Take a `signature` of None for ties that are known to need probes."""
        self._harmless, self._signature = program.harmless, signature

    def is_harmless(self) -> bool:
        return self._signature in self._harmless

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Watch the plain call, and remember the signature if that finds its ties harmless."""
        with _collecting() as seen:
            yield
        # A derivative around the call has yet to weigh them, together with its own.
        if None not in seen and self._signature is not None and not running.get():
            if len(self._harmless) == _MOST_HARMLESS:
                self._harmless.clear()
            self._harmless.add(self._signature)


@contextmanager
def _collecting() -> Iterator[list[int | None]]:
    """Collect the verdicts on the ties of eager calls, and pass them on to any other collector."""
    seen: list[int | None] = []
    around, token = verdicts.get(), verdicts.set(seen)
    try:
        yield seen
    finally:
        verdicts.reset(token)
        if around is not None:
            around += seen


def tie_sums(outputs: Sequence[Output]) -> np.ndarray:
    """Add up some outputs on the host, and return a float for each lane."""
    on_host = [cuda_device().download(x) if is_on_device(x) else plain(x) for x in outputs]
    return np.ravel(sum(on_host))


def run_unless_tied(
    program: "Program", count: int, inputs: Sequence[Input], device: Device | None, stays: bool
) -> Sequence[Output] | None:
    """Return a program's first `count` outputs, or None if a guard fails; or raise a `Tie`.

    Any further outputs are tie sums. The tapes of opaque steps notice their own ties.
    """
    steps: Sequence[int | None] = ()
    if program.has_calls:
        with _collecting() as steps:
            outputs = program(inputs, device, stays)
    else:
        outputs = program(inputs, device, stays)
    if None in steps:
        raise Tie(program, None)
    if outputs is None:
        return None
    moving = 0.0
    for output in outputs[count:]:
        moving += (output if type(output) is np.ndarray else tie_sums([output])).item()
    if (moving or steps) and current_settings().probe:
        nearby = program.nudged(count) if moving else None
        if staying := nearby and nearby(plain(inputs), device):
            moving -= tie_sums(staying).item()
        if (moving or steps) and not (tie := Tie(program, (moving, *steps))).is_harmless():
            raise tie
    return outputs[:count]
