"""Searches and compares the arrays of blocks, without the temporaries that NumPy would make."""

from numpy import ndarray, uint64

from flattape_kernels.cpu import kernel

CHUNK = 2048  # a search vectorises within a chunk, and stops between chunks


@kernel
def any_nonzero(bits: ndarray) -> bool:
    """Say whether any of the floats with these bits is not a plain zero."""
    for start in range(0, bits.size, CHUNK):
        found = uint64(0)
        for i in range(uint64(start), uint64(min(start + CHUNK, bits.size))):
            found |= bits[i] << uint64(1)
        if found:
            return True
    return False


@kernel
def any_nan(floats: ndarray) -> bool:
    found = False
    for i in range(uint64(floats.size)):
        found |= floats[i] != floats[i]
    return found


@kernel
def same_bytes(a: ndarray, b: ndarray) -> bool:
    """Say whether two flat arrays of bytes, of one length, are equal."""
    for start in range(0, a.size, CHUNK):
        differ = False
        for i in range(uint64(start), uint64(min(start + CHUNK, a.size))):
            differ |= a[i] != b[i]
        if differ:
            return False
    return True
