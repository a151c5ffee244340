from flattape.lifting import (  # noqa: F401 (they register their hooks and substitutes)
    attributes,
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
    items,
    operators,
    special_points,
)
from flattape.lifting.calls import call, call_lifted
from flattape.lifting.hooks import forget
from flattape.lifting.reach import glance
from flattape.lifting.views import traced_views

__all__ = ["call", "call_lifted", "forget", "glance", "traced_views"]
