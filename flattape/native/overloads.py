"""Public functions that also work inside `@njit` code."""

from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.extending import intrinsic, overload

from flattape.native import marks


@intrinsic
def _without_derivative(typing_context: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return marks.detached(context, builder, value, args[0])

    return (value(value), emit) if _is_numeric(value) else None


def _is_numeric(kind: Any) -> bool:
    if isinstance(kind, types.BaseTuple):
        return all(map(_is_numeric, kind))
    return isinstance(kind.dtype if isinstance(kind, types.Array) else kind, types.Number)


def compile_as_stop_gradient(function: Callable[[Any], Any]) -> None:
    @overload(function)
    def implementation(x):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        return lambda x: _without_derivative(x)
