"""Words: floats that are either plain numbers or handles to nodes.

A handle is a signalling NaN whose bits are `tag + node`. Each recording has a tag of its own, so
`bits - tag < n_nodes`, unsigned, both recognises a handle and checks its bounds.
"""

import itertools
import struct

import numpy as np

NODE_BITS = 34
MAX_NODES = 1 << NODE_BITS
_INFINITY_BITS = 0x7FF << 52
# Bit 51 stays clear: that is what makes a NaN signalling. Half of the tags are taken here, and the
# other half by gradients in compiled code.
TAG_COUNT = 1 << (50 - NODE_BITS)
FIRST_TAG = _INFINITY_BITS + (1 << NODE_BITS)  # payloads below are left alone: R's NA is one
FIRST_COMPILED_TAG = _INFINITY_BITS + (TAG_COUNT << NODE_BITS)
# Arithmetic quiets a handle and may flip its sign, but keeps these bits.
TAG_MASK = ~(-1 << 63 | 1 << 51) & -1 << NODE_BITS
END_OF_TAGS = _INFINITY_BITS + (1 << 51)

_PIECE = 8192
_FLOAT, _BITS = struct.Struct("d"), struct.Struct("q")
next_serial = itertools.count().__next__
tags_in_use: dict[int, int] = {}  # each with its recording's serial number


def take_tag() -> tuple[int, int]:
    """Return a serial number, larger than any before, and a tag that no live recording has."""
    while True:
        serial = next_serial()
        tag = FIRST_TAG + (serial % (TAG_COUNT - 1) << NODE_BITS)
        if tags_in_use.setdefault(tag, serial) == serial:
            return serial, tag


def release_tag(tag: int) -> None:
    tags_in_use.pop(tag, None)


def from_bits(bits: int) -> float:
    return _FLOAT.unpack(_BITS.pack(bits))[0]


def to_bits(word: float) -> int:
    return _BITS.unpack(_FLOAT.pack(word))[0]


def run_of_handles(first_bits: int, count: int) -> np.ndarray:
    """Return the handles of `count` consecutive nodes."""
    return np.arange(first_bits, first_bits + count, dtype=np.int64).view(np.float64)


def pieces(array: np.ndarray) -> list[np.ndarray]:
    """Cut `array` into small views, which can be restored in turn even when memory has run out."""
    if array.size <= _PIECE:
        return [array]
    axis = int(np.argmax(array.shape))
    parts = np.array_split(array, min(array.shape[axis], -(-array.size // _PIECE)), axis)
    return [piece for part in parts for piece in pieces(part)]


if struct.calcsize("P") != 8 or to_bits(from_bits(_INFINITY_BITS + 1)) != _INFINITY_BITS + 1:
    raise ImportError("flattape needs a 64-bit platform that preserves signalling NaNs")
