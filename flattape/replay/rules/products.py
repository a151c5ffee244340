"""Traces matrix products, and the functions that eager code writes in terms of others."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.dispatch import RULES as EAGER_RULES
from flattape.eager.values.stand_in import Shape
from flattape.replay.graph.tie_sites import Mark
from flattape.replay.symbols.forms import FLOAT64
from flattape.replay.symbols.operands import RuleResult, as_tensor, result_at, symbols_in
from flattape.replay.symbols.symbol import Function, rule
from flattape.replay.symbols.tensor import Tensor
from flattape_kernels.cpu.replay import graph as g


def _matrices(a: Any, stack: Shape) -> tuple[int, bool]:
    """Return the word from which a tensor's matrices lie, and whether each is transposed there."""
    if stack and a.shape[:-2] != stack:
        a = np.broadcast_to(a, stack + a.shape[-2:])
    if (run := a.run()) is not None:
        return run, False
    words = a.words()
    if words.ndim > 1 and words.mT.flags.c_contiguous and 1 not in words.shape[-2:]:
        run = a.viewing(words.mT).run()
        return a.owner.run_of(words.mT) if run is None else run, True
    return a.owner.run_of(words), False


@rule(np.matmul, np.linalg.matmul)
def matmul(a: ArrayLike, b: ArrayLike, **options: object) -> RuleResult:
    a, b = as_tensor(a), as_tensor(b)
    left, right = a.shape, b.shape
    if options or not (left and right) or 0 in left or 0 in right:
        return NotImplemented
    inner, columns = (right[0], ()) if len(right) == 1 else (right[-2], right[-1:])
    is_real = a.dtype is b.dtype is FLOAT64 or np.result_type(a.dtype, b.dtype) == FLOAT64
    if left[-1] != inner or not is_real:
        return NotImplemented
    if len(right) <= 2:
        stack, rows = (), left[:-1]
        if len(left) > 2:
            a = a.reshape(-1, inner)
    else:
        stack, rows = np.broadcast_shapes(left[:-2], right[:-2]), left[-2:-1]
        a = a[None] if len(left) == 1 else a
    (x, x_is_transposed), (y, y_is_transposed) = _matrices(a, stack), _matrices(b, stack)
    count, height, width = math.prod(stack), math.prod(rows), math.prod(columns)
    edges = x, count * height * inner, y, count * inner * width
    flags = g.LEFT_TRANSPOSED * x_is_transposed + g.RIGHT_TRANSPOSED * y_is_transposed
    word = a.owner.add(g.PRODUCT, count * height * width, edges, (count, height, inner, flags))
    return result_at(a.owner, word, FLOAT64, stack + rows + columns)


@rule(np.dot)
def _dot(a: ArrayLike, b: ArrayLike, *out: object) -> RuleResult:
    a, b = as_tensor(a), as_tensor(b)
    return NotImplemented if out or b.ndim > 2 else matmul(a, b)


def _composed(function: Function, most: int, /, *args: object, **kwargs: object) -> RuleResult:
    """Trace a function's eager rule, if all its symbols are float64, which that rule assumes.

    More than `most` positional arguments would include an `out`, and are declined.
    """
    args = tuple(as_tensor(x) if type(x) is list else x for x in args)
    symbols = list(symbols_in([args, list(kwargs.values())]))
    if not 0 < len(args) <= most or kwargs.keys() & {"dtype", "copy", "where"}:
        return NotImplemented
    if type(args[function is np.einsum]) is not Tensor or any(x.dtype != FLOAT64 for x in symbols):
        return NotImplemented
    with symbols[0].owner.marking(Mark.CHOICE):  # only `clip` compares
        return EAGER_RULES[function](*args, **kwargs)


for _function, _most in {
    **dict.fromkeys((np.outer, np.inner, np.vdot, np.var), 2),
    np.clip: 3,
    np.trace: 4,
}.items():
    rule(_function)(partial(_composed, _function, _most))


@rule(np.diff)
def _diff(a: ArrayLike, n: object = 1, *args: object, **kwargs: object) -> RuleResult:
    is_usual = type(n) is int and n > 0 and np.ndim(a)
    return _composed(np.diff, 5, a, n, *args, **kwargs) if is_usual else NotImplemented


@rule(np.einsum)
def _einsum(text: object, *operands: object, **options: object) -> RuleResult:
    terms = text.partition("->")[0].replace(".", "").split(",") if type(text) is str else []
    has_diagonal = any(len(set(term)) < len(term) for term in terms)
    if len(terms) < 2 or has_diagonal or options.keys() - {"optimize"}:
        return NotImplemented
    return _composed(np.einsum, len(terms) + 1, text, *operands)
