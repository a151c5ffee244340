"""Runs elementwise operations on raw memory. Truth values and integers are floats too."""

import math

from numpy import ndarray

from flattape_kernels.cpu import bare
from flattape_kernels.cpu.pointers import call_c, floats, integers
from flattape_kernels.cpu.replay import graph as g


@bare(forceinline=True)
def scalar(code: int, x: float, y: float, z: float) -> float:
    """Return the result of an elementwise operation on floats. Its code must be below POWER."""
    if code == g.ADD:
        return x + y
    if code == g.MULTIPLY:
        return x * y
    if code == g.SUBTRACT:
        return x - y
    if code == g.CHAIN:
        product = x * y
        return 0.0 if (product != product) & ((x == 0.0) | (y == 0.0)) else product
    if code == g.DIVIDE:
        return x / y
    if code == g.NEGATIVE:
        return -x
    if code == g.SQUARE:
        return x * x
    if code == g.SQRT:
        return math.sqrt(x)
    if code == g.ABSOLUTE:
        return abs(x)
    if code == g.MAXIMUM:
        return x if (x > y) | (x != x) else y
    if code == g.MINIMUM:
        return x if (x < y) | (x != x) else y
    if code == g.LESS:
        return 1.0 if x < y else 0.0
    if code == g.LESS_EQUAL:
        return 1.0 if x <= y else 0.0
    if code == g.EQUAL:
        return 1.0 if x == y else 0.0
    if code == g.NOT_EQUAL:
        return 1.0 if x != y else 0.0
    if code == g.SELECT:
        return y if x != 0.0 else z
    if code == g.INDEX:
        return (x + y if x < 0.0 else x) if -y <= x < y else -1.0
    return x


@bare(forceinline=True)
def _each(code: int, count: int, out: int, x: int, y: int, z: int) -> None:
    results, first, second, third = floats(out), floats(x), floats(y), floats(z)
    for i in range(count):
        results[i] = scalar(code, first[i], second[i], third[i])


@bare(forceinline=True)
def _each_or_fixed(code: int, count: int, out: int, x: int, y: int, z: int, fixed: int) -> None:
    """Apply a code to arrays. The operand numbered `fixed` is one float for all entries."""
    results, first, second, third = floats(out), floats(x), floats(y), floats(z)
    if fixed == 0:
        value = first[0]
        for i in range(count):
            results[i] = scalar(code, value, second[i], third[i])
    elif fixed == 1:
        value = second[0]
        for i in range(count):
            results[i] = scalar(code, first[i], value, third[i])
    elif fixed == 2 and code == g.SELECT:
        value = third[0]
        for i in range(count):
            results[i] = scalar(code, first[i], second[i], value)
    else:
        _each(code, count, out, x, y, z)


@bare(forceinline=True)
def takes_fixed(code: int) -> bool:
    """Say whether `apply` can take an operand of this code as one float for all entries."""
    return g.ADD <= code <= g.DIVIDE or code == g.SELECT


@bare()
def call_ufunc(loop: ndarray, spare: int, count: int, out: int, x: int, y: int, z: int) -> None:
    """Run a ufunc's inner loop on `count` floats, with its arguments written at `spare`.

    `loop` has the inner loop's address, the data for it and its number of operands.
    """
    arguments = integers(spare)
    arguments[0], arguments[1], arguments[2], arguments[4] = x, y, z, count
    arguments[loop[2]] = out
    arguments[5] = arguments[6] = arguments[7] = arguments[8] = 8
    call_c(loop[0], spare, spare + 32, spare + 40, loop[1])


@bare()
def apply(code: int, count: int, out: int, x: int, y: int, z: int, fixed: int) -> None:
    """Apply `scalar` to arrays. Each code has a branch, so that its loop is compiled to SIMD.

    If the code `takes_fixed`, the operand numbered `fixed` is one float for all entries.
    """
    if code == g.ADD:
        _each_or_fixed(g.ADD, count, out, x, y, z, fixed)
    elif code == g.MULTIPLY:
        _each_or_fixed(g.MULTIPLY, count, out, x, y, z, fixed)
    elif code == g.SUBTRACT:
        _each_or_fixed(g.SUBTRACT, count, out, x, y, z, fixed)
    elif code == g.CHAIN:
        _each(g.CHAIN, count, out, x, y, z)
    elif code == g.DIVIDE:
        _each_or_fixed(g.DIVIDE, count, out, x, y, z, fixed)
    elif code == g.NEGATIVE:
        _each(g.NEGATIVE, count, out, x, y, z)
    elif code == g.SQUARE:
        _each(g.SQUARE, count, out, x, y, z)
    elif code == g.SQRT:
        _each(g.SQRT, count, out, x, y, z)
    elif code == g.ABSOLUTE:
        _each(g.ABSOLUTE, count, out, x, y, z)
    elif code == g.MAXIMUM:
        _each(g.MAXIMUM, count, out, x, y, z)
    elif code == g.MINIMUM:
        _each(g.MINIMUM, count, out, x, y, z)
    elif code == g.LESS:
        _each(g.LESS, count, out, x, y, z)
    elif code == g.LESS_EQUAL:
        _each(g.LESS_EQUAL, count, out, x, y, z)
    elif code == g.EQUAL:
        _each(g.EQUAL, count, out, x, y, z)
    elif code == g.NOT_EQUAL:
        _each(g.NOT_EQUAL, count, out, x, y, z)
    elif code == g.SELECT:
        _each_or_fixed(g.SELECT, count, out, x, y, z, fixed)
    elif code == g.INDEX:
        _each(g.INDEX, count, out, x, y, z)
    else:
        _each(g.COPY, count, out, x, y, z)
