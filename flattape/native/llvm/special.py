"""The special functions that compiled partials call, and that libm does not have."""

import re
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numba import float64
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import get_cython_function_address

from flattape.ops.op import SCIPY_SYMBOL
from flattape.ops.table import BY_LLVM
from flattape_kernels.cpu.special import hurwitz_zeta, polygamma, polygamma_step

_KERNELS: dict[str, Any] = {
    "flattape_polygamma": polygamma,
    "flattape_polygamma_step": polygamma_step,
    "flattape_zeta": hurwitz_zeta,
}


def _from_scipy(name: str, arity: int) -> int:
    """The address of the float64 version, among those that SciPy exports under numbered names."""
    from scipy.special import cython_special

    signature = f'"double ({"double, " * arity}int'  # Cython adds a flag, which is not read
    for exported, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_\d+)?{name}", exported) and signature in repr(capsule):
            return get_cython_function_address(cython_special.__name__, exported)
    raise NotImplementedError(f"scipy.special.{name}, which this SciPy does not export")


def _from_kernel(kernel: Any, arity: int) -> int:
    with global_compiler_lock:
        compiled = kernel.get_compile_result(float64(*[float64] * arity))
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)


@cache
def provide(symbol: str) -> None:
    """Make the symbol known to LLVM, if it is one of these."""
    if symbol in BY_LLVM and symbol.startswith("flattape_"):
        arity = len(BY_LLVM[symbol].operands)
        if symbol in _KERNELS:
            llvm.add_symbol(symbol, _from_kernel(_KERNELS[symbol], arity))
        else:
            llvm.add_symbol(symbol, _from_scipy(symbol.removeprefix(SCIPY_SYMBOL), arity))
