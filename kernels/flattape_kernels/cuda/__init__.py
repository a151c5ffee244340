"""Holds the CUDA kernels as text, for `flattape.device` to compile.

Start with `sweep.cu`, the reverse sweep of a tape. `replay.cu` runs a plan from the tables that
`tasks` describes, and `functions.cu` has the mathematics that CUDA lacks. They include no header,
because bare NVRTC has none.
"""

from functools import cache
from importlib.resources import files

WARP, THREAD_BLOCK = 32, 256  # the threads of a warp and of a thread block
# Multiplications and additions stay apart, so that every architecture rounds alike.
OPTIONS = f"-DTHREAD_BLOCK={THREAD_BLOCK}", "--fmad=false"


@cache
def source(name: str) -> str:
    """Return the text of the file `<name>.cu`."""
    return files(__name__).joinpath(f"{name}.cu").read_text(encoding="utf-8")


@cache
def sweep_source(index_bytes: int) -> str:
    """Return the text of `sweep.cu`, for tables whose indices have this size."""
    return f"typedef {'int' if index_bytes == 4 else 'long long'} Index;\n{source('sweep')}"
