"""The segment table: its walk, and each type of segment against the edges that it stands for."""

import numpy as np
import pytest
from numba import njit
from scipy.sparse import csr_array

import flattape as ft
import workloads
from flattape.native.runtime import requests
from flattape.tape.patterns import pattern_of
from flattape.tape.segments.repeats import Repeat
from flattape.tape.segments.runs import SHORTEST_NOTED, Run
from flattape.tape.segments.table import expanded_edges
from flattape_kernels.cpu import sweeps
from tests.support.checks import close

RNG = np.random.default_rng(0)


@njit
def smoothed(x, width, matrix):
    """Each row of `y` is a segment of repeats, some of which read each other."""
    y = x.copy().reshape(-1, width)
    for row in y:
        for i in range(1, width):
            row[i] = 0.5 * row[i - 1] + row[i]
    z = x[1:] - 2.0 * y.ravel()[:-1]
    return np.sum(z * z) + np.sum(matrix @ np.resize(z, (len(matrix), len(matrix))))


def check_against_its_edges(recording, segment):
    first_edge, expr_index, partial = expanded_edges(recording)
    edges, count = (first_edge, expr_index, partial), recording.n_nodes
    got, last = RNG.normal(size=count), segment.stop - 1
    wanted = got.copy()
    segment.reverse(recording, None, got)
    sweeps.reverse(*edges, wanted, wanted.view(np.uint64), segment.start, last)
    close(got, wanted, atol=1e-13)

    got[segment.start : segment.stop] = 0.0
    wanted = got.copy()
    directions = np.stack([got, 2.0 * got], axis=1)
    segment.forward(recording, None, got)
    segment.sweep_directions(recording, directions, is_forward=True)
    sweeps.forward(*edges, wanted, segment.start, last)
    close(got, wanted, atol=1e-13)
    close(directions[:, 1], 2.0 * wanted, atol=1e-13)

    (link,) = segment.links(recording)
    close(link.results.ravel(), np.arange(segment.start, segment.stop))
    close(link.operands.ravel(), expr_index[first_edge[segment.start] : first_edge[segment.stop]])


@pytest.fixture
def before_sweep(monkeypatch):
    """Runs a check on the tape of a compiled gradient, when that asks Python to sweep it."""

    def run(check, *args):
        sweep, tapes = requests.handlers[requests.Request.SWEEP], []

        def checked(levels, question):
            tapes.append(check(levels[0]))
            return sweep(levels, question)

        monkeypatch.setattr(
            requests, "handlers", requests.handlers | {requests.Request.SWEEP: checked}
        )
        close(ft.grad(smoothed)(*args), ft.grad(smoothed.py_func)(*args), 1e-11, 1e-11)
        assert len(tapes) == 1

    return run


def test_repeats_beside_a_block(before_sweep):
    def check(recording):
        repeats = [x for x in recording.segments.without_edges() if type(x) is Repeat]
        assert len(repeats) > 3 and len(recording.segments.blocks()) == 1
        for repeat in repeats:
            check_against_its_edges(recording, repeat)
            assert recording.is_operand()[repeat.operand_nodes(recording)].all()
        # The last entry of `y` depends on the inputs of its own row.
        pattern = pattern_of(recording, 60, np.array([repeats[2].stop - 1]))
        assert (pattern != csr_array([np.arange(60) >= 40])).nnz == 0

    before_sweep(check, workloads.wave(60), 20, RNG.normal(size=(40, 40)))


@pytest.mark.parametrize("size", [2, 40], ids=["compiled sweep", "Python's sweep"])
def test_the_table_grows_for_compiled_code(size):
    matrix = RNG.normal(size=(size, size))
    for rows in (*range(60, 68), 130, 700):
        args = workloads.wave(9 * rows), 9, matrix
        close(ft.grad(smoothed)(*args), ft.grad(smoothed.py_func)(*args), 1e-11, 1e-11)


def test_a_result_in_the_middle_of_repeats():
    f = njit(lambda x, i: (x[1:] - 2.0 * x[:-1])[i])
    for i in range(29):
        close(ft.grad(f)(np.ones(30), i), 1.0 * (np.arange(30) == i + 1) - 2 * (np.arange(30) == i))


@pytest.fixture
def mixed():
    """A recording of inputs, a run, one node, a block and another run."""
    with ft.Tape() as tape:
        x = tape.var(RNG.normal(size=SHORTEST_NOTED))
        squares = x * x
        np.sum(squares)
        np.sin(np.eye(SHORTEST_NOTED) @ squares)
    yield tape._recording


def test_runs(mixed):
    runs = [x for x in mixed.segments.pieces(0, mixed.n_nodes - 1, flat=()) if type(x) is Run]
    assert len(runs) == 2
    for run in runs:
        check_against_its_edges(mixed, run)


def test_a_block_has_no_edges_to_give(mixed):
    (block,) = mixed.segments.blocks()
    assert block.expand_to_edges(mixed) is None
    assert len(expanded_edges(mixed)[2]) == mixed.n_edges


def test_the_pieces_cover_the_nodes_in_order(mixed):
    def spans(*args, **options):
        pieces = mixed.segments.pieces(*args, **options)
        return [(type(piece) is not range, piece.start, piece.stop) for piece in pieces]

    n = SHORTEST_NOTED
    block = True, 2 * n + 2, 3 * n + 2
    assert spans(0, 4 * n + 1) == [(False, 0, 2 * n + 2), block, (False, 3 * n + 2, 4 * n + 2)]
    assert spans(0, 4 * n + 1, backwards=True) == spans(0, 4 * n + 1)[::-1]
    assert spans(5, 2 * n + 2) == [(False, 5, 2 * n + 2), block]
    assert spans(0, 2 * n, flat=()) == [(False, 0, n + 1), (True, n + 1, 2 * n + 1)]
    assert spans(0, 2 * n - 1, flat=()) == [(False, 0, 2 * n)]
