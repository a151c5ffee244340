"""Log-densities in compiled code. Python's versions of them say what is wrong with an argument."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic, overload

from flattape.errors import ArgumentError
from flattape.native.api.formulas import formula, provide_symbols
from flattape.native.frontend import handle_checks
from flattape.native.frontend.detaching import without_derivative
from flattape.native.frontend.probes import for_outer, may_be_active
from flattape.native.llvm import emitting, faults, markers

_in_python: dict[str, Callable[..., Any]] = {}


class Invalid(Exception):
    """`Invalid(name, *arguments)` gives the error that Python's version raises for them."""

    def __new__(cls, name: Any, *arguments: Any) -> Any:
        if isinstance(name, BaseException):  # Python 3.11 may make it twice
            return name
        function = _in_python[name]
        try:
            function(**dict(zip(inspect.signature(function).parameters, arguments, strict=True)))
        except Exception as error:
            return error
        return ArgumentError(f"{name}: an argument is out of range: {arguments}.")


def compile_as(function: Any, choose: Callable[..., Any]) -> None:
    """`choose` takes the numbers of the arguments' axes, or None for None, and returns the code."""
    _in_python[function.__name__] = function
    overload(function, strict=False, jit_options={"error_model": "numpy"})(
        _with_signature_of(function, lambda *kinds: choose(*map(_ndim, kinds)))
    )


def _ndim(kind: Any) -> int | None:
    if kind is None or isinstance(kind, types.NoneType) or getattr(kind, "value", 0) is None:
        return None
    if isinstance(kind, types.List | types.ListType | types.BaseTuple):
        return 1 + (_ndim(kind[0] if isinstance(kind, types.BaseTuple) else kind.dtype) or 0)
    return getattr(kind, "ndim", 0)


def _parameters(function: Any) -> list[str]:
    """As source text. Numba takes keyword-only parameters by position."""
    parameters = inspect.signature(function).parameters.values()
    return [x.name if x.default is x.empty else f"{x.name}={x.default!r}" for x in parameters]


def _with_signature_of(function: Any, call: Callable[..., Any]) -> Any:
    names = ", ".join(inspect.signature(function).parameters)
    source = f"lambda {', '.join(_parameters(function))}: call({names})"
    return eval(source, {"call": call, "__name__": __name__})


def compile_univariate(function: Any, parameters: Sequence[Any], support: str, value: str) -> None:
    """Each parameter has a name, a constraint with a `test` of `x`, and a partial or None."""
    _in_python[function.__name__] = function
    provide_symbols(value)
    for target in ("generic", emitting.TARGET):

        def choose(*kinds: Any, is_recorded: bool = target == emitting.TARGET) -> Any:
            arrays = [p.name for p, kind in zip(parameters, kinds, strict=True) if _ndim(kind)]
            return _summation(function, parameters, support, value, arrays, is_recorded)

        options = {"error_model": "numpy"}
        overload(function, strict=False, target=target, jit_options=options)(
            _with_signature_of(function, choose)
        )


def _summation(
    function: Any,
    parameters: Sequence[Any],
    support: str,
    value: str,
    arrays: list[str],
    is_recorded: bool,
) -> Any:
    """The value comes from plain numbers, and the declared partials are attached to it.

    The partials of a parameter that is one number are added up first, so it gets one edge.
    """
    names = [parameter.name for parameter in parameters]
    scope = {"np": np, "inf": math.inf, "Invalid": Invalid, "__name__": __name__}
    scope |= {"support": formula(support, names), "value": formula(value, names)}
    scope |= {x.__name__: x for x in (may_be_active, without_derivative, with_slope, for_outer)}
    invalid = f"raise Invalid({function.__name__!r}, {', '.join(names)})"
    before, within, after = ["total = 0.0"], [], []
    for name, constraint, partial in parameters:
        scope[f"holds_{name}"] = formula(constraint.test, ["x"])
        if name in arrays:
            before += [f"all_{name} = np.asarray({name})", f"for entry in all_{name}.flat:"]
            before += [f"    if not holds_{name}((entry,)): {invalid}"]
        else:
            before += [f"all_{name} = one_{name} = number({name})"]
            before += [f"if not holds_{name}((one_{name},)): {invalid}"]
        if is_recorded and partial is None:
            scope[f"refuse_{name}"] = refusal(f"the count {name} of {function.__name__}")
            before += [f"refuse_{name}(all_{name})"]
        elif is_recorded:
            scope[f"slope_{name}"] = formula(partial, names)
            before += [f"active_{name}, sum_{name} = may_be_active(all_{name}), 0.0"]
            if name in arrays:
                step = f"total = with_slope(total, one_{name}, slope_{name}(point))"
            else:
                step = f"sum_{name} += for_outer(slope_{name}(point))"
                after += [f"total = with_slope(total, one_{name}, sum_{name})"]
            within += [f"if active_{name}: {step}"]
    shapes = ", ".join(f"all_{name}.shape" for name in arrays)
    before += [f"if not broadcasts(({shapes},)): {invalid}"] if len(arrays) > 1 else []
    before += [f"shape = np.broadcast_shapes({shapes})" if arrays else "shape = (1,)"]
    before += [f"wide_{name} = np.broadcast_to(all_{name}, shape)" for name in arrays]
    loop = [f"one_{name} = np.float64(wide_{name}[index])" for name in arrays]
    loop += [f"point = ({''.join(f'one_{name}, ' for name in names)})"]
    numbers = "without_derivative(point)" if is_recorded else "point"
    loop += ["if not support(point): return -inf", f"total += value({numbers})"]
    body = [
        *before,
        "for index in np.ndindex(shape):",
        *(f"    {x}" for x in loop + within),
        *after,
    ]
    header = f"def {function.__name__}({', '.join(_parameters(function))}):"
    scope |= {"number": number, "broadcasts": broadcasts}
    exec("\n    ".join([header, *body, "return total"]), scope)
    return scope[function.__name__]


def number(value: Any) -> float:
    """A number, or an array without axes, as a float."""
    raise NotImplementedError


@overload(number, strict=False)
def _number(value: Any) -> Any:
    is_array = isinstance(value, types.Array)
    return (
        (lambda value: np.float64(value.item())) if is_array else (lambda value: np.float64(value))
    )


def broadcasts(shapes: Any) -> bool:
    raise NotImplementedError


@overload(broadcasts, strict=False)
def _broadcasts(shapes: Any) -> Any:
    def check(shapes: Any) -> bool:
        try:
            np.broadcast_shapes(*shapes)
        except Exception:
            return False
        return True

    return check


@intrinsic
def with_slope(typing_context: Any, total: Any, operand: Any, slope: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emitting.attach(builder, markers.WITH_SLOPE, args[0], args)

    return types.float64(total, operand, slope), emit


def refusal(operation: str) -> Any:
    """A function that gives up if its argument holds a handle. It does nothing in plain code."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if context.target_name == emitting.TARGET:
            reason = faults.no_rule(operation, fix="Keep that argument constant.")
            handle_checks.refuse_active(context, builder, signature.args[0], args[0], reason)
        return context.get_dummy_value()

    return intrinsic(lambda typing_context, value: (types.none(value), emit))
