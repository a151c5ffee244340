"""Sums a univariate density and its partials over broadcast arguments.

The data is taken a slab at a time, so that temporaries stay small and in the cache.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.rules.elementwise import TRACED_ROWS, require_passive
from flattape.eager.values.announcements import announcing
from flattape.eager.values.nan_checks import outside_support
from flattape.eager.values.operands import innermost, plain, shape_of
from flattape.eager.values.stand_in import Real, Shape
from flattape.ops.call_printer import as_function
from flattape.ops.op import PlainReal, parse
from flattape.ops.python_printer import NUMPY_ROWS
from flattape.stats.checks import common_shape, real
from flattape.stats.formulas import Density
from flattape.stats.node import record, sum_to, undefined

SLAB = 16000  # entries; a larger temporary would be fresh pages from the system each time


def summed(density: Density, *given: ArrayLike) -> float:
    """Sum the density over its arguments, and record the total as one node."""
    named = zip(density.parameters, given, strict=True)
    arguments = [real(density.name, parameter.name, x) for parameter, x in named]
    numbers, shapes, is_defined = plain(arguments), {}, True
    for i, (name, domain, slope) in enumerate(density.parameters):
        if slope is None:
            arguments[i] = require_passive(arguments[i], f"the count {name} of {density.name}")
        is_defined = is_defined and (domain is None or _all(_test(domain)(numbers[i])))
        shapes[name] = shape_of(numbers[i])
    shape = common_shape(density.name, shapes)
    if 0 in shape:
        return 0.0
    evaluate, total, is_inside = (
        _printed(density, (density.support, density.value), False),
        0.0,
        True,
    )
    with announcing(density.name, given):
        if not is_defined:
            return undefined(arguments)
        with np.errstate(all="ignore"):
            for slab, parts in _slabs(numbers, shape):
                inside, terms = evaluate(*parts)
                if not _all(inside):
                    (outside,) = _printed(density, (density.outside,), False)(*parts)
                    terms, is_inside = np.where(inside, terms, outside), False
                total += float(sum_to((), terms, slab))
        if is_inside or math.isnan(total):
            return record(total, arguments, partial(_slopes, density, shape))
        return outside_support()


def _all(holds: bool | np.bool_ | np.ndarray) -> bool:
    return bool(holds.all() if type(holds) is np.ndarray else holds)  # `np.all` is slow on numbers


def _slopes(
    density: Density, shape: Shape, values: list[Real], which: tuple[int, ...]
) -> list[Real]:
    """Return the total's partials in the arguments at the positions `which`."""
    partials = tuple(density.parameters[i].partial for i in which)
    evaluate = _printed(density, partials, innermost(values) is not None)
    pieces: dict[int, list[Real]] = {i: [] for i in which}
    for slab, parts in _slabs(values, shape):
        for i, terms in zip(which, evaluate(*parts), strict=True):
            piece = sum_to(shape_of(parts[i]), terms, slab)
            if pieces[i] and parts[i] is values[i]:
                pieces[i][0] = pieces[i][0] + piece
            else:
                pieces[i].append(piece)
    return [
        found[0] if len(found) == 1 else np.concatenate(found, _longest(shape))
        for found in pieces.values()
    ]


def _slabs(values: list[Any], shape: Shape) -> Iterator[tuple[Shape, list[Real]]]:
    """Yield each slab's shape and arguments. An argument that is not cut is passed as it is."""
    size = math.prod(shape)
    if size <= SLAB:
        yield shape, values
        return
    axis = _longest(shape)
    length = shape[axis]
    step = max(SLAB * length // size, 1)
    varies = [len(shape_of(x)) >= -axis and x.shape[axis] > 1 for x in values]
    slab = list(shape)
    for start in range(0, length, step):
        slab[axis] = min(step, length - start)
        key = (..., slice(start, start + step), *[slice(None)] * (-axis - 1))
        yield tuple(slab), [x[key] if cut else x for x, cut in zip(values, varies, strict=True)]


def _longest(shape: Shape) -> int:
    """Return the axis that slabs cut, counted from the end as broadcasting does."""
    return shape.index(max(shape)) - len(shape)


@cache
def _printed(density: Density, expressions: tuple[str, ...], traced: bool) -> Callable[..., Any]:
    """Print the expressions as one function, so that they share their common parts."""
    tree = parse("".join(f"({expression}), " for expression in expressions))
    names = [parameter.name for parameter in density.parameters]
    return as_function(tree, names, TRACED_ROWS if traced else NUMPY_ROWS)


@cache
def _test(domain: str) -> Callable[[PlainReal], bool | np.bool_ | np.ndarray]:
    return as_function(parse(domain), ["x"], NUMPY_ROWS)
