"""Traces the use of random generators. What is drawn is a constant of the trace."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from flattape.introspect.draws import RandomGenerator
from flattape.lifting.substitutes.for_random import FROM_STANDARD, without_size
from flattape.replay.rules.opaque_calls import as_constants, unknown
from flattape.replay.symbols.classify import GENERATORS, is_atom
from flattape.replay.symbols.operands import as_operand, concrete, symbols_in
from flattape.replay.symbols.symbol import Function

if TYPE_CHECKING:
    from flattape.replay.capture.tracing import Tracing


def new_generator(
    tracing: "Tracing", maker: Callable[..., RandomGenerator], /, *args: object, **kwargs: object
) -> object:
    """Make a generator. If it has a seed, all that it draws is constant and can be replayed."""
    seeds = concrete([*args, *kwargs.values()])
    if not all(map(is_atom, seeds)):
        return unknown(maker)
    if not seeds or seeds[0] is None:
        tracing.note_draw(None)
    tracing.own_generators.append(maker(*seeds))
    return tracing.own_generators[-1]


def draw(tracing: "Tracing", method: Any, /, *args: object, **kwargs: object) -> object:
    """Call a generator's method, and note the draw unless the trace has seeded that generator."""
    if method.__name__ in ("shuffle", "spawn") or "out" in kwargs:
        return unknown(method)
    if type(method.__self__) not in GENERATORS:
        return unknown(method)
    is_own = any(method.__self__ is own for own in tracing.own_generators)
    if not is_own or (method.__name__ == "seed" and not any(x is not None for x in args)):
        tracing.note_draw(method.__self__)
    varies = any(not x.is_constant() for x in symbols_in([args, list(kwargs.values())]))
    if varies and method.__name__ in FROM_STANDARD and hasattr(method.__self__, "standard_normal"):
        return _from_standard(tracing, method, args, kwargs)
    drawn = method(*concrete(args), **{name: concrete(x) for name, x in kwargs.items()})
    return as_constants(tracing.trace, drawn)


def _from_standard(tracing: "Tracing", method: Function, args: Any, kwargs: Any) -> object:
    """Trace a draw as a function of its parameters and of a standard draw, as the tape does."""
    name = method.__name__
    args, size = without_size(name, args, kwargs)
    args, size = list(map(as_operand, args)), concrete(size)
    kwargs = {key: as_operand(value) for key, value in kwargs.items()}
    given = [*args, *kwargs.values()]
    shape = np.broadcast_shapes(*map(np.shape, given), () if size is None else size)
    scale = (
        args[-1]
        if len(args) == 2 - (name == "exponential")
        else kwargs.get("scale", kwargs.get("sigma", 1.0))
    )
    floor = (args[0] if args else kwargs.get("low", 0.0)) if name == "uniform" else 0.0
    if np.any(np.less(kwargs.get("high", scale), floor)):
        raise ValueError("the scale is negative")
    if size is not None and shape != np.broadcast_shapes(size):
        raise ValueError("the parameters do not fit the size")

    def standard(*parameters: float) -> object:
        return as_constants(tracing.trace, method(*parameters, size=shape or size))

    return FROM_STANDARD[name](standard, *args, **kwargs)
