"""Records small matrix operations as nodes with edges, which a sweep crosses without Python."""

import numpy as np

from flattape.eager.values.array import Array
from flattape.eager.values.operands import NO_NODES, as_result, dense, words_of
from flattape.eager.values.stand_in import Real, RealArray
from flattape.tape.recording import Recording
from flattape.tape.segments.blocks import Place
from flattape_kernels.cpu.small_matrices import append_product, append_solution

# Edges are the faster up to about three times this, but take far more memory than a block.
MOST_TERMS = 4096
_PASSIVE = NO_NODES.reshape(0, 0)


def are_few(terms: int) -> bool:
    """Say whether an operation with this many edges for an operand should have them."""
    return 0 < terms <= MOST_TERMS


def product_with_edges(
    recording: Recording, value: Real, a: RealArray, b: RealArray, places: list[Place | None]
) -> Real:
    """Append nodes for `value`, the product of the opened vectors or matrices `a` and `b`."""
    results, length = np.array(words_of(value), order="C").ravel(), a.shape[-1]
    terms = len(results) * length
    recording.reserve(len(results), terms * (2 - places.count(None)))
    sides = *_side(a, places[0]), *_side(b, places[1])
    node, edge = append_product(*recording.cursor(), recording.tag, results, length, *sides)
    return _advanced(recording, node, edge, results, value)


def _side(value: RealArray, place: Place | None) -> tuple[np.ndarray, int, np.ndarray, bool]:
    """Return the four arguments by which `append_product` knows one operand."""
    words = words_of(value)
    if place is None:
        return dense(words).ravel(), 0, NO_NODES, True
    if place.start:
        return words.ravel("K"), place.start, NO_NODES, not place.is_fortran
    return dense(words).ravel(), 0, dense(place.scattered).ravel(), True


def solution_with_edges(
    recording: Recording,
    x: np.ndarray,
    inverse: np.ndarray,
    a_nodes: np.ndarray | None,
    b_nodes: np.ndarray | None,
) -> Real:
    """Append nodes for the `x` that solves `a @ x == b`, on a tape that is not nested.

    A passive side has None for its nodes.
    """
    size = len(x)
    a_nodes = _PASSIVE if a_nodes is None else dense(a_nodes)
    b_nodes = _PASSIVE if b_nodes is None else dense(b_nodes).reshape(size, -1)
    recording.reserve(x.size, x.size * (a_nodes.size + len(b_nodes)))
    arrays = dense(x).reshape(size, -1), dense(inverse), a_nodes, b_nodes
    node, edge, words = append_solution(*recording.cursor(), recording.tag, *arrays)
    return _advanced(recording, node, edge, words, x)


def _advanced(recording: Recording, node: int, edge: int, words: np.ndarray, like: Real) -> Real:
    """Move the cursors past the new nodes, and wrap their `words` in the shape of `like`."""
    first = recording.n_nodes
    recording.advance(node, edge)
    if node - first == len(words) and type(like) is np.ndarray and like.flags.c_contiguous:
        return Array(recording, None, first, like.shape)
    return as_result(recording, words, like)
