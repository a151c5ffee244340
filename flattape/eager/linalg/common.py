"""Small steps that the linear-algebra rules share."""

from functools import reduce
from operator import add
from typing import Any, NoReturn

import numpy as np

from flattape.eager.rules.elementwise import apply
from flattape.eager.values.operands import append_nodes, as_real
from flattape.eager.values.var import Var
from flattape.errors import ON_PURPOSE, NoRuleError, describe
from flattape.ops.table import BY_NAME
from flattape.tape.recording import Recording, refused

EPSILON = float(np.finfo(np.float64).eps)
_CHAIN = BY_NAME["chain"]


def times(a: Any, b: Any) -> Any:
    """`a * b`, where zero wins."""
    return apply(_CHAIN, a, b)


def total(*terms: Any) -> Any:
    """The sum of the terms that are not None."""
    return reduce(add, [term for term in terms if term is not None])


def at_least_2d(a: Any) -> Any:
    """SciPy takes a number for a 1 x 1 matrix."""
    a = as_real(a)
    return a if np.ndim(a) > 1 else np.atleast_2d(a)


def append_as(recording: Recording, value: Any, nodes: np.ndarray, partials: Any) -> Any:
    """`append_nodes`, where a value that is one of Python's floats stays one."""
    result = append_nodes(recording, value, nodes, partials)
    if type(result) is Var:
        result.primal = value
    return result


def refuse_option(call: str, fix: str) -> NoReturn:
    cause = f"A traced value reached {call}, which has no derivative rule."
    raise refused(NoRuleError(describe(cause, f"{fix}\n{ON_PURPOSE}")))


def no_derivative(what: str, fix: str) -> NoReturn:
    cause = f"The result depends on {what}, where there is no derivative."
    raise refused(NoRuleError(describe(cause, f"{fix}\n{ON_PURPOSE}")))
