"""The special functions that compiled partials call, and that libm does not have."""

import re
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numba import cfunc, float64
from numba.extending import get_cython_function_address

from flattape.ops.op import SCIPY_SYMBOL
from flattape.ops.table import BY_LLVM
from flattape_kernels.cpu.special import hurwitz_zeta, polygamma, polygamma_step

_KERNELS: dict[str, Any] = {
    "flattape_polygamma": lambda order, x: polygamma(order, x),
    "flattape_polygamma_step": lambda order, x, step: polygamma_step(order, x, step),
    "flattape_zeta": lambda s, q: hurwitz_zeta(s, q),
}


def _from_scipy(name: str, arity: int) -> int:
    """The address of the float64 version, among those that SciPy exports under numbered names."""
    from scipy.special import cython_special

    signature = f'"double ({"double, " * arity}int'  # Cython adds a flag, which is not read
    for exported, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_\d+)?{name}", exported) and signature in repr(capsule):
            return get_cython_function_address(cython_special.__name__, exported)
    raise NotImplementedError(f"scipy.special.{name}, which this SciPy does not export")


@cache
def _callable_from_c(symbol: str, arity: int) -> Any:
    return cfunc(float64(*[float64] * arity))(_KERNELS[symbol])


def provide(text: str) -> None:
    """Make the symbols that this IR uses known to LLVM."""
    for symbol in BY_LLVM.keys() & re.findall(r"@(flattape_\w+)\(", text):
        arity = len(BY_LLVM[symbol].operands)
        if symbol in _KERNELS:
            llvm.add_symbol(symbol, _callable_from_c(symbol, arity).address)
        else:
            llvm.add_symbol(symbol, _from_scipy(symbol.removeprefix(SCIPY_SYMBOL), arity))
