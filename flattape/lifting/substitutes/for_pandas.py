"""Stands in for the methods of pandas that need more than the usual handle check."""

from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.dispatch import dispatch
from flattape.eager.values.labelled import ELEMENTWISE_METHODS, labelled_like
from flattape.eager.values.operands import plain, traced_within
from flattape.eager.values.traced import LABELLED
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks.calls import BY_MODULE, on_traced_views
from flattape.lifting.hooks.foreign import PANDAS, handle_checked
from flattape.lifting.hooks.views import carries_traced, traced_views

if TYPE_CHECKING:
    from flattape.eager.values.labelled import Pandas

_STORES = ("__init__", "__setitem__", "__setattr__", "assign", "insert")


def _product(data: "Pandas", other: ArrayLike) -> object:
    return dispatch(LABELLED, (np.matmul, data, other), {})


def _with_labels(name: str, data: "Pandas", /, *args: object, **kwargs: object) -> object:
    return getattr(labelled_like(data, [args, list(kwargs.values())]), name)(*args, **kwargs)


def _for_method(function: FunctionType, args: Arguments) -> Callee:
    if function.__name__ in ("dot", "__matmul__") and carries_traced(args):
        return partial(on_traced_views, _product)
    if function.__name__ in ("isna", "notna") and carries_traced(args):
        return partial(on_traced_views, lambda value: function(plain(value)))
    if function.__name__ in ELEMENTWISE_METHODS and carries_traced(args[1:]):
        return partial(on_traced_views, partial(_with_labels, function.__name__))
    if function.__name__ in _STORES:  # pandas would take a traced array for one of its own
        values = [list(x.values()) if type(x) is dict else x for x in traced_views(args)]
        for traced in traced_within(values) if carries_traced(values) else ():
            if traced.is_active():
                traced.lack_rule(function.__qualname__, PANDAS)
    return handle_checked(function, args)


_MODULES = ("frame", "series", "indexing", "generic", "dtypes.missing")
BY_MODULE.enter([f"pandas.core.{name}" for name in _MODULES], _for_method)
