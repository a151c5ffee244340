"""Calls a compiled gradient from Python, which costs little more than any `@njit` call."""

from collections.abc import Callable
from functools import partial

from numba import njit
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from flattape.native.api.gradient import Declined, GradientSpec, emit_gradient
from flattape.native.api.gradient_type import GradientType
from flattape.native.calls import call
from flattape.native.calls.intercept import TRACED
from flattape.native.llvm.convention import forwarder
from flattape.native.runtime import inputs, slots
from flattape.native.twins.entry_points import TWIN, EntryPoint, EntryPoints, make_entry_point
from flattape.native.twins.globals_audit import audit
from flattape.native.twins.twin import Twin, Twins, twins_of

# Only Python can save these before a call, and put them back after a probe.
_KEPT_BY_PYTHON = (types.List, types.Set, types.NumPyRandomGeneratorType)
_FIRST = GradientSpec((0,), is_single=True, has_aux=False, with_value=False)


class GradientEntryPoints(dict[int, EntryPoints]):
    """Maps a number of arguments to the entry points of a function's compiled gradient.

    An entry point raises `Declined` for a call that it cannot serve. All hold for as long as
    `twins.overloads` are the function's; after that, call `refresh`.
    """

    def __init__(self, function: CPUDispatcher, spec_for: Callable[[int], GradientSpec]) -> None:
        self._function, self._spec_for = function, spec_for
        self.refresh()

    def refresh(self) -> None:
        """Drop the entry points if the function's twins have been replaced."""
        twins = twins_of(self._function)
        if twins is not getattr(self, "twins", None):
            self.clear()
        self.twins = twins

    def __missing__(self, count: int) -> EntryPoints:
        spec = self._spec_for(count)
        key = spec, count  # a new `grad(f)` finds the entry points of the last
        if key not in self.twins.entry_points:
            call.check_signatures(self._function, spec.positions)
            call.check_count(self._function, count)
            self.twins.entry_points[key] = EntryPoints(count, partial(_find, self.twins, spec))
        return self.setdefault(count, self.twins.entry_points[key])


class ProductEntryPoints(GradientEntryPoints):
    """Maps a number of arguments to the entry points of a compiled `hvp`.

    An entry point takes the arguments and a flat vector, and returns the product and the value. The
    product is the compiled gradient of a compiled slope.
    """

    def __init__(self, function: CPUDispatcher) -> None:
        super().__init__(function, lambda count: _FIRST)

    def __missing__(self, count: int) -> EntryPoints:
        call.check_signatures(self._function, _FIRST.positions)
        call.check_count(self._function, count - 1)
        entry_points = EntryPoints(count, partial(_find_product, self.twins))
        return self.setdefault(
            count, self.twins.entry_points.setdefault((ProductEntryPoints, count), entry_points)
        )


def _is_dense_float64(leaf: types.Type) -> bool:
    is_dense = isinstance(leaf, types.Array) and leaf.layout != "A" and leaf.aligned
    return (leaf.dtype if is_dense else leaf) == types.float64


def _is_typed(numba_type: types.Type) -> bool:
    """Say whether Numba could type all the leaves of an argument, and none of them is traced."""
    return not {types.pyobject, TRACED} & set(inputs.leaves_of(numba_type))


def _served_twin(
    twins: Twins, spec: GradientSpec, numba_types: tuple[types.Type, ...], args: tuple[object, ...]
) -> Twin:
    """Return the twin for a compiled gradient with these arguments, or raise `Declined`."""
    leaves = [leaf for i in spec.positions for leaf in inputs.leaves_of(numba_types[i])]
    if not (all(map(_is_dense_float64, leaves)) and all(map(_is_typed, numba_types))):
        raise Declined
    if any(isinstance(x, _KEPT_BY_PYTHON) for each in numba_types for x in inputs.leaves_of(each)):
        raise Declined
    twin = twins.get(numba_types, (slots.INDEX_BYTES,), args)
    if not spec.accepts(twin.return_type):
        raise Declined
    return twin


def _find(
    twins: Twins,
    spec: GradientSpec,
    entry_points: EntryPoints,
    numba_types: tuple[types.Type, ...],
    args: tuple[object, ...],
) -> EntryPoint:
    """Return the gradient's entry point for new types, and add it to `entry_points`."""
    twin = _served_twin(twins, spec, numba_types, args)
    entry = _entry_point(twin, spec)
    audit(twin)
    if twin.numba_types == numba_types:  # the dispatcher cannot tell literals apart
        entry_points.add(numba_types, entry)
    return entry


def _entry_point(twin: Twin, spec: GradientSpec) -> EntryPoint:
    if spec not in twin.entry_points:
        signature = spec.result_type(twin.numba_types, twin.return_type)(*twin.numba_types)
        emit = partial(emit_gradient, spec, twin, TWIN, twin.numba_types)
        twin.entry_points[spec] = make_entry_point(
            signature, emit, twin.sources, spec, twin.address
        )
        twin.identity()  # an entry point from the disk cache has it too
    return twin.entry_points[spec]


@global_compiler_lock  # a second thread must not replace the slope: its twins hold it weakly
def _find_product(
    twins: Twins,
    entry_points: EntryPoints,
    numba_types: tuple[types.Type, ...],
    args: tuple[object, ...],
) -> EntryPoint:
    """Return the entry point of `hvp` for new types, and add it to `entry_points`."""
    twin = _served_twin(twins, _FIRST, numba_types[:-1], args[:-1])
    if twin.numba_types != numba_types[:-1]:
        raise Declined
    if ProductEntryPoints not in twin.entry_points:
        spec = _FIRST._replace(is_slope=True)
        slope_type = GradientType(types.Dispatcher(twin.function()), spec[1:], lambda *_: spec)
        slope = forwarder(slope_type.instance, len(numba_types))
        slope.__name__ = twin.name
        twin.entry_points[ProductEntryPoints] = njit(slope)
    outer = twins_of(twin.entry_points[ProductEntryPoints]).get(numba_types, (slots.INDEX_BYTES,))
    is_pure = not (twin.written or twin.effects)
    product = _entry_point(outer, _FIRST._replace(has_aux=True, may_decline=is_pure))
    audit(twin)
    audit(outer, loads_caches=False)  # it has read the globals again, perhaps much later
    entry_points.add(numba_types, product)
    return product
