"""Records products of SciPy's sparse matrices with traced values."""

from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from flattape.eager.values.dispatch import dispatch
from flattape.eager.values.operands import as_real
from flattape.eager.values.stand_in import Real
from flattape.eager.values.traced import Traced
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks.calls import by_private_names, on_traced_views
from flattape.lifting.hooks.views import carries_traced

if TYPE_CHECKING:
    from flattape.eager.blocks.zero_wins import Sparse


def _for_method(function: FunctionType, args: Arguments) -> Callee | None:
    """Choose for `_matmul_dispatch`, the private method in which `@`, `*` and `dot` all end up."""
    if carries_traced(args[1:]):
        return partial(on_traced_views, _product)
    return None


def _product(matrix: "Sparse", other: ArrayLike) -> Real:
    other = as_real(other)
    if isinstance(other, Traced) and not other.shape:
        other.lack_rule("a sparse matrix's entries", "Scale the product instead: s * (A @ x).")
    return dispatch(np.matmul, (matrix, other), {})


by_private_names("scipy.sparse._base", _for_method, "_spbase._matmul_dispatch")
by_private_names("scipy.sparse._coo", _for_method, "_coo_base._matmul_dispatch")
