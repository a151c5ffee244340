"""Lowers sums and peaks for a GPU: each entry of a result gathers its own list of terms.

A thread takes at most `fan` terms, so a longer sum becomes a tree. A piece takes every so many of
its sum's terms, so that neighbouring threads read neighbouring floats.
"""

import numpy as np

from flattape.replay.plans.cuda.launches import Limits
from flattape.replay.plans.cuda.places import ENTRY
from flattape.replay.plans.cuda.tables import Tables
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cuda import tasks
from flattape_kernels.cuda.tasks import UNUSED


def lower_sum(tables: Tables, node: int, limits: Limits) -> None:
    """Add the steps that compute a SUM or PEAK node."""
    places, fan = tables.places, limits.fan
    code, size, _, _, in_order = places.graph.nodes[node, : g.P1].tolist()
    how = tasks.PEAKING if code == g.PEAK else tasks.ADDING_IN_ORDER if in_order else tasks.ADDING
    operands, out = places.graph.operands(node), places.of(node << g.SHIFT)
    pairs = [pair for pair in zip(operands[::2], operands[1::2], strict=True) if pair[0][1]]
    if len(pairs) <= fan and all(to >> g.SHIFT == 0 for _, (to, _) in pairs):
        runs = [x for (word, length), (to, _) in pairs for x in (places.of(word), to, length)]
        tables.task(tasks.OVERLAY, size, out, UNUSED, UNUSED, how, len(pairs), *runs)
        return

    arena, terms, targets = int(places.arena_of[node]), [], []
    for run, to in pairs:
        starts, width, step = places.rows(to)
        if step or width <= limits.long_row:
            terms.append(places.of_words(places.words(run)))
            targets.append(places.words(to))
            continue
        source = places.of(run[0])  # long rows need no list of their terms
        while width > fan:
            m = -(-width // fan)
            folded = tables.scratch(arena, len(starts) * m)
            tables.task(tasks.FOLD, len(starts) * m, folded, source, UNUSED, how, width, m)
            source, width = folded, m
        terms.append(source + ENTRY * np.arange(len(starts) * width))
        targets.append(np.repeat(starts, width))
    entries = np.concatenate(targets)
    listed = np.concatenate(terms)[np.argsort(entries, kind="stable")]
    counts = np.bincount(entries, minlength=size)
    while counts.max() > fan:
        listed, counts = _in_pieces(tables, how, arena, listed, counts, fan)
    _combine_lists(tables, how, out, listed, counts)


def _in_pieces(
    tables: Tables, how: int, arena: int, terms: np.ndarray, counts: np.ndarray, fan: int
) -> tuple[np.ndarray, np.ndarray]:
    """Add a step that combines pieces of the long lists. Return the terms and counts then left."""
    is_long = counts > fan
    lengths, is_cut = counts[is_long], np.repeat(is_long, counts)
    n_pieces = -(-lengths // fan)
    position = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    first_piece = np.repeat(np.cumsum(n_pieces) - n_pieces, lengths)
    piece = first_piece + position % np.repeat(n_pieces, lengths)
    out = tables.scratch(arena, int(n_pieces.sum()))
    _combine_lists(
        tables, how, out, terms[is_cut][np.argsort(piece, kind="stable")], np.bincount(piece)
    )

    counts = counts.copy()
    counts[is_long] = n_pieces
    left, is_piece = np.empty(counts.sum(), np.int64), np.repeat(is_long, counts)
    left[is_piece], left[~is_piece] = out + ENTRY * np.arange(n_pieces.sum()), terms[~is_cut]
    return left, counts


def _combine_lists(
    tables: Tables, how: int, out: int, terms: np.ndarray, counts: np.ndarray
) -> None:
    """Add a step in which each entry of `out` combines the next `counts[entry]` of the terms."""
    bounds = tables.n_entries + np.append(0, np.cumsum(counts))
    tables.append(terms)
    tables.task(tasks.TERM_LISTS, len(counts), out, UNUSED, UNUSED, how, bounds)
