"""Sweeps derivatives that float64 cannot hold, and finds out whether a tape needs that.

Such a derivative is a mantissa times `STEP` to the power of an integer exponent. Scaling is by
multiplication alone, so that these sweeps can be recorded like those in `sweeps`. `bits` is an
integer view of the mantissas.
"""

import numpy as np
from numpy import ndarray, uint64

from flattape_kernels.cpu import bare, kernel
from flattape_kernels.cpu.segments import REPEAT, START, STOP, TYPE, WIDTH
from flattape_kernels.cpu.sweeps import ONE, chain

STEP = 2.0**128  # a mantissa lies between its reciprocal and itself, unless it is 0, inf or NaN
LARGE = 1e100  # where products cannot be rescaled, one is trusted if no factor is beyond this
_ACROSS = 18  # steps, which take any mantissa out of float64's range
HARMLESS = 2.0**40  # an amplification that leaves the error of an underflow subnormal
MARGIN = 2.0**1000  # times a result: an amplification that leaves that error far below its ulp
_EXTREME = 1e50  # a block may take a derivative out of range from beyond this or its reciprocal
_ONE_BITS, _INFINITE_BITS = uint64(0x3FF << 52), uint64(0x7FF << 52)
_SCRAMBLE = uint64(0x9E3779B97F4A7C15)


@kernel
def _split(number: float, exponent: int) -> tuple[float, int]:
    """Return the mantissa and the exponent of `number` times `STEP ** exponent`."""
    while 0.0 < abs(number) < 1.0 / STEP:
        number, exponent = number * STEP, exponent - 1
    while STEP < abs(number) < np.inf:
        number, exponent = number / STEP, exponent + 1
    return number, exponent


@kernel
def _shifted(mantissa: float, steps: int) -> float:
    """Return `mantissa` times `STEP ** steps`."""
    if steps < -_ACROSS and abs(mantissa) < np.inf:
        return 0.0
    for _ in range(min(abs(steps), _ACROSS)):
        mantissa *= STEP if steps > 0 else 1.0 / STEP
    return mantissa


@kernel
def _add(
    mantissas: ndarray, bits: ndarray, exponents: ndarray, node: int, term: float, exponent: int
) -> None:
    """Add `term` times `STEP ** exponent` to a node's derivative."""
    term, exponent = _split(term, exponent)
    if bits[node] << ONE:
        old, before = mantissas[node], exponents[node]
        is_larger = term != 0.0 and (old == 0.0 or exponent > before)
        common = exponent if is_larger else before
        total = _shifted(old, before - common) + _shifted(term, exponent - common)
        term, exponent = _split(total, common)
    mantissas[node], exponents[node] = term, exponent


@kernel
def add_terms(
    mantissas: ndarray,
    bits: ndarray,
    exponents: ndarray,
    nodes: ndarray,
    terms: ndarray,
    exponent: int,
) -> None:
    """Add `terms` times `STEP ** exponent` to the derivatives of `nodes`, but for node 0."""
    for i in range(nodes.size):
        if nodes[i]:
            _add(mantissas, bits, exponents, nodes[i], terms[i], exponent)


@kernel
def sweep(
    mantissas: ndarray,
    bits: ndarray,
    exponents: ndarray,
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    first: int,
    last: int,
    is_forward: bool,
) -> None:
    """Carry derivatives along the edges of the nodes `first` to `last`."""
    for done in range(last + 1 - first):
        node = first + done if is_forward else last - done
        for edge in range(first_edge[node], first_edge[node + 1]):
            operand = np.int64(expr_index[edge])
            source, target = (operand, node) if is_forward else (node, operand)
            if bits[source] << ONE:
                slope, exponent = _split(partial[edge], exponents[source])
                _add(mantissas, bits, exponents, target, chain(slope, mantissas[source]), exponent)


@kernel
def to_floats(mantissas: ndarray, bits: ndarray, exponents: ndarray) -> None:
    """Replace each mantissa with its derivative, as nearly as float64 has it."""
    for node in range(mantissas.size):
        if exponents[node] and bits[node] << ONE:
            mantissas[node] = _shifted(mantissas[node], exponents[node])


@bare(forceinline=True)
def _generic(node: uint64) -> float:
    """Return a number from 1 to 2 that is unlikely to cancel with that of another node."""
    return uint64(node * node * _SCRAMBLE >> uint64(12) | _ONE_BITS).view(np.float64)


@bare(fastmath={"contract"}, forceinline=True)
def _largest_within(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    tangents: ndarray,
    end: int,
    start: int,
    stop: int,
    is_repeat: bool,
) -> uint64:
    """Sweep a stretch or a repeat, and return the largest of its tangents' bits, less the sign."""
    largest = uint64(0)
    for node in range(uint64(start), uint64(stop)):
        model = uint64(start - 1) if is_repeat else node
        edge, after = uint64(first_edge[model]), uint64(first_edge[model + ONE])
        # The small term keeps a tangent that decays from turning subnormal, which is slow.
        total = _generic(node) if edge == after else 1.0 / STEP
        while edge < after:
            operand = uint64(expr_index[edge]) + node - model
            tangent = _generic(operand) if operand < uint64(end) else tangents[operand]
            total, edge = total + partial[edge] * tangent, edge + ONE
        tangents[node], largest = total, max(largest, np.float64(total).view(uint64) << ONE)
    return largest


@bare(forceinline=True)
def _size_of(bits: uint64) -> float:
    """Return the magnitude whose bits have been shifted left by one, with inf for a NaN."""
    return uint64(min(bits >> ONE, _INFINITE_BITS)).view(np.float64)


@bare(fastmath={"contract"})
def largest_tangent(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    tangents: ndarray,
    rows: ndarray,
    end: int,
    first: int,
    last: int,
) -> float:
    """Sweep the nodes `first` to `last` in a generic direction, and return the largest tangent.

    The entries of `tangents` before `end` belong to inputs, and are neither read nor written.
    `rows` are those of the segment table within these nodes. A NaN counts as infinite.
    """
    arrays, largest = (first_edge, expr_index, partial, tangents), uint64(0)
    for row in range(0, len(rows), WIDTH):
        if rows[row + TYPE] == REPEAT and rows[row + START] <= last:
            start, stop = rows[row + START], min(rows[row + STOP], last + 1)
            largest = max(largest, _largest_within(*arrays, end, first, start, False))
            largest, first = max(largest, _largest_within(*arrays, end, start, stop, True)), stop
    return _size_of(max(largest, _largest_within(*arrays, end, first, last + 1, False)))


@bare()
def harmless_amplification(results: ndarray) -> float:
    """Return by how much a tape may amplify an underflow without changing any of these results.

    It is 0 if one of them is not finite, as may come of an overflow.
    """
    least = 1.0
    for result in results:
        if not abs(result) < np.inf:
            return 0.0
        least = min(least, abs(result))
    return max(HARMLESS, least * MARGIN)


@bare()
def may_be_wrong(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    adjoints: ndarray,
    rows: ndarray,
    end: int,
    last: int,
) -> bool:
    """Say whether leaving the range may have spoilt the inputs' adjoints. It spoils the others."""
    harmless = harmless_amplification(adjoints[1:end])
    arrays = first_edge, expr_index, partial, adjoints, rows
    return largest_tangent(*arrays, end, end, last) > harmless


@bare()
def has_extremes(derivatives: ndarray) -> bool:
    """Say whether a finite derivative other than 0 is so large or small as to be `_EXTREME`."""
    found = False
    for i in range(derivatives.size):
        size = abs(derivatives[i])
        found |= (size > 0.0) & (size < 1.0 / _EXTREME) | (size > _EXTREME) & (size < np.inf)
    return found


@bare(forceinline=True)
def is_large(number: float) -> bool:
    return (abs(number) > LARGE) & (abs(number) < np.inf)


@bare()
def has_large(numbers: ndarray) -> bool:
    """Say whether a finite number is beyond `LARGE`."""
    found = False
    for i in range(numbers.size):
        found |= is_large(numbers[i])
    return found


@bare()
def largest_size(numbers: ndarray) -> float:
    """Return the largest magnitude, which is inf if there is a NaN, and 0 if there are none."""
    largest, bits = uint64(0), numbers.view(np.uint64)
    for i in range(bits.size):
        largest = max(largest, bits[i] << ONE)
    return _size_of(largest)
