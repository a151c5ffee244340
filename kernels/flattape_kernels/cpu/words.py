"""Reads words: a word is the handle of node `i` if its bits are `tag + i`, else a number."""

from numpy import ndarray, uint64

from flattape_kernels.cpu import kernel


@kernel
def open_words(
    words: ndarray, tag: int, n_nodes: int, tape_values: ndarray, values: ndarray, nodes: ndarray
) -> int:
    """Fill in each word's value and node (0 for a number), and return the count of handles."""
    bits = words.view(uint64)
    active = 0
    for i in range(uint64(words.size)):
        node = bits[i] - uint64(tag)
        if node < uint64(n_nodes):
            values[i], nodes[i] = tape_values[node], node
            active += 1
        else:
            values[i], nodes[i] = words[i], 0
    return active


@kernel
def run_start(words: ndarray, tag: int, n_nodes: int) -> int:
    """Return the first node if the words are the handles of consecutive nodes, and else 0."""
    bits = words.view(uint64)
    if bits.size == 0:
        return 0
    first, span = bits[0], uint64(bits.size - 1)
    if first - uint64(tag) >= uint64(n_nodes) or bits[span] != first + span:
        return 0
    mismatch = uint64(0)
    for i in range(uint64(bits.size)):
        mismatch |= bits[i] ^ (first + i)
    return 0 if mismatch else int(first) - tag
