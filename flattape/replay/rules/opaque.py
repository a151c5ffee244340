"""Defines opaque steps, the calls in a plan that Python makes and a tape differentiates.

A step's result is a guard, which is 1 if it failed, and then the floats that the function returned.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flattape.eager.values.layout import in_order_of
from flattape.eager.values.operands import holds_traced
from flattape.eager.values.stand_in import Real, RealArray
from flattape.registry import Upcall
from flattape.replay.graph.graph import Number, PlainValue
from flattape.replay.plans.steps import Kept
from flattape.replay.symbols.forms import FLOAT64, Form, form_of, is_exact
from flattape.tape.interrupts import raise_interrupt_behind

Flat = Callable[[list[Any]], list[Any]]  # from numbers and arrays, plain or traced, to others
vjp: Upcall[Callable[..., Any]] = Upcall("vjp")


class Opaque:
    """A call that a plan makes through Python, with the forms of its operands and results."""

    forward: "Opaque | None" = None  # the step that it differentiates, if it is a `Pullback`
    _watcher: "Pullback | None" = None  # has it recorded, though nothing needs its derivative

    def __init__(
        self, name: str, function: Flat, operands: list[Form], results: list[Form], is_pure: bool
    ) -> None:
        self.name, self.function, self.is_pure = name, function, is_pure
        self.operands, self.results = operands, results
        self.layouts: dict[int, np.ndarray] = {}  # of the operands that are not in C order

    def run(
        self, arrays: list[np.ndarray], out: np.ndarray, kept: Kept, pullback: "Pullback | None"
    ) -> bool:
        """Make the call, fill `out`, and keep what `pullback` will need.

        Return False if the function raises, or gives results of other forms than in the trace.
        """
        values, pullback = self._values(arrays), pullback or self._watcher
        try:
            if pullback is None:
                results = self.function(values)
            else:
                results, kept[pullback, out.ctypes.data] = self.linearized(values, pullback.served)
        except Exception as error:  # the plain call will show it
            raise_interrupt_behind(error)
            return False
        if holds_traced(results):  # a callback has found a value that is on a tape
            return False
        if list(map(form_of, results)) != self.results or not all(map(is_exact, results)):
            return False
        pack(results, out)
        return True

    def _values(self, arrays: list[np.ndarray]) -> list[PlainValue]:
        """Copy the flat operands into the forms and layouts that the function was traced with."""
        values = [form.of(x.copy()) for form, x in zip(self.operands, arrays, strict=True)]
        for i, template in self.layouts.items():
            values[i] = in_order_of(template, values[i])
        return values

    def linearized(
        self, values: Sequence[Real | Number], served: Sequence[int]
    ) -> tuple[list[Real | Number], Callable[[RealArray], list[Real]]]:
        """Return the results, and a map from their flat cotangent to the `served` operands'."""
        # Without those, or a write to an input would count as one to shared memory.
        fixed = [0.0 if i in served else value for i, value in enumerate(values)]

        def of_served(*moving: Real) -> "tuple[list[Real], list[Real | Number]]":
            given = dict(zip(served, moving, strict=True))
            results = self.function([given.get(i, value) for i, value in enumerate(fixed)])
            if list(map(_looser_form, results)) != [_loosened(form) for form in self.results]:
                raise ValueError("The results have changed their forms.")
            # A rule may look for edges from its results, to see which of them are used.
            return [+results[i] for i in smooth], results

        def flat_pullback(cotangent: RealArray) -> list[Real]:
            ends = np.cumsum([1, *(form.size for form in self.results)]).tolist()
            return list(
                back([self.results[i].of(cotangent[ends[i] : ends[i + 1]]) for i in smooth])
            )

        smooth = [i for i, form in enumerate(self.results) if form.dtype == FLOAT64]
        _, back, results = vjp.call(of_served, *[values[i] for i in served], has_aux=True)
        return [_as(form, x) for form, x in zip(self.results, results, strict=True)], flat_pullback

    def recorded(self, is_active: Sequence[bool]) -> "Opaque":
        """Return the step as one that a tape records in its active operands, if it has any."""
        step, pullback = copy.copy(self), self.pullback(is_active)
        step._watcher = pullback if pullback.served else self._watcher
        return step

    def pullback(self, is_active: Sequence[bool]) -> "Pullback":
        """Return the step that gives the adjoints of the active float64 operands."""
        is_smooth = [form.dtype == FLOAT64 for form in self.operands]
        if self.forward:
            is_smooth[-2] = False
        return Pullback(self, [i for i, x in enumerate(is_smooth) if x and is_active[i]])


class Pullback(Opaque):
    """The opaque step that computes the adjoints of another's `served` operands.

    Its operands are those of that step, then the step's result, and then the result's cotangent.
    """

    def __init__(self, forward: Opaque, served: list[int]) -> None:
        def again(values: list[Any]) -> list[Any]:
            found = forward.linearized(values[:-2], served)[1](values[-1])
            return [_as(form, x) for form, x in zip(self.results, found, strict=True)]

        whole = Form(np.ndarray, FLOAT64, (1 + sum(form.size for form in forward.results),))
        operands, results = [*forward.operands, whole, whole], [forward.operands[i] for i in served]
        super().__init__(f"pullback of {forward.name}", again, operands, results, forward.is_pure)
        self.forward, self.served, self.layouts = forward, served, forward.layouts

    def run(
        self, arrays: list[np.ndarray], out: np.ndarray, kept: Kept, pullback: "Pullback | None"
    ) -> bool:
        """Compute the adjoints. Errors are raised, since nothing reads this step's guard."""
        if arrays[-2][0]:
            return False
        if pullback is not None:
            served = pullback.served
            results, kept[pullback, out.ctypes.data] = self.linearized(self._values(arrays), served)
        elif flat_pullback := kept.get((self, arrays[-2].ctypes.data)):
            results = flat_pullback(arrays[-1].copy())
        else:
            results = self.function(self._values(arrays))
        pack(results, out)
        return True


def _loosened(form: Form | None) -> Form | None:
    """Count `np.float64` as `float`, since a transform gives the one for the other."""
    return form and (form._replace(cls=float) if form.cls is np.float64 else form)


def _looser_form(value: object) -> Form | None:
    return _loosened(form_of(value))


def _as(form: Form, value: Real | Number) -> Real | Number:
    """Convert a value back to `form`, since a transform gives Python's floats for NumPy's."""
    return value if form_of(value) == form else form.of(np.ravel(value))


def pack(results: Sequence[Real | Number], out: np.ndarray) -> None:
    """Write a step's result to `out`: a guard of 0, and the floats of `results`."""
    out[0], start = 0.0, 1
    for result in map(np.asarray, results):
        out[start : start + result.size] = result.ravel()
        start += result.size
