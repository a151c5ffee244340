"""Holds the Numba kernels that write, sweep and search a tape, and the decorators for them.

Start with `sweeps`, then `append`. `plain_sweep` and `runs` are their faster special cases, and
`replay` works on graphs and not on tapes. Indices are unsigned, which spares Numba's fix-up of
negative ones.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numba import config, njit
from numba.core.dispatcher import Dispatcher

from flattape_kernels.kernel_cache import KernelCache

IS_COMPILED = not config.DISABLE_JIT  # else kernels run as Python, and cannot call intrinsics


def kernel(function: Callable[..., object], **more: object) -> Dispatcher:
    """Compile `function` to run without the GIL, cached on disk wherever that is possible."""
    if not IS_COMPILED:
        return np.errstate(all="ignore")(function)  # as silent as machine code
    options: dict[str, object] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    compiled = njit(**options | more)(function)
    with suppress(RuntimeError):  # there is no folder to write to
        compiled._cache = KernelCache(function)
    return compiled


def bare(**more: object) -> Callable[[Callable[..., object]], Dispatcher]:
    """Return a decorator for a kernel that allocates nothing, and so need not count references.

    Unless `more` says otherwise, such a kernel does not fuse multiplications with additions.
    """
    options: dict[str, Any] = {"_nrt": False, "fastmath": False} | more
    return partial(kernel, **options)


inlined = njit(inline="always")  # for a helper whose call would cost more than its work
