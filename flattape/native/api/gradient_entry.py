"""Calling a compiled gradient from Python, which costs little more than any `@njit` call."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock

from flattape.native.api.gradient import GradientSpec, emit_gradient
from flattape.native.api.gradient_type import GradientType
from flattape.native.calls import call
from flattape.native.calls.intercept import TRACED
from flattape.native.llvm.convention import forwarder
from flattape.native.runtime import inputs, slots
from flattape.native.twins import entry_points
from flattape.native.twins.globals_audit import Audit
from flattape.native.twins.twin import Twin, twins_of

_FIRST = GradientSpec((0,), is_single=True, has_aux=False, with_value=False)


class GradientEntryPoints(dict[int, entry_points.EntryPoints]):
    """By the number of arguments. They raise `Declined` for calls that they cannot serve.

    They hold for as long as `twins.overloads` are the function's. Then call `refresh`.
    """

    def __init__(self, function: Any, wanted: Callable[[int], GradientSpec]) -> None:
        self._function, self._wanted = function, wanted
        self.refresh()

    def refresh(self) -> None:
        twins = twins_of(self._function)
        if twins is not getattr(self, "twins", None):
            self.clear()
        self.twins = twins

    def __missing__(self, count: int) -> entry_points.EntryPoints:
        wanted = self._wanted(count)
        key = wanted, count  # a new `grad(f)` finds the doors of the last
        if key not in self.twins.doors:
            call.check_signatures(self._function, wanted.positions)
            call.check_count(self._function, count)
            self.twins.doors[key] = entry_points.EntryPoints(
                count, partial(_find, self.twins, wanted)
            )
        return self.setdefault(count, self.twins.doors[key])


class ProductEntryPoints(GradientEntryPoints):
    """For `hvp`. They take the arguments and a flat vector, and return the product and the value.

    The product is the compiled gradient of a compiled slope.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function, lambda count: _FIRST)

    def __missing__(self, count: int) -> entry_points.EntryPoints:
        call.check_signatures(self._function, _FIRST.positions)
        call.check_count(self._function, count - 1)
        doors = entry_points.EntryPoints(count, partial(_find_product, self.twins))
        return self.setdefault(
            count, self.twins.doors.setdefault((ProductEntryPoints, count), doors)
        )


class Declined(Exception):
    """Nothing has run."""


def _is_dense_float64(leaf: Any) -> bool:
    is_dense = isinstance(leaf, types.Array) and leaf.layout != "A" and leaf.aligned
    return (leaf.dtype if is_dense else leaf) == types.float64


def _is_typed(kind: Any) -> bool:
    return not {types.pyobject, TRACED} & set(inputs.leaves_of(kind))


def _served_twin(twins: Any, wanted: GradientSpec, kinds: Any, args: Any) -> Twin:
    leaves = [leaf for i in wanted.positions for leaf in inputs.leaves_of(kinds[i])]
    if not (all(map(_is_dense_float64, leaves)) and all(map(_is_typed, kinds))):
        raise Declined
    twin = twins.get(kinds, (slots.INDEX_BYTES,), args)
    if not wanted.accepts(twin.return_type):
        raise Declined
    return twin


def _find(
    twins: Any, wanted: GradientSpec, doors: entry_points.EntryPoints, kinds: Any, args: Any
) -> Any:
    twin = _served_twin(twins, wanted, kinds, args)
    if not twin.is_audited:
        return partial(_audited, twin, wanted)
    if twin.kinds == kinds:  # not so with literals, which the dispatcher cannot tell apart
        doors.add(kinds, _door(twin, wanted))
    return _door(twin, wanted)


def _door(twin: Twin, wanted: GradientSpec) -> Any:
    if wanted not in twin.doors:
        signature = wanted.result_type(twin.kinds, twin.return_type)(*twin.kinds)
        emit = partial(emit_gradient, wanted, twin, entry_points.TWIN, twin.kinds)
        twin.doors[wanted] = entry_points.make_entry_point(
            signature, emit, twin.sources, wanted, twin.address
        )
    return twin.doors[wanted]


def _audited(twin: Twin, wanted: GradientSpec, *args: Any) -> Any:
    def run(needs_value: bool) -> tuple[Any, Any]:
        if not needs_value:
            return _door(twin, wanted)(*args), None
        head, gradient = _door(twin, wanted._replace(with_value=True))(*args)
        value, aux = head if wanted.has_aux else (head, None)
        return wanted._replace(is_single=True).arranged(value, aux, [gradient], tuple), head

    return Audit(twin).call(args, run)


@global_compiler_lock  # a second thread must not replace the slope: its twins hold it weakly
def _find_product(twins: Any, doors: entry_points.EntryPoints, kinds: Any, args: Any) -> Any:
    twin = _served_twin(twins, _FIRST, kinds[:-1], args[:-1])
    if twin.kinds != kinds[:-1]:
        raise Declined
    if ProductEntryPoints not in twin.doors:
        wanted = _FIRST._replace(is_slope=True)
        kind = GradientType(types.Dispatcher(twin.function()), wanted[1:], lambda *_: wanted)
        slope = forwarder(kind.stand_in, len(kinds))
        slope.__name__ = twin.name
        twin.doors[ProductEntryPoints] = njit(slope)
    outer = twins_of(twin.doors[ProductEntryPoints]).get(kinds, (slots.INDEX_BYTES,))
    product = _door(outer, _FIRST._replace(has_aux=True))
    if not twin.is_audited:
        return partial(_audited_product, twin, product)
    doors.add(kinds, product)
    return product


def _audited_product(twin: Twin, product: Any, *args: Any) -> Any:
    def run(needs_value: bool) -> tuple[Any, Any]:
        result = product(*args)
        return result, result[1]

    return Audit(twin).call(args[:-1], run)
