"""Has the small steps that the linear-algebra rules share."""

from functools import reduce
from operator import add
from typing import Any, NoReturn

import numpy as np

from flattape.eager.rules.elementwise import apply
from flattape.eager.values.operands import append_nodes, as_real
from flattape.eager.values.stand_in import Real, RealArray
from flattape.eager.values.var import Var
from flattape.errors import ON_PURPOSE, NoRuleError, describe
from flattape.ops.table import BY_NAME
from flattape.tape.recording import Recording, refused

EPSILON = float(np.finfo(np.float64).eps)
_CHAIN = BY_NAME["chain"]


def times(a: Real, b: Real) -> Any:
    """Return `a * b`, where zero wins."""
    return apply(_CHAIN, a, b)


def total(*terms: RealArray | None) -> RealArray:
    """Add up the terms that are not None."""
    return reduce(add, [term for term in terms if term is not None])


def at_least_2d(a: Any) -> RealArray:
    """Convert an operand to a matrix, since SciPy takes a number for a 1 x 1 one."""
    a = as_real(a)
    return a if np.ndim(a) > 1 else np.atleast_2d(a)


def append_as(recording: Recording, value: Any, nodes: np.ndarray, partials: Real) -> Real:
    """Call `append_nodes`, but keep a value that is one of Python's floats as one."""
    result = append_nodes(recording, value, nodes, partials)
    if type(result) is Var:
        result.primal = value
    return result


def refuse_option(call: str, fix: str) -> NoReturn:
    """Raise a `NoRuleError` for a form of a call that has no rule."""
    cause = f"A traced value reached {call}, which has no derivative rule."
    raise refused(NoRuleError(describe(cause, f"{fix}\n{ON_PURPOSE}")))


def no_derivative(what: str, fix: str) -> NoReturn:
    """Raise a `NoRuleError` for a point at which the derivative does not exist."""
    cause = f"The result depends on {what}, where there is no derivative."
    raise refused(NoRuleError(describe(cause, f"{fix}\n{ON_PURPOSE}")))
