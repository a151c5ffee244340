"""The columns of the tables."""

import importlib
import importlib.util
from functools import partial
from typing import NamedTuple

from rivals import cpp_build


class Tool(NamedTuple):
    """`entry(problem, **options)` makes a call that returns the value and the derivative.

    A call may have `checkable(results)`, which lays them out as the others do, and `own_bytes()`.
    """

    title: str
    entry: str
    package: str | None = None  # to install with pip
    library: str | None = None  # of cpp_build
    options: tuple = ()
    is_numba: bool = False  # so it compiles once for all sizes
    only: str | None = None  # a workload


def cpp(title, library, **options):
    return Tool(title, "cpp_tapes.prepare", library=library, options=tuple(options.items()))


# Each batch is about the fastest of 1, 4, 16 and 64 for that tool.
TOOLS = {
    "flattape": Tool("flattape", "with_flattape.prepare", is_numba=True),
    "stan": cpp("Stan Math", "stan", batch=4),
    "cppad": cpp("CppAD", "cppad", batch=16),
    "adolc": cpp("ADOL-C", "adolc", batch=64),
    "cppad-replay": cpp("CppAD replay", "cppad", batch=16, is_replayed=True),
    "adolc-replay": cpp("ADOL-C replay", "adolc", batch=64, is_replayed=True),
    "casadi": Tool("CasADi", "with_casadi.prepare", "casadi"),
    "jax": Tool("jax.jit", "with_jax.prepare", "jax"),
    "torch": Tool("PyTorch", "with_torch.prepare", "torch"),
    "autograd": Tool("autograd", "with_autograd.prepare", "autograd"),
    "closures": Tool("closure tape", "scalars.closure_tape"),
    "hand": Tool("by hand", "by_hand.prepare", is_numba=True),
    "sparse": Tool(
        "flattape, sparse=True",
        "with_flattape.whole_jacobian",
        is_numba=True,
        only="bundle_adjustment",
    ),
}
RETAPING = ["stan", "cppad", "adolc"]


def make_ready(keys, prefix):
    """The compiled libraries with their seconds, and how to get each tool that is missing."""
    libraries, missing = {}, {}
    for key in keys:
        tool = TOOLS[key]
        if tool.package and not importlib.util.find_spec(tool.package):
            missing[key] = f"pip install {tool.package}"
        elif tool.library:
            try:
                libraries[tool.library] = cpp_build.build(tool.library, prefix)
            except cpp_build.MissingError as error:
                missing[key] = str(error)
    return libraries, missing


def load(key, libraries):
    tool = TOOLS[key]
    module, name = tool.entry.split(".")
    options = dict(tool.options) | ({"library": libraries[tool.library]} if tool.library else {})
    return partial(getattr(importlib.import_module(f"rivals.{module}"), name), **options)
