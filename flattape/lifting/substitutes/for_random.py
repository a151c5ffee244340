"""Writes random numbers as functions of their parameters and of draws that have no derivative.

A gamma draw and its relatives get the slopes of their quantiles. A discrete draw, and any other
from a rejection sampler, refuses a traced parameter.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from random import Random
from types import FunctionType, MethodDescriptorType
from typing import Any, TypeVar

import numpy as np

from flattape.eager.values.operands import (
    SEQUENCES,
    as_real,
    open_operand,
    plain,
    traced_within,
    with_value,
)
from flattape.eager.values.stand_in import ArrayOperand, Real, RealArray
from flattape.eager.values.traced import Traced
from flattape.introspect.search import LEAVES
from flattape.lifting.bytecode.lifted import lifted_of
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks.calls import (
    BY_CALLABLE,
    BY_TYPE,
    by_private_names,
    on_traced_views,
    rule_if_traced,
    when_traced,
)
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.items import iterable
from flattape.lifting.hooks.views import carries_traced, traced_views
from flattape.lifting.substitutes.for_methods import BY_OWNER, BoundMethod
from flattape.native.runtime.draw_slopes import FIX, KAPPA, PARAMETER, TWICE
from flattape.ops.op import PlainReal
from flattape.tape.recording import Recording
from flattape_kernels.cpu import draws

NumPyGenerator = np.random.Generator | np.random.RandomState
Argument = TypeVar("Argument")


def _shifted_and_scaled(
    draw: Callable[[float, float], Real], loc: Real = 0.0, scale: Real = 1.0
) -> Real:
    return loc + scale * draw(0.0, 1.0)


# Each takes a function that draws with fixed parameters, and then the distribution's own.
FROM_STANDARD: dict[str, Callable[..., Real]] = {
    "lognormal": lambda draw, mean=0.0, sigma=1.0: np.exp(mean + sigma * np.log(draw(0.0, 1.0))),
    "uniform": lambda draw, low=0.0, high=1.0: low + (high - low) * draw(0.0, 1.0),
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), _shifted_and_scaled),
    "exponential": lambda draw, scale=1.0: scale * draw(1.0),
}


def _shuffle(generator: NumPyGenerator, x: RealArray, axis: int = 0) -> None:
    """Shuffle `x` in place. NumPy would take a traced matrix for a list, and repeat its rows."""
    order = np.arange(np.shape(x)[axis])
    generator.shuffle(order)
    x[...] = np.take(x, order, axis)


def _permutation(generator: NumPyGenerator, x: ArrayOperand, axis: int = 0) -> RealArray:
    return np.take(as_real(x), generator.permutation(np.shape(as_real(x))[axis]), axis)


def without_size(
    name: str, args: tuple[Argument, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Argument, ...], Any]:
    """Return a distribution's positional parameters, and its size, which leaves `kwargs`."""
    count = 1 if name == "exponential" else 2
    return args[:count], kwargs.pop("size", args[count] if len(args) > count else None)


def _draw(method: Callee, generator: NumPyGenerator, /, *args: object, **kwargs: object) -> Real:
    name = method.__name__
    args, size = without_size(name, args, kwargs)
    args, kwargs = tuple(map(as_real, args)), {k: as_real(x) for k, x in kwargs.items()}
    values = {key: plain(x) for key, x in kwargs.items()}
    # Another generator checks the parameters, and tells the shape.
    shape = np.shape(getattr(np.random.default_rng(0), name)(*plain(args), **values, size=size))
    draw = partial(getattr(generator, name), size=shape or size)
    return FROM_STANDARD[name](draw, *args, **kwargs)


def refuse_active(what: str, *parameters: object) -> None:
    """Raise if a parameter of a draw is active, naming it as `what`."""
    for traced in traced_within(traced_views(parameters)):
        if traced.is_active():
            traced.lack_rule(what, FIX)


def _slopes(kind: float, draw: PlainReal, p: PlainReal, q: PlainReal) -> PlainReal:
    if not np.ndim(draw):
        return draws.slope(kind, float(draw), float(p), float(q))
    out = np.empty(np.shape(draw))
    draws.slopes(
        kind, *(np.broadcast_to(x, out.shape).flatten() for x in (draw, p, q)), out.ravel()
    )
    return out


def _levels(value: Real) -> Iterator[Recording]:
    """Yield the recordings on which `value` is active."""
    while isinstance(value, Traced):
        value.recording.flush()
        opened = open_operand(value.recording, value)
        if opened.nodes().any():
            yield value.recording
        value = opened.value


def _moving_as(linear: Real, draw: Any) -> Real:
    """Give `draw` the slopes of `linear`, which has none of its second derivatives."""
    if len(list(_levels(linear))) > 1:
        refuse_active(TWICE, linear)
    return with_value(linear, draw)


@np.errstate(all="ignore")
def _with_slopes(kinds: tuple[float, ...], draw: PlainReal, *shapes: object) -> Real:
    """Give a plain `draw` a slope of the matching kind in each of its traced shapes."""
    reals = list(map(as_real, shapes))
    p, q = plain(reals[0]), plain(reals[-1])
    pairs = [(kind, x) for kind, x in zip(kinds, reals, strict=True) if isinstance(x, Traced)]
    return _moving_as(sum(x * _slopes(kind, draw, p, q) for kind, x in pairs), draw)


# The names of a distribution's shapes, and the kinds of its slopes in them.
_SHAPED = {
    "standard_gamma": (["shape"], (draws.GAMMA,)),
    "chisquare": (["df"], (draws.CHI_SQUARE,)),
    "standard_t": (["df"], (draws.STUDENT,)),
    "beta": (["a", "b"], draws.BETA),
    "f": (["dfnum", "dfden"], draws.F),
}


def _shaped(method: Callee, generator: NumPyGenerator, /, *args: object, **kwargs: object) -> Any:
    names, kinds = _SHAPED[method.__name__]
    options = [*args[len(names) + 1 :], *(kwargs[x] for x in kwargs.keys() - {*names, "size"})]
    if not all(x is None or x is np.float64 or x is float for x in options):  # out, or float32
        return handle_checked(method, (*args, *kwargs.values()))(generator, *args, **kwargs)
    draw = method(generator, *plain(args), **{name: plain(x) for name, x in kwargs.items()})
    shapes = [*args[: len(names)], *(kwargs[name] for name in names[len(args) :])]
    return _with_slopes(kinds, draw, *shapes)


def _gamma(
    generator: NumPyGenerator, shape: object, scale: object = 1.0, size: Any = None
) -> Real | PlainReal:
    shape, scale = as_real(shape), as_real(scale)
    # Another generator checks the parameters, and tells the size.
    size = np.shape(np.random.default_rng(0).gamma(plain(shape), plain(scale), size)) or size
    return _with_slopes((draws.GAMMA,), generator.standard_gamma(plain(shape), size), shape) * scale


def _dirichlet(generator: NumPyGenerator, alpha: ArrayOperand, size: Any = None) -> Real:
    """Draw shares. As its alpha moves, each moves as a beta draw and the others in proportion."""
    alpha = as_real(alpha)
    draw = generator.dirichlet(values := plain(alpha), size)
    others = np.cumsum(np.r_[0.0, values[:-1]]) + np.cumsum(np.r_[0.0, values[:0:-1]])[::-1]
    with np.errstate(all="ignore"):
        gains = alpha * _slopes(draws.SHARE, draw, values, others)
        return _moving_as(gains - draw * np.sum(gains, axis=-1, keepdims=True), draw)


def _choice(
    generator: Any, a: Any, size: Any = None, replace: bool = True, p: object = None, **options: Any
) -> object:
    refuse_active(PARAMETER.format("choice"), p)
    if not carries_traced([a]):
        return generator.choice(a, size, replace, plain(p), **options)
    a, axis = as_real(a), options.get("axis", 0)
    return np.take(a, generator.choice(a.shape[axis], size, replace, plain(p), **options), axis)


def _refusing(method: Callee, generator: NumPyGenerator, /, *args: object, **kwargs: object) -> Any:
    given = (*args, *kwargs.values())
    refuse_active(PARAMETER.format(method.__name__), *given)
    return handle_checked(method, given)(generator, *args, **kwargs)


_OTHERS: dict[str, Callee] = {
    "gamma": _gamma,
    "dirichlet": _dirichlet,
    "choice": _choice,
    "permutation": _permutation,
}
_REFUSED = {
    *("binomial", "geometric", "logseries", "multinomial", "negative_binomial", "poisson", "zipf"),
    *("noncentral_chisquare", "noncentral_f", "vonmises", "wald"),
}


def _for_unbound(method: Callee, args: Arguments) -> Callee:
    if args and type(args[0]) in _GENERATORS:
        if LEAVES.issuperset(map(type, args)):
            return method
        if not carries_traced(args):
            return handle_checked(method, args)
        if method.__name__ in FROM_STANDARD:
            return partial(on_traced_views, partial(_draw, method))
        if method.__name__ in _SHAPED:
            return partial(on_traced_views, partial(_shaped, method))
        if method.__name__ in _OTHERS:
            return partial(on_traced_views, _OTHERS[method.__name__])
        if method.__name__ in _REFUSED:
            return partial(_refusing, method)
        if method.__name__ == "shuffle":
            is_list = isinstance(args[1], SEQUENCES)
            return method if is_list else partial(on_traced_views, _shuffle)
    return handle_checked(method, args)


def _for_bound(method: BoundMethod[NumPyGenerator], args: Arguments) -> Callee:
    if LEAVES.issuperset(map(type, args)):
        return method
    unbound = getattr(type(method.__self__), method.__name__)
    chosen = _for_unbound(unbound, (method.__self__, *args))
    return method if chosen is unbound else partial(chosen, method.__self__)


# Cython makes either sort of method, depending on its version.
_GENERATORS = (np.random.Generator, np.random.RandomState)
if type(np.random.Generator.normal) is not MethodDescriptorType:
    BY_TYPE[type(np.random.Generator.normal)] = _for_unbound
BY_OWNER.enter(_GENERATORS, _for_bound)


@when_traced(Random.gammavariate)
def _gammavariate(self: Random, alpha: Any, beta: Any) -> Real:
    draw = Random.gammavariate(self, plain(alpha), plain(beta))
    return with_value(_with_slopes((draws.GAMMA,), draw / plain(beta), alpha) * beta, draw)


@when_traced(Random.betavariate)
def _betavariate(self: Random, alpha: Any, beta: Any) -> Real:
    draw = Random.betavariate(self, plain(alpha), plain(beta))
    return _with_slopes(draws.BETA, draw, alpha, beta)


# Methods of `Random` in Python: what an error calls the parameters that must be passive,
# and their names.
_PASSIVE_PARAMETERS = {
    "choices": ("the weights of random.choices", ["weights", "cum_weights"]),
    "vonmisesvariate": (KAPPA, ["kappa"]),
    "binomialvariate": (PARAMETER.format("binomial"), ["p"]),
}


def _with_passive(method: FunctionType, /, *args: object, **kwargs: object) -> object:
    """Call a method of `Random` whose second parameter, by any of its names, must be passive."""
    what, names = _PASSIVE_PARAMETERS[method.__name__]

    def checked(parameter: object) -> object:
        if isinstance(parameter, Iterable) and not isinstance(parameter, float | np.ndarray):
            parameter = list(iterable(parameter))
        refuse_active(what, parameter)
        return parameter

    args = (*args[:2], *map(checked, args[2:]))
    kwargs = {name: checked(x) if name in names else x for name, x in kwargs.items()}
    return _as_usual(method, *args, **kwargs)


def _as_usual(function: FunctionType, /, *args: object, **kwargs: object) -> object:
    """Call a library's function as if it had no substitute."""
    chosen = rule_if_traced(lifted_of(function) or function, function, (*args, *kwargs.values()))
    return chosen(*args, **kwargs)


BY_CALLABLE.enter(
    [getattr(Random, name) for name in _PASSIVE_PARAMETERS if hasattr(Random, name)],
    lambda method, args: partial(_with_passive, method),
)


def _with_passive_shapes(
    rvs: FunctionType, self: Any, /, *args: object, **kwargs: object
) -> object:
    named = [kwargs.get(name.strip()) for name in (self.shapes or "").split(",")]
    refuse_active(PARAMETER.format(self.name), *args[: self.numargs], *named)
    return _as_usual(rvs, self, *args, **kwargs)


def _for_rvs(rvs: FunctionType, args: Arguments) -> Callee | None:
    """Choose for a distribution of SciPy's, which may be discrete or be drawn by rejection."""
    classes = {cls.__name__ for cls in type(args[0]).__mro__}
    has_slopes = classes.isdisjoint({"rv_discrete", "argus_gen", "geninvgauss_gen"})
    return None if has_slopes else partial(_with_passive_shapes, rvs)


by_private_names("scipy.stats._distn_infrastructure", _for_rvs, "rv_generic.rvs")
