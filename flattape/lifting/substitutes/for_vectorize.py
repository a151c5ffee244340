"""Stands in for `np.vectorize` and `np.frompyfunc`, so that their functions are lifted."""

from functools import partial

import numpy as np

from flattape.eager.values.operands import plain, shape_of
from flattape.eager.values.stand_in import RealArray
from flattape.introspect.search import needs_lifting
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks.calls import BY_TYPE, always, call, lifted
from flattape.lifting.hooks.views import traced_view, traced_views

__tracebackhide__ = True


def _call_vectorized(
    self: np.vectorize, /, *args: object, **kwargs: object
) -> RealArray | tuple[RealArray, ...]:
    """Call a vectorized function entry by entry. NumPy's cached ufunc would not be lifted."""
    given: dict[int | str, object] = traced_views(dict(enumerate(args)) | kwargs)
    keys = [key for key in given if key not in self.excluded]
    arrays = np.broadcast_arrays(*[traced_view(call(np.asarray, given[key])) for key in keys])
    results = []
    for index in np.ndindex(arrays[0].shape):
        given.update({key: x.item(*index) for key, x in zip(keys, arrays, strict=True)})
        named = {key: given[key] for key in kwargs}
        results.append(call(self.pyfunc, *[given[i] for i in range(len(args))], **named))
    is_several = isinstance(results[0], tuple)
    columns = list(zip(*results, strict=True)) if is_several else [results]
    dtypes = self.otypes or [np.asarray(plain(column[0])).dtype for column in columns]
    outputs = [
        call(np.array, list(column), dtype).reshape(arrays[0].shape)
        for column, dtype in zip(columns, dtypes, strict=True)
    ]
    return tuple(outputs) if is_several else outputs[0]


def _for_vectorized(function: np.vectorize, args: Arguments) -> Callee:
    if not needs_lifting(function, args):
        return function
    is_empty = not args or any(0 in shape_of(argument) for argument in args)
    if function.signature is not None or is_empty:
        return partial(call, np.vectorize.__call__, function)
    return partial(_call_vectorized, function)


BY_TYPE[np.vectorize] = _for_vectorized
always(np.frompyfunc)(lambda func, /, *args, **kw: np.frompyfunc(lifted(func), *args, **kw))
