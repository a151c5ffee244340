"""Computes the matrix products that are too small for a call of BLAS to pay."""

from numpy import ndarray

from flattape_kernels.cpu import bare
from flattape_kernels.cpu.pointers import floats
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cpu.replay.arithmetic import scalar
from flattape_kernels.cpu.replay.graph import P0, P1, P2, P3, SIZE

# Multiplications for each matrix of a stack, if the other operand is a matrix or a vector.
_MOST_BY_MATRIX, _MOST_BY_VECTOR = 1 << 10, 1 << 14


@bare()
def is_small(nodes: ndarray, node: int) -> bool:
    """Say whether a PRODUCT is for `multiply`, and not for BLAS."""
    results, rows = nodes[node, SIZE] // nodes[node, P0], nodes[node, P1]
    by_vector = rows == 1 or rows == results
    return results * nodes[node, P2] <= (_MOST_BY_VECTOR if by_vector else _MOST_BY_MATRIX)


@bare(fastmath={"reassoc", "contract"})
def _times_vector(
    out: int, matrix: int, vector: int, rows: int, inner: int, is_transposed: bool
) -> None:
    results, x = floats(out), floats(vector)
    if is_transposed:
        for i in range(rows):
            results[i] = 0.0
        for k in range(inner):
            line, factor = floats(matrix + 8 * k * rows), x[k]
            for i in range(rows):
                results[i] += line[i] * factor
    else:
        for i in range(rows):
            line, total = floats(matrix + 8 * i * inner), 0.0
            for k in range(inner):
                total += line[k] * x[k]
            results[i] = total


@bare()
def multiply(nodes: ndarray, node: int, left: int, right: int, out: int) -> None:
    """Run a PRODUCT on the operands at these addresses. Under ZERO_WINS a NaN entry is redone."""
    stack, rows, inner, flags = nodes[node, P0], nodes[node, P1], nodes[node, P2], nodes[node, P3]
    columns = nodes[node, SIZE] // (stack * rows)
    a_is_transposed, b_is_transposed = flags & g.LEFT_TRANSPOSED, flags & g.RIGHT_TRANSPOSED
    a_row, a_inner = (1, rows) if a_is_transposed else (inner, 1)
    b_inner, b_column = (1, inner) if b_is_transposed else (columns, 1)
    for _ in range(stack):
        a, b, results = floats(left), floats(right), floats(out)
        if columns == 1:
            _times_vector(out, left, right, rows, inner, a_is_transposed != 0 and rows > 1)
        elif rows == 1:
            _times_vector(out, right, left, columns, inner, b_is_transposed == 0)
        else:
            for i in range(rows):
                for j in range(columns):
                    total = 0.0
                    for k in range(inner):
                        total += a[i * a_row + k * a_inner] * b[k * b_inner + j * b_column]
                    results[i * columns + j] = total
        for at in range(rows * columns if flags & g.ZERO_WINS else 0):
            if results[at] != results[at]:
                (i, j), total = divmod(at, columns), 0.0
                for k in range(inner):
                    x, y = a[i * a_row + k * a_inner], b[k * b_inner + j * b_column]
                    total += scalar(g.CHAIN, x, y, 0.0)
                results[at] = total
        left, right = left + 8 * rows * inner, right + 8 * inner * columns
        out += 8 * rows * columns
