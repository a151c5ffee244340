"""flattape, recording the `@njit` functions in machine code."""

from functools import partial

import numpy as np
from numba import njit

import flattape as ft
from rivals.problems import block_columns, reproject


@njit
def residuals(rows, features):
    out = np.empty(features.shape)
    for i in range(len(rows)):
        out[i, 0], out[i, 1] = reproject(rows[i], features[i])
    return out


def blocks(problem):
    """One recording and two sweeps. Gradients inside `@njit`, and `vmap`, were slower."""
    seen, features, cameras = problem.args
    columns = block_columns(problem.x.size, seen, cameras)
    seeds = [np.tile(unit, (len(seen), 1)) for unit in np.eye(2)]

    def call():
        values, pullback = ft.vjp(lambda rows: residuals(rows, features), problem.x[columns])
        return values, [pullback(seed)[0] for seed in seeds]

    call.checkable = lambda results: (results[0], np.stack(results[1], axis=1))
    return call


def prepare(problem):
    if problem.name == "bundle_adjustment":
        return blocks(problem)
    return partial(ft.value_and_grad(problem.f), problem.x, *problem.args)


def whole_jacobian(problem):
    """Bundle adjustment with no hint of its structure: the pattern is found at every call."""
    jacobian = ft.jacobian(problem.f, sparse=True)

    def call():
        return jacobian(problem.x, *problem.args)

    def checkable(matrix):
        columns = block_columns(problem.x.size, problem.args[0], problem.args[2])
        entries = matrix[np.arange(matrix.shape[0])[:, None], columns.repeat(2, axis=0)].toarray()
        assert np.count_nonzero(entries) == matrix.count_nonzero()
        return problem.f(problem.x, *problem.args), entries.reshape(-1, 2, 15)

    call.checkable = checkable
    return call
