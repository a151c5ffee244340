"""Writes `np.einsum` as diagonals, sums and matrix products."""

import math
import string
from collections.abc import Iterable
from functools import lru_cache
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.values.array import wrap
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import (
    Out,
    as_real,
    deliver,
    innermost,
    require_float64,
    shape_of,
    words_of,
)
from flattape.eager.values.stand_in import Real, RealArray, Shape

Term = tuple[Real, str]  # an operand, and a letter for each of its axes
_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order of NumPy's axis numbers


def _as_text(arguments: tuple[Any, ...]) -> tuple[str, tuple[ArrayLike, ...]]:
    """Return the subscripts as text, and the operands, from either of `einsum`'s two forms."""
    if isinstance(arguments[0], str):
        return arguments[0].replace(" ", ""), arguments[1:]

    def spelled(axes: "Iterable[int | EllipsisType]") -> str:
        return "".join("..." if axis is Ellipsis else _LETTERS[axis] for axis in axes)

    output = f"->{spelled(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(spelled, arguments[1::2])) + output, arguments[:-1:2]


@lru_cache(maxsize=256)
def _plan(text: str, shapes: tuple[Shape, ...]) -> tuple[list[str], str, list[tuple[int, ...]]]:
    """Return each operand's letters and the result's, without ellipses, and the order of work."""
    np.einsum(text, *[np.zeros([min(n, 2) for n in shape]) for shape in shapes])  # its errors
    path = np.einsum_path(text, *[np.broadcast_to(0.0, shape) for shape in shapes])[0][1:]
    inputs, arrow, output = text.partition("->")
    terms = inputs.split(",")
    if not arrow:
        output = "..." + "".join(
            sorted(x for x in set(inputs) if inputs.count(x) == 1 and x != ",")
        )
    hidden = [len(s) - len(term.replace("...", "")) for s, term in zip(shapes, terms, strict=True)]
    spare = "".join(letter for letter in _LETTERS if letter not in text)[: max(hidden)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return terms, output.replace("...", spare), path


def _diagonal(operand: Real, letters: str) -> Term:
    """Take the diagonal for each repeated letter. NumPy's einsum does that as a view of words."""
    distinct = "".join(dict.fromkeys(letters))
    if distinct == letters:
        return operand, letters
    view = np.einsum(f"{letters}->{distinct}", words_of(operand))
    return wrap(innermost([operand]), view), distinct


def _summed(term: Term, kept: str) -> Term:
    """Sum over the axes whose letters are not in `kept`."""
    operand, letters = term
    axes = tuple(i for i, letter in enumerate(letters) if letter not in kept)
    return np.sum(operand, axes) if axes else operand, "".join(x for x in letters if x in kept)


def _arranged(term: Term, order: str) -> Real:
    operand, letters = term
    return operand if order == letters else np.transpose(operand, list(map(letters.index, order)))


def _contracted(left: Term, right: Term, kept: str, sizes: dict[str, int]) -> Term:
    """Multiply two terms and sum over the letters that are not `kept`, in one matrix product."""
    left, right = _summed(left, kept + right[1]), _summed(right, kept + left[1])
    stack = "".join(x for x in left[1] if x in right[1] and x in kept)
    inner = "".join(x for x in left[1] if x in right[1] and x not in kept)
    rows = "".join(x for x in left[1] if x not in right[1])
    columns = "".join(x for x in right[1] if x not in left[1])

    def grouped(term: Term, *groups: str) -> RealArray:
        shape = [math.prod(sizes[x] for x in group) for group in groups]
        return np.reshape(_arranged(term, "".join(groups)), shape if stack else shape[1:])

    a, b = grouped(left, stack, rows, inner), grouped(right, stack, inner, columns)
    letters = stack + rows + columns
    product = np.matmul(a, b) if inner else np.multiply(a, b)
    return np.reshape(product, [sizes[x] for x in letters]), letters


@rule(np.einsum)
def einsum(
    *arguments: object, out: Out = None, dtype: DTypeLike | None = None, **_: object
) -> Real:
    text, given = _as_text(arguments)
    operands = [as_real(operand) for operand in given]
    require_float64([operands, out], dtype)
    inputs, output, path = _plan(text, tuple(map(shape_of, operands)))
    sizes: dict[str, int] = {}
    for operand, letters in zip(operands, inputs, strict=True):
        for letter, size in zip(letters, shape_of(operand), strict=True):
            sizes[letter] = size if sizes.get(letter, 1) == 1 else sizes[letter]
    terms = []
    for operand, letters in map(_diagonal, operands, inputs):
        shape = tuple(sizes[letter] for letter in letters)
        terms.append(
            (operand if shape_of(operand) == shape else np.broadcast_to(operand, shape), letters)
        )
    for positions in path:
        group = [terms.pop(i) for i in sorted(positions, reverse=True)]
        while len(group) > 1:
            left, right = group.pop(), group.pop()
            kept = output + "".join(letters for _, letters in terms + group)
            group.append(_contracted(left, right, kept, sizes))
        terms += group
    result = _arranged(_summed(terms[0], output), output)
    return deliver(result[()] if not output and isinstance(result, np.ndarray) else result, out)
