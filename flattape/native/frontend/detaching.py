"""Copies without derivatives in compiled code: for `stop_gradient`, `print` and exceptions."""

from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.extending import intrinsic, overload

from flattape.native.llvm import emitting
from flattape.native.runtime import word_locations


def can_detach(kind: Any) -> bool:
    if not word_locations.holds_doubles(kind) or isinstance(kind, types.Number | types.Array):
        return True
    is_copied = types.BaseTuple | types.Optional | types.List | types.ListType | types.DictType
    return isinstance(kind, is_copied) and all(map(can_detach, word_locations.parts_of(kind)))


def detached(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """A new reference to `value` without derivatives. What is mutable is copied, on any target."""

    def on_word(builder: Any, address: Any, state: Any) -> None:
        address = builder.bitcast(address, emitting.DOUBLE.as_pointer())
        builder.store(emitting.detach(builder, builder.load(address, align=1)), address, align=1)

    if not (word_locations.holds_doubles(kind) and can_detach(kind)):
        context.nrt.incref(builder, kind, value)
        return value
    if isinstance(kind, types.BaseTuple):
        for i, part in enumerate(kind):
            member = detached(context, builder, part, builder.extract_value(value, i))
            value = builder.insert_value(value, member, i)
        return value
    if isinstance(kind, types.Array):
        copied = kind.copy(layout="F" if kind.layout == "F" else "C", readonly=False)
        copy = (lambda a: a.T.copy().T) if kind.layout == "F" else (lambda a: a.copy())
        kind, value = copied, context.compile_internal(builder, copy, copied(kind), [value])
    elif not isinstance(kind, types.Number):
        return context.compile_internal(builder, _copier(kind), kind(kind), [value])
    if context.target_name != emitting.TARGET:
        return value
    return word_locations.Walk(context, on_word).value(builder, kind, value)


@intrinsic
def without_derivative(typing_context: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return detached(context, builder, value, args[0])

    return (value(value), emit) if can_detach(value) else None


@intrinsic
def _content(typing_context: Any, optional: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return detached(context, builder, optional.type, builder.extract_value(args[0], 0))

    return optional.type(optional), emit


def _of_optional(value: Any) -> Any:
    return None if value is None else _content(value)


def _of_list(items: Any) -> Any:
    copy = items.copy()
    for i in range(len(items)):
        copy[i] = without_derivative(items[i])
    return copy


def _of_dict(table: Any) -> Any:
    copy = table.copy()
    for key, item in table.items():
        copy[key] = without_derivative(item)
    return copy


def _copier(kind: Any) -> Callable[[Any], Any]:
    if isinstance(kind, types.Optional):
        return _of_optional
    return _of_dict if isinstance(kind, types.DictType) else _of_list


def compile_as_stop_gradient(function: Callable[[Any], Any]) -> None:
    @overload(function)
    def implementation(x):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        return lambda x: without_derivative(x)
