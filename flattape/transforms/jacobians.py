"""Defines `jacobian` and `hessian`: one recording, and a direction for each row or column."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from flattape.eager.values.stand_in import Real
from flattape.transforms.core.argnums import Argnums
from flattape.transforms.core.leaves import LeafSpan, unflatten
from flattape.transforms.core.results import Linearization
from flattape.transforms.core.user_code import Function, check_callable
from flattape.transforms.derivatives import derived, grad
from flattape.transforms.sweep import directions, non_finite, sweeps
from flattape.transforms.ties.settling import settled

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def jacobian(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, *, sparse: bool = False
) -> Function:
    """Return a function that gives the Jacobian of `f`, of shape `out.shape + x.shape`.

    For pytrees, each leaf of the result's structure holds the argument's structure. With
    `has_aux`, the result is `(jacobian, aux)`. With `sparse`, a Jacobian is a
    `scipy.sparse.csr_array` of shape `(out.size, x.size)`.
    """
    selected = Argnums(argnums)

    def function(*args: object, **kwargs: object) -> object:
        with settled(f, args, selected, kwargs, has_aux) as linear:
            matrix = matrix_of(linear, sparse)

        def submatrix(out: LeafSpan, x: LeafSpan) -> "Real | np.floating | csr_array":
            is_whole = (out.stop - out.start, x.stop - x.start) == matrix.shape
            part = matrix if is_whole else matrix[out.start : out.stop, x.start : x.stop]
            if sparse:
                return part if x.dtype is None else part.astype(np.float32)  # it has no float16
            form = x._replace(shape=out.shape + x.shape, is_array=out.is_array or x.is_array)
            return form.present(linear.recording.outer, np.ascontiguousarray(part).reshape(-1))

        inputs, outputs = linear.inputs, linear.outputs
        rows = [
            unflatten(inputs.structure, [submatrix(y, x) for x in inputs.spans])
            for y in outputs.spans
        ]
        result = unflatten(outputs.structure, rows)
        return (result, linear.aux) if has_aux else result

    return derived(function, jacobian, f, argnums=argnums, has_aux=has_aux, sparse=sparse)


def hessian(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, *, sparse: bool = False
) -> Function:
    """Return a function that gives the Hessian of `f`, of shape `out.shape + x.shape + x.shape`.

    The options are those of `jacobian`. With `sparse`, `f` returns one number.
    """
    check_callable("hessian", f)
    inner = grad(f, argnums, has_aux) if sparse else jacobian(f, argnums, has_aux)
    function = jacobian(inner, argnums, has_aux, sparse=sparse)
    function.__name__ = function.__qualname__ = f"hessian({getattr(f, '__name__', 'f')})"
    return function


def matrix_of(linear: Linearization, sparse: bool = False) -> "np.ndarray | csr_array":
    """Return the Jacobian of a recorded call as one matrix, with the checks of `debug_nans`."""
    if sparse:
        from flattape.transforms.sweep.sparse import sparse_matrix  # scipy.sparse loads slowly
    non_finite.check_value(linear)
    matrix = sparse_matrix(linear) if sparse else dense_matrix(linear)
    non_finite.check_matrix(linear, matrix)
    return matrix


def dense_matrix(linear: Linearization) -> np.ndarray:
    """Return the Jacobian in words of the outer level, by the sweep with fewer directions."""
    recording, nodes = linear.recording, np.asarray(linear.nodes, np.int64)
    matrix = np.zeros((len(nodes), linear.inputs.size))
    inputs = directions.input_nodes(linear)
    rows = np.flatnonzero(nodes)
    is_forward = len(inputs) < len(rows) and sweeps.has_cheap_forward(recording)
    if recording.outer is not None and is_forward:  # recorded sweeps carry one direction
        for j, node in enumerate(inputs):
            matrix[:, j] = sweeps.push_forward(linear, recording.outer, 1.0 * (inputs == node))
    elif recording.outer is not None or len(rows) == 1:
        for i in rows:
            adjoints = sweeps.gradient(recording, recording.outer, int(nodes[i]), len(inputs))
            matrix[i] = adjoints[inputs]
    elif is_forward:
        for start, tangents in directions.swept(linear, True, np.arange(len(inputs))):
            matrix[:, start : start + tangents.shape[1]] = tangents[nodes]
    else:
        colours = np.full(len(nodes), -1)
        colours[rows] = np.arange(len(rows))
        for start, adjoints in directions.swept(linear, False, colours):
            matrix[rows[start : start + adjoints.shape[1]]] = adjoints[inputs].T
    return matrix
