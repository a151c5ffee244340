"""Defines `stop_gradient`, for Python and for compiled code."""

from typing import Any

import optree

from flattape.eager.values.operands import hides_traced, plain
from flattape.eager.values.traced import Traced
from flattape.errors import InputTypeError, describe
from flattape.native.frontend.detaching import compile_as_stop_gradient
from flattape.tape.recording import refused
from flattape.transforms.ties.constants import held_constants


def stop_gradient(x: Any) -> Any:
    """Return `x`, a number, array or pytree, as a constant for every transform around it.

    Traced values come back as plain floats and arrays, and anything else as it is.
    """
    leaves, structure = optree.tree_flatten(x)
    for leaf in filter(hides_traced, leaves):
        cause = f"stop_gradient cannot reach the traced values inside a {type(leaf).__name__}."
        fix = "Apply it to the values themselves, or to tuples, lists or dicts of them."
        raise refused(InputTypeError(describe(cause, fix)))
    if (held := held_constants.get()) is not None:
        return structure.unflatten(map(held, plain(leaves)))
    if not any(isinstance(leaf, Traced) for leaf in leaves):
        return x
    return structure.unflatten(map(plain, leaves))


compile_as_stop_gradient(stop_gradient)
