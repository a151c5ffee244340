"""CUDA kernels, as text. They include no header, because bare NVRTC has none."""

from functools import cache
from importlib.resources import files

WARP, BLOCK = 32, 256  # threads
# Multiplications and additions stay apart, so that every architecture rounds alike.
OPTIONS = f"-DBLOCK={BLOCK}", "--fmad=false"


@cache
def source(name: str) -> str:
    return files(__name__).joinpath(f"{name}.cu").read_text(encoding="utf-8")


@cache
def sweep_source(index_bytes: int) -> str:
    return f"typedef {'int' if index_bytes == 4 else 'long long'} Index;\n{source('sweep')}"
