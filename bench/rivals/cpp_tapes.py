"""Calls into the libraries that `cpp_build` compiles."""

import ctypes
from ctypes import c_long, c_void_p

import numpy as np

from rivals.problems import NAMES

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # of glibc's malloc.h


class Call(ctypes.Structure):
    """The mirror of Call in functions.hpp."""

    _fields_ = (
        ("kind", c_long),
        ("n", c_long),
        ("batch", c_long),
        ("x", c_void_p),
        ("arrays", c_void_p * 2),
        ("sizes", c_long * 6),
        ("value", c_void_p),
        ("derivative", c_void_p),
    )


def keep_freed_memory():
    """ADOL-C frees its buffers at every call, and would pay for their pages again at the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def prepare(problem, library, batch, is_replayed=False):
    """`batch` is the number of bundle adjustment's observations that share a tape."""
    keep_freed_memory()
    name, _, x, args = problem
    if name == "bundle_adjustment":
        assert len(args[0]) % batch == 0
        results = np.empty((len(args[0]), 2)), np.empty((len(args[0]), 2, 15))
    else:
        results = np.empty(()), np.empty(x.size)
    arrays = tuple(a.ctypes.data for a in args if isinstance(a, np.ndarray))
    sizes = tuple(size for a in args for size in np.shape(a) or [a])
    outputs = (result.ctypes.data for result in results)
    call = Call(NAMES.index(name), x.size, batch, x.ctypes.data, arrays, sizes, *outputs)
    pointer, library = ctypes.byref(call), ctypes.CDLL(library)

    def run(entry, keep=problem):
        if entry(pointer):
            raise RuntimeError("the tape outgrew its buffers and went to disk")
        return results

    if is_replayed:
        run(library.record)
    entry = library.replay if is_replayed else library.retape
    return lambda: run(entry)
