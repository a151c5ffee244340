"""Provides the special functions that compiled partials call, and that libm does not have."""

import re
from functools import cache

import llvmlite.binding as llvm
from numba import float64
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.extending import get_cython_function_address

from flattape.ops.op import SCIPY_SYMBOL
from flattape.ops.table import BY_LLVM
from flattape_kernels.cpu.special import hurwitz_zeta, polygamma, polygamma_step

_KERNELS: dict[str, Dispatcher] = {
    "flattape_polygamma": polygamma,
    "flattape_polygamma_step": polygamma_step,
    "flattape_zeta": hurwitz_zeta,
}


def _from_scipy(name: str, arity: int) -> int:
    """Return the address of a SciPy function's float64 version, whose name may be numbered."""
    from scipy.special import cython_special

    signature = f'"double ({"double, " * arity}int'  # Cython adds a flag, which is not read
    for exported, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_\d+)?{name}", exported) and signature in repr(capsule):
            return get_cython_function_address(cython_special.__name__, exported)
    raise NotImplementedError(f"scipy.special.{name}, which this SciPy does not export")


def _from_kernel(kernel: Dispatcher, arity: int) -> int:
    """Compile a kernel for doubles, and return the address of its C wrapper."""
    with global_compiler_lock:
        compiled = kernel.get_compile_result(float64(*[float64] * arity))
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)


@cache
def provide(symbol: str) -> None:
    """Make `symbol` known to LLVM, if it names one of these special functions."""
    if symbol in BY_LLVM and symbol.startswith("flattape_"):
        arity = len(BY_LLVM[symbol].operands)
        if symbol in _KERNELS:
            llvm.add_symbol(symbol, _from_kernel(_KERNELS[symbol], arity))
        else:
            llvm.add_symbol(symbol, _from_scipy(symbol.removeprefix(SCIPY_SYMBOL), arity))
