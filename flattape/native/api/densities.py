"""Compiles the log-densities. Python's versions say what is wrong with an argument."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.base import BaseContext
from numba.core.extending import _Intrinsic
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, overload

from flattape.errors import ArgumentError
from flattape.native.api.formulas import formula, provide_symbols
from flattape.native.frontend import handle_checks
from flattape.native.frontend.detaching import without_derivative
from flattape.native.frontend.probes import for_outer, may_be_active
from flattape.native.llvm import emitting, faults, markers

if TYPE_CHECKING:
    from flattape.stats.formulas import Density

_in_python: dict[str, Callable[..., object]] = {}


class Invalid(Exception):
    """`Invalid(name, *arguments)` gives the error that Python's version raises for them."""

    def __new__(cls, name: str | BaseException, *arguments: object) -> Any:
        if isinstance(name, BaseException):  # Python 3.11 may make it twice
            return name
        function = _in_python[name]
        try:
            function(**dict(zip(inspect.signature(function).parameters, arguments, strict=True)))
        except Exception as error:
            return error
        return ArgumentError(f"{name}: an argument is out of range: {arguments}.")


def compile_as(
    function: Callable[..., object], choose: Callable[..., Callable[..., object] | None]
) -> None:
    """Let compiled code call a density, by compiling the function that `choose` returns.

    `choose` takes each argument's number of axes, or None for None. It returns None to decline.
    """
    _in_python[function.__name__] = function
    overload(function, strict=False, jit_options={"error_model": "numpy"})(
        _with_signature_of(function, lambda *numba_types: choose(*map(_ndim, numba_types)))
    )


def _ndim(given: object) -> int | None:
    """Return the number of axes of a Numba type or of a default value, or None for None."""
    if given is None or isinstance(given, types.NoneType) or getattr(given, "value", 0) is None:
        return None
    if isinstance(given, types.List | types.ListType | types.BaseTuple):
        return 1 + (_ndim(given[0] if isinstance(given, types.BaseTuple) else given.dtype) or 0)
    return getattr(given, "ndim", 0)


def _parameters(function: Callable[..., object]) -> list[str]:
    """Return a function's parameters as source text. Numba takes keyword-only ones by position."""
    parameters = inspect.signature(function).parameters.values()
    return [x.name if x.default is x.empty else f"{x.name}={x.default!r}" for x in parameters]


def _with_signature_of(
    function: Callable[..., object], call: Callable[..., object]
) -> Callable[..., object]:
    """Wrap `call` in a function with the parameters of `function`, from which Numba binds calls."""
    names = ", ".join(inspect.signature(function).parameters)
    source = f"lambda {', '.join(_parameters(function))}: call({names})"
    return eval(source, {"call": call, "__name__": __name__})


def compile_univariate(function: Callable[..., object], density: "Density") -> None:
    """Let compiled code call a univariate density, which is printed from its formulas."""
    _in_python[function.__name__] = function
    provide_symbols(density.value)
    for target in ("generic", emitting.TARGET):

        def choose(
            *numba_types: object, is_recorded: bool = target == emitting.TARGET
        ) -> Callable[..., float]:
            named = zip(density.parameters, numba_types, strict=True)
            return _summation(
                function, density, [p.name for p, x in named if _ndim(x)], is_recorded
            )

        options = {"error_model": "numpy"}
        overload(function, strict=False, target=target, jit_options=options)(
            _with_signature_of(function, choose)
        )


def _summation(
    function: Callable[..., object], density: "Density", arrays: list[str], is_recorded: bool
) -> Callable[..., float]:
    """Print the loop that sums a density over the parameters in `arrays`, for Numba to compile.

    The value comes from plain numbers, and the declared partials are attached to it. The partials
    of a parameter that is one number are added up first, so it gets one edge.
    """
    names = [parameter.name for parameter in density.parameters]
    scope: dict[str, Any] = {"np": np, "inf": math.inf, "Invalid": Invalid, "__name__": __name__}
    scope |= {x: formula(getattr(density, x), names) for x in ("support", "value", "outside")}
    scope |= {x.__name__: x for x in (may_be_active, without_derivative, with_slope, for_outer)}
    invalid = f"raise Invalid({function.__name__!r}, {', '.join(names)})"
    before, within, after = ["total, rest, is_defined = 0.0, 0.0, True"], [], []
    for name, domain, partial in density.parameters:
        if name in arrays:
            before += [f"all_{name} = np.asarray({name})"]
        else:
            before += [f"all_{name} = one_{name} = number({name})"]
        if domain is not None:
            scope[f"holds_{name}"] = formula(domain, ["x"])
            start = f"for entry in all_{name}.flat:" if name in arrays else f"entry = one_{name};"
            before += [f"{start} is_defined &= holds_{name}((entry,))"]
        if is_recorded and partial is None:
            scope[f"refuse_{name}"] = refusal(f"the count {name} of {function.__name__}")
            before += [f"refuse_{name}(all_{name})"]
        elif is_recorded and partial is not None:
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
    loop += ["if not (is_defined and support(point)):"]
    loop += [f"    rest += outside({numbers}) if is_defined else np.nan", "    continue"]
    loop += [f"total += value({numbers})"]
    nans = [f"undefined(all_{x.name})" for x in density.parameters if x.partial and is_recorded]
    after += [
        f"if np.isnan(without_derivative(total) + rest): return {' + '.join(nans) or 'np.nan'}"
    ]
    after += ["if rest: return -inf"]
    body = [
        *before,
        "for index in np.ndindex(shape):",
        *(f"    {x}" for x in loop + within),
        *after,
    ]
    header = f"def {function.__name__}({', '.join(_parameters(function))}):"
    scope |= {x.__name__: x for x in (number, broadcasts, undefined)}
    exec("\n    ".join([header, *body, "return total"]), scope)
    return scope[function.__name__]


def number(value: float | np.ndarray) -> float:
    """Return a number, or an array without axes, as a float. Only compiled code can call this."""
    raise NotImplementedError


@overload(number, strict=False)
def _number(value: types.Type) -> Callable[[Any], float]:
    is_array = isinstance(value, types.Array)
    return (
        (lambda value: np.float64(value.item())) if is_array else (lambda value: np.float64(value))
    )


def broadcasts(shapes: tuple[tuple[int, ...], ...]) -> bool:
    """Say whether these shapes broadcast together. Only compiled code can call this."""
    raise NotImplementedError


@overload(broadcasts, strict=False)
def _broadcasts(shapes: types.Type) -> Callable[[tuple[tuple[int, ...], ...]], bool]:
    def check(shapes: tuple[tuple[int, ...], ...]) -> bool:
        try:
            np.broadcast_shapes(*shapes)
        except Exception:
            return False
        return True

    return check


def undefined(values: float | np.ndarray) -> float:
    """Return NaN, with the slope NaN in each of the values. Only compiled code can call this."""
    raise NotImplementedError


@overload(undefined, strict=False)
def _undefined(values: types.Type) -> Callable[[Any], float]:
    def of_array(values: np.ndarray) -> float:
        total = np.nan
        for entry in values.flat:
            total = with_slope(total, np.float64(entry), entry * total)
        return total

    if isinstance(values, types.Array):
        return of_array
    return lambda values: with_slope(np.nan, values, np.nan)


@intrinsic
def with_slope(
    typing_context: Context, total: types.Type, operand: types.Type, slope: types.Type
) -> tuple[Signature, Callable[..., Value]]:
    """Give the value of `total`, with `slope` added as its partial in `operand`."""

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        if context.target_name != emitting.TARGET:
            return args[0]
        return emitting.attach(builder, markers.WITH_SLOPE, args[0], args)

    return types.float64(total, operand, slope), emit


def refusal(operation: str) -> _Intrinsic:
    """Return an intrinsic that gives up if its argument holds a handle. Plain code skips it."""

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        if context.target_name == emitting.TARGET:
            reason = faults.no_rule(operation, fix="Keep that argument constant.")
            handle_checks.refuse_active(context, builder, signature.args[0], args[0], reason)
        return context.get_dummy_value()

    return intrinsic(lambda typing_context, value: (types.none(value), emit))
