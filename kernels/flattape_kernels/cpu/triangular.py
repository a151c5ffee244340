"""Solves a small triangular system by substitution, for many right sides."""

from numpy import ndarray, uint64

from flattape_kernels.cpu import bare


@bare(fastmath={"contract"})
def substitute(a: ndarray, x: ndarray, lower: bool, unit: bool) -> None:
    """Overwrite the right sides `x`, a matrix in C order, with the solution.

    Only the triangle of `a` is read. With `unit`, its diagonal is taken to be 1.
    """
    size, width = len(x), uint64(x.shape[1])
    for done in range(size):
        i = done if lower else size - 1 - done
        row = x[i]
        for k in range(i) if lower else range(i + 1, size):
            factor, known = a[i, k], x[k]
            for j in range(width):
                row[j] -= factor * known[j]
        if not unit:
            pivot = a[i, i]
            for j in range(width):
                row[j] /= pivot
