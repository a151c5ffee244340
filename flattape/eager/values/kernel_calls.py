"""Records a call of one of flattape's own kernels, as a sweep under nesting needs."""

from collections.abc import Callable

import numpy as np

from flattape.eager.values.array import Array
from flattape.native.calls import call as native
from flattape.tape.recording import Recording


def run_kernel(kernel: Callable[..., object], level: Recording | None, *args: object) -> None:
    """Call a kernel, and record it on `level` unless that is None."""
    if level is None:
        kernel(*args)
    else:
        record_kernel(kernel, level, *args)


def record_kernel(kernel: Callable[..., object], level: Recording, *args: object) -> None:
    """Record a kernel on `level`, whose words its float arrays hold, and keep their handles.

    Under `NUMBA_DISABLE_JIT` a kernel is Python and has no twin, so it runs on traced arrays.
    """
    if native.is_compiled(kernel):
        return native.record_kernel(kernel, level, *args)
    kernel(*(Array(level, x) if type(x) is np.ndarray and x.dtype == float else x for x in args))
    level.flush()
