"""Lifting: running unchanged Python so that traced values can go wherever floats do.

`call(f, ...)` runs a twin of `f` whose bytecode was rewritten (`rewrite`) so that calls,
operators, indexing, attributes and iteration go through hooks. The hooks swap `math.exp`, `float`
and `np.asarray` for versions that keep derivatives, lift the functions that are called in turn,
and uphold one invariant: a plain array that holds handles never reaches code that is not lifted
(see `eager.borrowed`). No module and no function of the user's is changed.

Start with `calls.callee`.
"""

from flattape.eager import einsum, interpolation, labelled, scatter, softmax, special, ufunc_methods  # noqa: F401
from flattape.lifting import (
    attributes,
    conversions,
    fallback,
    for_builtins,
    for_math,
    for_numpy,
    for_random,
    items,
    operators,
)
from flattape.lifting.calls import call
from flattape.lifting.hooks import forget
from flattape.lifting.reach import check_nothing_hidden
from flattape.lifting.views import traced_views

__all__ = [
    "attributes",
    "call",
    "check_nothing_hidden",
    "conversions",
    "for_random",
    "fallback",
    "for_builtins",
    "for_math",
    "for_numpy",
    "forget",
    "items",
    "operators",
    "traced_views",
]
