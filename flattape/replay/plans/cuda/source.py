"""Assembles the CUDA source of the kernel that runs plans."""

from functools import cache

from flattape.ops import cuda_printer
from flattape.replay.graph.op_codes import NAMES, ROWS
from flattape_kernels import cuda
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cuda import tasks


@cache
def replay_source() -> str:
    constants = {name: value for name, value in vars(tasks).items() if name.isupper()}
    constants |= {f"OP_{name.upper()}": code for code, name in NAMES.items() if code < g.POWER}
    for name in ("LEFT_TRANSPOSED", "RIGHT_TRANSPOSED", "ZERO_WINS"):
        constants[name] = getattr(g, name)
    enumeration = "".join(f"    {name} = {value},\n" for name, value in constants.items())
    parts = cuda.source("functions"), cuda_printer.functions(ROWS), cuda.source("replay")
    return "\n".join([f"enum {{\n{enumeration}}};", *parts])
