"""Stands in for `np.errstate` and `np.vectorize`, which NumPy's protocols do not reach."""

import numpy as np
from numpy.typing import ArrayLike

from flattape.lifting.bytecode.tables import live_tracer
from flattape.lifting.hooks.calls import call
from flattape.replay.capture.substitutes.for_builtins import read_attribute
from flattape.replay.capture.substitutes.table import substitutes
from flattape.replay.refusal import Unreplayable
from flattape.replay.rules.moves import stored_as
from flattape.replay.rules.ufuncs import in_layout_of
from flattape.replay.symbols.operands import as_tensor
from flattape.replay.symbols.tensor import Tensor

_OF_VECTORIZE = ("pyfunc", "otypes", "excluded", "signature", "cache")
__tracebackhide__ = True


class _NoContext:
    """A context manager that does nothing, since a plan reports no floating-point errors."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


@substitutes(np.errstate)
def _errstate(**modes: object) -> _NoContext:
    if not set(modes.values()) <= {"ignore", "warn"}:
        raise Unreplayable("It has NumPy act on floating-point errors.")
    return _NoContext()


@substitutes(np.vectorize.__call__)
def _vectorized(ufunc: np.vectorize, /, *args: ArrayLike, **kwargs: object) -> Tensor:
    """Call a vectorized function on each entry. As in NumPy, a first call decides the dtype."""
    function, types, *options = (read_attribute(ufunc, name) for name in _OF_VECTORIZE)
    if kwargs or any(options) or not callable(function):
        raise Unreplayable("It uses np.vectorize with keywords or options.")
    arrays = np.broadcast_arrays(*map(as_tensor, args))
    rows = list(zip(*[x.reshape(-1).tolist() for x in arrays], strict=True))
    tracing = live_tracer.get()
    tracing.needs_exact_types, before = True, tracing.needs_exact_types
    (dtype,) = types or [as_tensor(call(function, *[x.reshape(-1)[0] for x in arrays])).dtype]
    tracing.needs_exact_types = before
    results = [call(function, *row) for row in rows]
    result = stored_as(np.dtype(dtype), as_tensor(results)).reshape(arrays[0].shape)
    return in_layout_of(arrays, result)


substitutes(np.vectorize)(np.vectorize)
