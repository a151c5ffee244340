"""Lets twins call the kernel of the slopes of draws, and words the refusals of draws."""

from functools import cache

from numba import float64
from numba.core.compiler_lock import global_compiler_lock

from flattape.native.llvm import machine
from flattape_kernels.cpu.draws import slope

SLOPE = "flattape_draw_slope"

# What a traced value may not reach, in Python or in compiled code.
PARAMETER = "a parameter of a {} draw"
KAPPA = "the kappa of a vonmises draw"
TWICE = "the shape of a gamma draw, or of one of its relatives, in a second derivative"
FIX = "Draw with constant parameters, and weight each result by the ratio of its probabilities."


@cache
def provide_slope() -> None:
    """Define the symbol `SLOPE`, as the C wrapper of the kernel."""
    with global_compiler_lock:
        compiled = slope.get_compile_result(float64(float64, float64, float64, float64))
    wrapper = compiled.fndesc.llvm_cfunc_wrapper_name
    machine.add_symbol(SLOPE, compiled.library.get_pointer_to_function(wrapper))
