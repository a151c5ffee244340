"""CUDA kernels, as text. They include no header, because bare NVRTC has none."""

from functools import cache
from importlib.resources import files

WARP, BLOCK = 32, 256  # threads


@cache
def source(name: str) -> str:
    return files(__name__).joinpath(f"{name}.cu").read_text(encoding="utf-8")


def options(index_bytes: int) -> tuple[str, ...]:
    """Multiplications and additions stay apart, so that every architecture rounds alike."""
    return f"-DBLOCK={BLOCK}", f"-DINDEX_BYTES={index_bytes}", "--fmad=false"
