"""Opaque steps: calls that a plan cannot hold. Python makes them, and a tape differentiates them.

A step's result is its fault, and then the floats of what the function returned.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flattape.eager.values.layout import in_order_of
from flattape.eager.values.operands import holds_traced
from flattape.registry import Upcall
from flattape.replay.symbols.forms import FLOAT64, Form, form_of, is_exact
from flattape.tape.interrupts import raise_interrupt_behind

Flat = Callable[[list[Any]], list[Any]]  # from operands to results
vjp: Upcall[Callable[..., Any]] = Upcall("vjp")


class Opaque:
    forward: "Opaque | None" = None

    def __init__(
        self, name: str, function: Flat, operands: list[Form], results: list[Form], is_pure: bool
    ) -> None:
        self.name, self.function, self.is_pure = name, function, is_pure
        self.operands, self.results = operands, results
        self.layouts: dict[int, np.ndarray] = {}  # of the operands that are not in C order

    def run(
        self, arrays: list[np.ndarray], out: np.ndarray, kept: dict[Any, Any], pullback: Any
    ) -> bool:
        """False if the function raised, or gave results of other forms than when it was traced."""
        values = self._values(arrays)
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

    def _values(self, arrays: list[np.ndarray]) -> list[Any]:
        values = [form.of(x.copy()) for form, x in zip(self.operands, arrays, strict=True)]
        for i, template in self.layouts.items():
            values[i] = in_order_of(template, values[i])
        return values

    def linearized(self, values: list[Any], served: Sequence[int]) -> tuple[list[Any], Flat]:
        """The results, and a function from their flat cotangent to those of these operands."""

        def of_served(*moving: Any) -> Any:
            given = dict(zip(served, moving, strict=True))
            results = self.function([given.get(i, value) for i, value in enumerate(values)])
            if list(map(_looser_form, results)) != [_loosened(form) for form in self.results]:
                raise ValueError("The results have changed their forms.")
            # A rule may look for edges from its results, to see which of them are used.
            return [+results[i] for i in smooth], results

        def pull_back(cotangent: Any) -> list[Any]:
            ends = np.cumsum([1, *(form.size for form in self.results)]).tolist()
            return list(
                back([self.results[i].of(cotangent[ends[i] : ends[i + 1]]) for i in smooth])
            )

        smooth = [i for i, form in enumerate(self.results) if form.dtype == FLOAT64]
        _, back, results = vjp.call(of_served, *[values[i] for i in served], has_aux=True)
        return [_as(form, x) for form, x in zip(self.results, results, strict=True)], pull_back

    def pullback(self, is_active: Sequence[bool]) -> "Pullback":
        is_smooth = [form.dtype == FLOAT64 for form in self.operands]
        if self.forward:
            is_smooth[-2] = False
        return Pullback(self, [i for i, x in enumerate(is_smooth) if x and is_active[i]])


class Pullback(Opaque):
    """Its operands are those of the step, then the step's result, and then that one's cotangent."""

    def __init__(self, forward: Opaque, served: list[int]) -> None:
        def again(values: list[Any]) -> list[Any]:
            found = forward.linearized(values[:-2], served)[1](values[-1])
            return [_as(form, x) for form, x in zip(self.results, found, strict=True)]

        whole = Form(np.ndarray, FLOAT64, (1 + sum(form.size for form in forward.results),))
        operands, results = [*forward.operands, whole, whole], [forward.operands[i] for i in served]
        super().__init__(f"pullback of {forward.name}", again, operands, results, forward.is_pure)
        self.forward, self.served, self.layouts = forward, served, forward.layouts

    def run(
        self, arrays: list[np.ndarray], out: np.ndarray, kept: dict[Any, Any], pullback: Any
    ) -> bool:
        """Nothing reads this step's fault, so its errors pass."""
        if arrays[-2][0]:
            return False
        if pullback is not None:
            served = pullback.served
            results, kept[pullback, out.ctypes.data] = self.linearized(self._values(arrays), served)
        elif pull_back := kept.get((self, arrays[-2].ctypes.data)):
            results = pull_back(arrays[-1].copy())
        else:
            results = self.function(self._values(arrays))
        pack(results, out)
        return True


def _loosened(form: Form | None) -> Form | None:
    return form and (form._replace(kind=float) if form.kind is np.float64 else form)


def _looser_form(value: Any) -> Form | None:
    return _loosened(form_of(value))


def _as(form: Form, value: Any) -> Any:
    """A transform gives Python's floats for NumPy's."""
    return value if form_of(value) == form else form.of(np.ravel(value))


def pack(results: list[Any], out: np.ndarray) -> None:
    out[0], start = 0.0, 1
    for result in map(np.asarray, results):
        out[start : start + result.size] = result.ravel()
        start += result.size
