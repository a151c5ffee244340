"""`dot` and `matmul`: each output is one node, with an edge for each active factor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flattape.eager.dispatch import rule
from flattape.eager.elementwise import as_ufunc
from flattape.eager.operands import (
    NO_NODES,
    Opened,
    as_real,
    as_result,
    deliver,
    dense,
    innermost,
    open_operand,
    shape_of,
    words_of,
)
from flattape_kernels.cpu.append import append_products


@rule(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_real(a), as_real(b)
    if not shape_of(a) or not shape_of(b):
        return deliver(np.multiply(a, b), out)
    return deliver(_product(np.dot, a, b), out)


rule(np.matmul)(as_ufunc(lambda a, b: _product(np.matmul, as_real(a), as_real(b))))


def _product(function: Callable[..., Any], a: Any, b: Any) -> Any:
    recording = innermost([a, b])
    if recording is None:
        return function(a, b)
    recording.flush()
    left, right = open_operand(recording, a), open_operand(recording, b)
    value = function(left.value, right.value)
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if function is np.matmul else None
    sides = _side(left, stack, is_right=False), _side(right, stack, is_right=True)
    results = np.array(words_of(value), order="C").reshape(-1)
    # Each active factor has an edge from every row of the other side.
    edges = sum(int(np.count_nonzero(sides[i][1])) * sides[1 - i][0].shape[1] for i in (0, 1))
    recording.reserve(results.size, edges)
    recording.advance(*append_products(*recording.cursor(), recording.tag, results, *sides))
    return as_result(recording, results, value)


def _side(
    operand: Opened, stack: tuple[int, ...] | None, is_right: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Values and nodes, of shape (stack, rows, summed axis). `dot` has no stack."""

    def arranged(array: np.ndarray) -> np.ndarray:
        if array.ndim == 1:
            array = array[None]
        elif is_right:
            array = array.swapaxes(-1, -2)
        if stack is None:
            return dense(array).reshape(1, math.prod(array.shape[:-1]), array.shape[-1])
        if array.shape[:-2] != stack:
            array = np.broadcast_to(array, stack + array.shape[-2:])
        return dense(array).reshape(math.prod(stack), *array.shape[-2:])

    nodes = arranged(operand.nodes()) if operand.active else NO_NODES.reshape(0, 0, 0)
    return arranged(words_of(operand.value)), nodes
