"""Stands in for the methods of plain arrays that are borrowed, or are handed traced values."""

from functools import partial

import numpy as np

from flattape.eager.values.borrowed import borrower
from flattape.eager.values.traced import Traced
from flattape.introspect.search import are_plain_data, check_nothing_hidden, hides_handles
from flattape.lifting.bytecode.tables import HOOKS, Arguments, Callee
from flattape.lifting.hooks.calls import call, on_traced_views
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.items import get_item, iterable, set_item
from flattape.lifting.hooks.views import carries_traced, traced_view
from flattape.lifting.substitutes.for_methods import BY_OWNER, BoundMethod

__tracebackhide__ = True

_OF_SHAPE_ALONE = {"__len__", "setflags", "__array_namespace__", "__sizeof__"}


def _call_method(array: np.ndarray, name: str, /, *args: object, **kwargs: object) -> object:
    if name == "fill":
        return set_item(args[0], array, ...)
    if name == "__setitem__":
        return set_item(args[1], array, args[0])
    if name == "__getitem__":
        return get_item(array, *args)
    if name == "__iter__":
        return iter(iterable(array))
    if name in ("__copy__", "__deepcopy__") and borrower(array):
        return traced_view(array).copy("K")
    if name == "__array__":
        return call(np.asarray, array, *args, **kwargs)
    if name.strip("_") in HOOKS:
        return HOOKS[name.strip("_")](array, *args)
    if array.dtype.kind == "O":
        if name != "astype":
            check_nothing_hidden(f"The method {name} of an array of objects", array, args)
            return getattr(array, name)(*args, **kwargs)
        return call(np.array, array, args[0] if args else kwargs["dtype"])
    if borrower(array):
        return on_traced_views(lambda x, *a, **k: getattr(x, name)(*a, **k), array, *args, **kwargs)
    return on_traced_views(getattr(Traced, name, getattr(np.ndarray, name)), array, *args, **kwargs)


def _for_array_method(method: BoundMethod[np.ndarray], args: Arguments) -> Callee:
    array, name = method.__self__, method.__name__
    if name in _OF_SHAPE_ALONE or (name != "__iter__" and are_plain_data((array, *args))):
        return method
    if name == "__iter__" or carries_traced((array, *args)):
        return partial(_call_method, array, name)
    return method if not hides_handles(array, args) else handle_checked(method, args)


BY_OWNER[np.ndarray] = _for_array_method
