"""Sweeps plain numbers in reverse. It uses vectors, so unlike `sweeps` it cannot be recorded."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numpy import float64, ndarray, uint64

from flattape_kernels.cpu import IS_COMPILED, bare
from flattape_kernels.cpu.segments import REPEAT, START, STOP, TYPE, WIDTH
from flattape_kernels.cpu.sweeps import FOUR, ONE, ORDINARY_BELOW, TWO, chain

STRIDE, TILE = uint64(16), uint64(256)


@intrinsic
def _pushed_as_a_run(
    typing_context: Context,
    expr_index: types.Array,
    partial: types.Array,
    adjoints: types.Array,
    edge: types.Integer,
    adjoint: types.Float,
) -> tuple[Signature, Callable[..., ir.Value]]:
    """Push an adjoint along four edges in one vector, if their nodes are consecutive.

    Return whether they are.
    """

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        arrays = zip(signature.args[:3], args, strict=False)
        nodes, partials, targets = (context.make_helper(builder, *pair).data for pair in arrays)

        def four_at(data: ir.Value, position: ir.Value) -> ir.Value:
            llvm_type = ir.VectorType(data.type.pointee, 4)
            return builder.bitcast(builder.gep(data, [position]), llvm_type.as_pointer())

        def spread(x: ir.Value) -> ir.Value:
            empty, zeros = ir.VectorType(x.type, 4)(None), ir.VectorType(ir.IntType(32), 4)(None)
            one = builder.insert_element(empty, x, ir.IntType(32)(0))
            return builder.shuffle_vector(one, empty, zeros)

        first = builder.load(builder.gep(nodes, [args[3]]))
        run = builder.add(spread(first), ir.VectorType(first.type, 4)([0, 1, 2, 3]))
        alike = builder.icmp_unsigned("==", builder.load(four_at(nodes, args[3]), align=4), run)
        is_run = builder.icmp_unsigned(
            "==", builder.bitcast(alike, ir.IntType(4)), ir.IntType(4)(15)
        )
        with builder.if_then(is_run):
            target = four_at(targets, builder.zext(first, ir.IntType(64)))
            terms = builder.fmul(builder.load(four_at(partials, args[3]), align=8), spread(args[4]))
            builder.store(builder.fadd(builder.load(target, align=8), terms), target, align=8)
        return is_run

    return types.boolean(expr_index, partial, adjoints, edge, adjoint), emit


@bare(fastmath={"contract"}, forceinline=True)
def _push_four(
    expr_index: ndarray, partial: ndarray, adjoints: ndarray, edge: uint64, adjoint: float
) -> None:
    if not (IS_COMPILED and _pushed_as_a_run(expr_index, partial, adjoints, edge, adjoint)):
        for k in range(FOUR):
            adjoints[expr_index[edge + k]] += partial[edge + k] * adjoint


@bare(fastmath={"contract"}, forceinline=True)
def _push_fours(
    expr_index: ndarray,
    partial: ndarray,
    adjoints: ndarray,
    start: uint64,
    end: uint64,
    adjoint: float,
) -> None:
    """Push an adjoint along the edges from `start` to `end`, whose number is a multiple of four."""
    while end >= start + TILE:
        # A load stalls on a recent store that it overlaps, so neighbouring runs go in other passes.
        for turn in range(FOUR, STRIDE + ONE, FOUR):
            for back in range(turn, TILE + ONE, STRIDE):
                _push_four(expr_index, partial, adjoints, end - back, adjoint)
        end -= TILE
    while end > start:
        end -= FOUR
        _push_four(expr_index, partial, adjoints, end, adjoint)


@bare(fastmath={"contract"})
def _push_repeats(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    adjoints: ndarray,
    model: uint64,
    count: uint64,
) -> None:
    """Sweep the `count` nodes after `model`, each of which has its edges one node further on."""
    edges, is_simple = range(uint64(first_edge[model]), uint64(first_edge[model + ONE])), True
    for edge in edges:
        is_simple &= expr_index[edge] + count <= model and 0.0 < abs(partial[edge]) < np.inf
    if is_simple:
        for edge in edges:
            operand, slope = uint64(expr_index[edge]) + ONE, partial[edge]
            for shift in range(count):
                adjoints[operand + shift] += slope * adjoints[model + ONE + shift]
        return
    for done in range(count):  # they may read each other
        lead = count - done
        for edge in edges:
            adjoints[expr_index[edge] + lead] += chain(partial[edge], adjoints[model + lead])


@bare(fastmath={"contract"})
def reverse(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    adjoints: ndarray,
    first: int,
    last: int,
) -> None:
    """Push the adjoints of nodes `last` down to `first` back along their edges."""
    node = uint64(last)
    edge, end = uint64(first_edge[node + ONE]), uint64(first_edge[first])
    adjoint = adjoints[node]
    while edge > end:
        stop = uint64(first_edge[node])
        node -= ONE
        magnitude = float64(adjoint).view(uint64) << ONE
        if magnitude - ONE >= ORDINARY_BELOW:
            while magnitude and edge > stop:
                edge -= ONE
                adjoints[expr_index[edge]] += chain(partial[edge], adjoint)
        elif edge - stop == TWO:
            left, right = uint64(expr_index[stop]), uint64(expr_index[stop + ONE])
            adjoints[right] = of_right = adjoints[right] + partial[stop + ONE] * adjoint
            adjoints[left] = of_left = adjoints[left] + partial[stop] * adjoint
            # In scalar code the next node is often an operand. Loading it would wait for the store.
            if left == node:
                edge, adjoint = stop, of_left
                continue
            if right == node:
                edge, adjoint = stop, of_right
                continue
        else:
            # Recorded runs line up with the first edge. Bounded, this loop is unrolled whole.
            for _ in range(FOUR):
                if (edge - stop) % FOUR == 0:
                    break
                edge -= ONE
                adjoints[expr_index[edge]] += partial[edge] * adjoint
            if edge > stop:
                _push_fours(expr_index, partial, adjoints, stop, edge, adjoint)
        edge, adjoint = stop, adjoints[node]


@bare(fastmath={"contract"})
def reverse_with_repeats(
    first_edge: ndarray,
    expr_index: ndarray,
    partial: ndarray,
    adjoints: ndarray,
    rows: ndarray,
    first: int,
    last: int,
) -> None:
    """Sweep nodes `last` down to `first`, with the repeats in these rows of the segment table."""
    row = len(rows) - WIDTH
    while last >= first:
        while row >= 0 and (rows[row + TYPE] != REPEAT or rows[row + START] > last):
            row -= WIDTH
        start, stop = (rows[row + START], rows[row + STOP]) if row >= 0 else (first, first)
        if stop <= last:
            reverse(first_edge, expr_index, partial, adjoints, stop, last)
        if start < stop:
            model, count = uint64(start - 1), uint64(min(stop, last + 1) - start)
            _push_repeats(first_edge, expr_index, partial, adjoints, model, count)
        last = start - 1
