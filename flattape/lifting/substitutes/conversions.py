"""Stands in for the functions that make arrays, which NumPy never hands to a traced argument."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.values.array import Array, wrap
from flattape.eager.values.labelled import Labelled
from flattape.eager.values.operands import (
    as_real,
    innermost,
    plain,
    shape_of,
    traced_within,
    words_within,
)
from flattape.eager.values.stand_in import RealArray, RealScalar
from flattape.eager.values.traced import Traced
from flattape.eager.values.var import scalar_from_word
from flattape.introspect.search import are_plain_data
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks.calls import (
    BY_CALLABLE,
    always,
    call,
    on_traced_views,
    python_method,
    when_traced,
)
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.items import get_item, iterable
from flattape.lifting.hooks.views import carries_traced, is_plain_array, traced_view
from flattape.lifting.substitutes.for_builtins import as_float
from flattape.lifting.substitutes.for_numpy import for_objects
from flattape.tape.recording import Recording

__tracebackhide__ = True


def _convert(function: Callable[..., np.ndarray], /, *args: Any, **kwargs: Any) -> RealArray:
    """Call `np.array` or one of its kin on the words of a source that may hold traced values."""
    if not args:
        args = (kwargs.pop("object" if "object" in kwargs else "a"),)
    source, dtype, rest = args[0], args[1] if len(args) > 1 else kwargs.pop("dtype", None), args[2:]
    kwargs.pop("like", None)
    recording = innermost(traced_within([source]))
    if recording is None:
        return function(source, dtype, *rest, **kwargs)
    target = np.dtype(dtype)  # None gives float64
    if type(source) is Array and target == np.float64 and not (rest or kwargs):
        if function is np.asarray or function is np.asanyarray:
            return source
        if function is np.array:
            return source.copy("K")
    words = words_within(source)
    result = function(words, object if target.kind == "O" else None, *rest, **kwargs)
    if result.dtype.kind == "O":
        result = _revived(recording, result)
        return result if dtype is None or target.kind == "O" else result.astype(target)
    # Only an array is its own conversion: a Series would go on indexing by its labels.
    is_same = result is words and type(source) is Array
    traced: Any = source if is_same else as_real(Array(recording, result))
    if result.dtype != np.float64:
        next(traced_within([source])).lack_rule(f"an array of {result.dtype}", "Keep it real.")
    if target.kind in "iu" and traced.is_active():
        traced.lose(
            f"A traced value cannot be stored as {target}.",
            "Keep it in float64. To round on purpose, use int(x) or x.astype(int).",
        )
    return traced if target == np.float64 else np.asarray(traced.astype(target))


def _revived(recording: Recording, objects: np.ndarray) -> np.ndarray:
    """Put traced values in place of the words in an array of objects, and return it."""
    for index, item in np.ndenumerate(objects):
        if isinstance(item, float) and item != item:
            objects[index] = scalar_from_word(recording, item)
        elif is_plain_array(item) and item.dtype == np.float64:
            objects[index] = wrap(recording, item)
        elif type(item) is list:
            objects[index] = list(_revived(recording, np.fromiter(item, object, len(item))))
    return objects


def _for_conversion(function: Callee, args: Arguments) -> Callee:
    if carries_traced(args):
        return partial(on_traced_views, partial(_convert, function))
    return function if are_plain_data(args) else for_objects(function, args)


for _function in (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray):
    BY_CALLABLE[_function] = _for_conversion


always(Traced.__array__, Array.__array__, Labelled.__array__)(partial(call, np.asarray))


@always(np.float64)
def _float64(value: object = 0.0, /) -> object:
    if python_method(type(value), "__float__"):
        value = as_float(value)
    if not carries_traced([value]):
        return handle_checked(np.float64, (value,))(value)
    array = call(np.asarray, value, np.float64)
    return array if array.ndim else get_item(array, ())


@always(np.fromiter)
def _fromiter(
    iter: Iterable[object], dtype: DTypeLike, count: int = -1, **kwargs: object
) -> RealArray:
    items = np.fromiter(map(_snapshot, iterable(iter)), object, count).tolist()
    if np.dtype(dtype).kind == "O" or not carries_traced(items):
        return np.fromiter(items, dtype, count)
    return call(np.array, items, np.dtype(dtype).base)


def _snapshot(item: object) -> object:
    """Copy an item that is an array, since the iterator may yield the same buffer again."""
    return traced_view(item).copy() if isinstance(item, np.ndarray) else item


@when_traced(np.arange)
def _arange(*args: Any, **kwargs: Any) -> RealArray:
    values = np.arange(*plain(args), **{name: plain(x) for name, x in kwargs.items()})
    bounds = list(args[:3]) if len(args) > 1 or "stop" in kwargs else [0.0, *args]
    start = kwargs.get("start", bounds[0] if bounds else 0.0)
    step = bounds[2] if len(bounds) > 2 else kwargs.get("step", 1.0)
    if values.dtype.kind != "f":
        return values
    step = 1.0 if step is None else step
    offsets = (start - plain(start)) + (step - plain(step)) * np.arange(len(values))
    return np.add(values, offsets, dtype=values.dtype)  # the offsets are zeros with derivatives


def _with_like(
    function: Callable[..., np.ndarray], /, *args: object, like: object = None, **kwargs: object
) -> np.ndarray:
    """Call a maker of arrays without its `like`, so that the result is a plain array."""
    return handle_checked(function, args)(*args, **kwargs)


for _maker in (np.zeros, np.empty):
    when_traced(_maker)(partial(_with_like, _maker))


class _Broadcast:
    """A substitute for `np.broadcast` that takes traced operands."""

    def __init__(self, *operands: ArrayLike) -> None:
        self._operands = [as_real(operand) for operand in operands]
        self.shape = np.broadcast_shapes(*map(shape_of, self._operands))
        self.ndim = self.nd = len(self.shape)
        self.size, self.numiter = int(np.prod(self.shape)), len(operands)

    def __iter__(self) -> Iterator[tuple[RealScalar, ...]]:
        return zip(*[np.broadcast_to(x, self.shape).flat for x in self._operands], strict=True)


when_traced(np.broadcast)(_Broadcast)


@when_traced(np.lib.stride_tricks.as_strided)
def _as_strided(x: Any, *args: Any, **kwargs: Any) -> Array:
    x = np.reshape(as_real(x), np.shape(x)) if type(x) is not Array else x
    return Array(x.recording, np.lib.stride_tricks.as_strided(x.words, *args, **kwargs))
