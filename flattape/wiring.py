"""Loads the modules that fill the tables of rules, and makes the links that point upwards."""

from flattape.eager import compiled, compiled_blocks
from flattape.eager.linalg import (
    banded,
    cholesky,
    determinant,
    eigh,
    exponential,
    least_squares,
    lu,
    norm,
    qr,
    solve,
    svd,
)
from flattape.eager.rules import (
    composites,
    einsum,
    elementwise,
    interpolation,
    moves,
    no_derivative,
    products,
    reductions,
    scatter,
    ufunc_methods,
)
from flattape.eager.special import distributions, softmax, special
from flattape.eager.values import labelled
from flattape.lifting.hooks import attributes, items, operators
from flattape.lifting.substitutes import (
    conversions,
    fallback,
    for_array_methods,
    for_builtins,
    for_iterables,
    for_math,
    for_methods,
    for_numba,
    for_numpy,
    for_pandas,
    for_random,
    for_sparse,
    for_vectorize,
    special_points,
)
from flattape.replay.capture.substitutes import for_builtins as b2
from flattape.replay.capture.substitutes import for_copy
from flattape.replay.capture.substitutes import for_math as m2
from flattape.replay.capture.substitutes import for_numpy as n2
from flattape.replay.rules import products as p2
from flattape.replay.rules import reductions as r2
from flattape.stats import compiled as c2
from flattape.transforms.symbolic import table
