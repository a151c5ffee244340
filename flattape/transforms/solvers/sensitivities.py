"""Builds the sensitivity equations, whose unknowns are rows: `y`, then its derivatives."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from flattape.eager.rules.products import product
from flattape.eager.values.array import wrap
from flattape.eager.values.operands import innermost, words_of
from flattape.eager.values.stand_in import RealArray, RealScalar
from flattape.native.calls.call import is_compiled
from flattape.native.twins.wrappers import wrapper_of
from flattape.transforms.core.argnums import FIRST
from flattape.transforms.core.leaves import flatten
from flattape.transforms.derivatives import value_and_grad
from flattape.transforms.jacobians import dense_matrix
from flattape.transforms.solvers.system import Equations, Evaluator, System
from flattape.transforms.sweep import sweeps
from flattape.transforms.ties.settling import settled

_MOST_ROWS = 24  # so many compiled gradients cost about as much as one recording from Python


def with_sensitivities(equations: Equations, size: int, directions: np.ndarray) -> Equations:
    """Extend `equations` of `size` unknowns with a row of unknowns for each derivative.

    `directions` has a row, as long as the parameters, for each derivative.
    """

    def slope_in(inputs: RealArray, t: RealScalar) -> RealArray:
        return equations(inputs[size:])(inputs[:size], t)

    def larger(values: RealArray) -> Evaluator:
        compiled = isinstance(equations, System) and _by_gradients(equations, values)

        def slope(unknowns: RealArray, t: RealScalar) -> RealArray:
            y = unknowns[:size]
            seeds = np.concatenate([unknowns[size:].reshape(-1, size), directions], axis=1)
            if compiled and innermost([unknowns, t]) is None:
                value, jacobian = compiled(y, t)
                return np.concatenate([value, product(seeds, jacobian.T).reshape(-1)])
            with settled(slope_in, (np.concatenate([y, values]), t), FIRST) as linear:
                recording = linear.recording
                if len(seeds) < size and sweeps.has_cheap_forward(recording):
                    level = sweeps.level_for(recording, innermost([seeds]))
                    rows = [sweeps.push_forward(linear, level, row) for row in words_of(seeds)]
                    changes = wrap(level, np.array(rows))
                else:
                    changes = product(seeds, wrap(recording.outer, dense_matrix(linear)).T)
                return np.concatenate([linear.value, changes.reshape(-1)])

        return slope

    return larger


def _by_gradients(
    system: System, values: RealArray
) -> Callable[..., tuple[list[float], np.ndarray]] | None:
    """Return a function for the slope and its Jacobian in `y` and `values`, or None.

    It takes a compiled gradient of each entry. That suits a small `@njit` system of a vector, whose
    traced parameters are its arguments.
    """
    size, captures = system.start.size, system.captures
    if innermost([values]) or size > _MOST_ROWS or not is_compiled(captures.function):
        return None
    leaves = captures.leaves(values)
    f, params = captures.rebuilt(leaves)[0]
    positions = [[i for i, x in enumerate(params) if x is leaf] for leaf in leaves.values()]
    uses = Counter(map(id, flatten(params)[0]))
    if not (system.gives_vectors and all(positions)) or any(
        uses[id(x)] > 1 for x in leaves.values()
    ):
        return None
    entry = wrapper_of(f, "y, t, i", "return f(y, t{args})[i]", len(params))
    gradient = value_and_grad(entry, (0, *(3 + i for (i,) in positions)))

    def linearized(y: np.ndarray, t: float) -> tuple[list[float], np.ndarray]:
        rows = [gradient(y.copy(), t, i, *params) for i in range(size)]
        jacobian = np.concatenate([part for _, parts in rows for part in parts], axis=None)
        return [value for value, _ in rows], jacobian.reshape(size, -1)

    return linearized
