"""The special functions that compiled partials call, and that libm does not have."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
from numba import cfunc
from numba.extending import get_cython_function_address

from flattape_kernels.cpu.special import polygamma


def _from_scipy(name: str) -> int:
    """The address of the real version, among those that SciPy exports under numbered names."""
    from scipy.special import cython_special

    for exported, capsule in cython_special.__pyx_capi__.items():
        if exported.lstrip("_").removeprefix("pyx_fuse_")[1:] == name and "complex" not in repr(
            capsule
        ):
            return get_cython_function_address(cython_special.__name__, exported)
    raise NotImplementedError(f"scipy.special.{name}, which this SciPy does not export")


@cache
def _polygamma() -> Any:
    return cfunc("float64(float64, float64)")(lambda order, x: polygamma(order, x))


_ADDRESSES: dict[str, Callable[[], int]] = {
    "flattape_digamma": partial(_from_scipy, "psi"),
    "flattape_bessel_i": partial(_from_scipy, "iv"),
    "flattape_polygamma": lambda: _polygamma().address,
}


def provide(text: str) -> None:
    """Make the symbols that this IR uses known to LLVM."""
    for name, address in _ADDRESSES.items():
        if f"@{name}(" in text:
            llvm.add_symbol(name, address())
