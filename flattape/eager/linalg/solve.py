"""Differentiates the solution of dense and triangular systems, and inverses."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from flattape.eager.blocks.block_op import BlockOp, Call, Compute, Operands
from flattape.eager.blocks.block_step import Derivatives
from flattape.eager.blocks.edges import are_few, solution_with_edges
from flattape.eager.linalg.common import at_least_2d, refuse_option
from flattape.eager.linalg.entries import DIAGONAL, EVERY, Entries, assumed
from flattape.eager.linalg.plain_solves import Factored, Triangular
from flattape.eager.rules.products import product
from flattape.eager.values.dispatch import rule
from flattape.eager.values.operands import as_real, plain, shape_of, with_value
from flattape.eager.values.stand_in import ArrayOperand, Real, RealArray
from flattape.ops.op import PlainReal
from flattape.tape.recording import Recording

# From this size on, a second factorisation would show, and rounding varies with threads anyway.
_FACTOR_ONCE_FROM = 512
# Edges multiply by the inverse, which can lose this factor more than a block's solve does.
_WORST_CONDITION_FOR_EDGES = 1e3


class Solve(BlockOp):
    """Solves `M(a) x = b`. A subclass says what `M` is; its methods take matrices for `x`."""

    is_transparent = True
    unneeded = (1,)

    def __init__(self, compute: Compute, is_vector: bool = False) -> None:
        super().__init__(compute)
        self.cores = 2, 1 if is_vector else 2
        self._is_vector = is_vector

    def solve(self, a: RealArray, b: RealArray, transposed: bool) -> RealArray:
        """Solve with `M(a)`, or with its transpose."""
        raise NotImplementedError

    def change(self, a: RealArray, da: RealArray, x: RealArray) -> RealArray:
        """Return the tangent of `M(a) x` at a fixed `x`."""
        raise NotImplementedError

    def collect(self, a: RealArray, y: RealArray, x: RealArray) -> RealArray:
        """Return the cotangent of `a`, given that the cotangent of `M(a)` is `y @ x.T`."""
        raise NotImplementedError

    def pullback(self, call: Call, cotangent: RealArray) -> Derivatives:
        a = call.operands[0]
        y = self.solve(a, self._as_matrix(cotangent), transposed=True)
        of_a = self.collect(a, -y, self._as_matrix(call.results[0])) if call.active[0] else None
        return of_a, self._as_given(y)

    def pushforward(self, call: Call, da: RealArray | None, db: RealArray | None) -> Derivatives:
        residual: Any  # only a number if there is a `da` to subtract
        a, residual = call.operands[0], 0.0 if db is None else self._as_matrix(db)
        if da is not None:
            residual = residual - self.change(a, da, self._as_matrix(call.results[0]))
        return [self._as_given(self.solve(a, residual, transposed=False))]

    def _as_matrix(self, x: RealArray) -> RealArray:
        return x[..., None] if self._is_vector else x

    def _as_given(self, x: RealArray) -> RealArray:
        return x[..., 0] if self._is_vector else x


def _takes_edges(recording: Recording, a: Any, b: Any) -> bool:
    """Say whether a solve is small and simple enough to be recorded as edges."""
    is_single = len(shape_of(a)) == 2 and len(shape_of(b)) in (1, 2)
    return recording.outer is None and is_single and are_few(a.size * b.size)


class _DenseSolve(Solve):
    """Solves with the entries of `a` that `solver` reads. Without `compute`, `solver` does it."""

    def __init__(
        self,
        compute: Compute | None,
        solver: Factored | Triangular,
        transposed: bool = False,
        is_vector: bool = False,
    ) -> None:
        super().__init__(compute or partial(solver.solve, transposed), is_vector)
        self._solver, self._transposed = solver, transposed

    def compute(self, a: Any, b: PlainReal) -> np.ndarray:
        x = super().compute(a, b)
        self.saved_bytes = self._solver.saved_bytes(a)
        return x

    def record(self, recording: Recording, opened: Operands) -> Real:
        (a, a_place), (b, b_place) = opened
        if not (_takes_edges(recording, a.value, b.value) and (a_place or b_place)):
            return super().record(recording, opened)
        x = self.compute(a.value, b.value)
        inverse = self._solver.solve(self._transposed, a.value, np.eye(len(x)))
        if not float(abs(inverse).max()) * float(abs(a.value).max()) < _WORST_CONDITION_FOR_EDGES:
            self._compute = lambda *_: x  # a second call would repeat its warnings
            return super().record(recording, opened)
        nodes = None
        if a_place:
            nodes = self._solver.entries.expand(a_place.nodes())
            nodes = nodes.T if self._transposed else nodes
        return solution_with_edges(recording, x, inverse, nodes, b_place and b_place.nodes())

    def solve(self, a: RealArray, b: RealArray, transposed: bool) -> RealArray:
        return _DenseSolve(None, self._solver, transposed != self._transposed)(a, b)

    def change(self, a: RealArray, da: RealArray, x: RealArray) -> RealArray:
        matrix = self._solver.entries.expand(da)
        return product(matrix.mT if self._transposed else matrix, x)

    def collect(self, a: RealArray, y: RealArray, x: RealArray) -> RealArray:
        outer = product(x, y.mT) if self._transposed else product(y, x.mT)
        return self._solver.entries.collect(outer)


def triangular_solve(
    a: RealArray, b: RealArray, lower: bool, transposed: bool = False, unit: bool = False
) -> RealArray:
    """Solve a triangular system within a derivative. `b` is a matrix, with the stack of `a`."""
    return _DenseSolve(None, Triangular(lower, unit), transposed)(a, b)


@rule(np.linalg.solve)
def _numpy_solve(a: ArrayLike, b: ArrayLike) -> RealArray:
    a, b, solver = as_real(a), as_real(b), Factored(EVERY)

    def compute(a: Any, b: Any) -> np.ndarray:  # numbers too, for NumPy to refuse
        is_large = np.ndim(b) in (1, 2) and len(b) >= _FACTOR_ONCE_FROM and b.size
        if is_large and np.shape(a) == (len(b), len(b)) and solver.factor(a):
            return np.ascontiguousarray(solver.solve(False, a, b))
        return np.linalg.solve(a, b)

    return _DenseSolve(compute, solver, False, getattr(b, "ndim", 0) == 1)(a, b)


def _entries_for(
    name: str, assume_a: str | None, lower: bool, plain_call: Callable[[], object]
) -> Entries:
    """Return the entries that SciPy reads under `assume_a`, or refuse an unknown structure."""
    entries = assumed(assume_a, lower)
    if entries is None:
        plain_call()  # SciPy's own error, if it does not know this structure either
        refuse_option(f"scipy.linalg.{name} with assume_a={assume_a!r}", "Leave out assume_a.")
    return entries


@rule(scipy.linalg.solve)
def _scipy_solve(
    a: ArrayLike,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> RealArray:
    a, b = at_least_2d(a), as_real(b)
    b = b if np.ndim(b) else np.atleast_1d(b)
    options = {"lower": lower, "check_finite": check_finite, "transposed": transposed}
    compute = partial(scipy.linalg.solve, **options, **{"assume_a": assume_a} if assume_a else {})
    entries = _entries_for("solve", assume_a, lower, partial(compute, np.eye(1), np.ones(1)))
    if a.size == 1 and b.shape[-min(b.ndim, 2)] != 1:
        refuse_option("scipy.linalg.solve with a 1 x 1 matrix and a longer b", "Write b / a.")
    return _DenseSolve(compute, Factored(entries), bool(transposed), b.ndim == 1)(a, b)


@rule(scipy.linalg.solve_triangular)
def _solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> RealArray:
    def compute(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return scipy.linalg.solve_triangular(a, b, trans, lower, unit_diagonal, False, check_finite)

    b, solver = as_real(b), Triangular(bool(lower), bool(unit_diagonal))
    return _DenseSolve(compute, solver, trans not in (0, "N"), np.ndim(b) == 1)(a, b)


class _Inverse(BlockOp):
    """Inverts the matrix that `entries` makes of its operand."""

    is_transparent = True
    unneeded = (0,)

    def __init__(self, compute: Compute, entries: Entries = EVERY) -> None:
        super().__init__(compute)
        self._entries = entries

    def record(self, recording: Recording, opened: Operands) -> Real:
        ((a, place),) = opened
        if not (place and _takes_edges(recording, a.value, a.value)):
            return super().record(recording, opened)
        inverse, nodes = self.compute(a.value), self._entries.expand(place.nodes())
        return solution_with_edges(recording, inverse, inverse, nodes, None)

    def pullback(self, call: Call, cotangent: RealArray) -> Derivatives:
        transposed = call.results[0].mT
        return [self._entries.collect(-product(transposed, product(cotangent, transposed)))]

    def pushforward(self, call: Call, da: RealArray) -> Derivatives:
        (inverse,) = call.results
        return [-product(inverse, product(self._entries.expand(da), inverse))]


@rule(np.linalg.inv)
def inv(a: ArrayLike) -> RealArray:
    return _Inverse(np.linalg.inv)(a)


@cache
def _diagonal_inverse_keeps_rest() -> bool:
    """Say whether SciPy leaves the other entries in place when it inverts only the diagonal."""
    return bool(scipy.linalg.inv(np.ones((2, 2)), assume_a="diagonal")[1, 0])


@rule(scipy.linalg.inv)
def _scipy_inv(
    a: ArrayOperand, overwrite_a: bool = False, check_finite: bool = True, **options: Any
) -> RealArray:
    compute = partial(scipy.linalg.inv, check_finite=check_finite, **options)
    structure = options.get("assume_a"), options.get("lower", False)
    entries = _entries_for("inv", *structure, partial(compute, np.eye(1)))
    if entries is not DIAGONAL:
        return _Inverse(compute, entries)(a)
    a = as_real(a)
    value, rest = compute(plain(a)), a if _diagonal_inverse_keeps_rest() else 0.0
    with np.errstate(all="ignore"):
        return with_value(DIAGONAL.expand(1.0 / DIAGONAL.expand(a, 1.0), rest), value)
