"""Has the outermost twin list what it allocates in its ledger: see `runtime.ledgers`."""

import re

from flattape.native.llvm.ir import Instruction
from flattape.native.llvm.markers import SHARE
from flattape.native.llvm.writer import Writer
from flattape.native.runtime.ledgers import CLOSE, ROOM, TRACK, Kind

_FIXED = {f"NRT_MemInfo_alloc{x}" for x in ("", "_dtor", "_aligned")}
_FIXED |= {f"NRT_MemInfo_alloc{x}" for x in ("_safe", "_dtor_safe", "_safe_aligned")}
_RESIZABLE = {"NRT_MemInfo_new_varsize", "NRT_MemInfo_new_varsize_dtor"}
_SHARING = {SHARE, "PyObject_CallFunctionObjArgs", "PyObject_Call"}  # as an objmode block does
_TYPED = re.compile(r"@_numba_(list|dict|set)_dtor\b")
CALLS = _FIXED | _RESIZABLE | _SHARING  # what `emit` is for


def makes_typed_containers(text: str) -> bool:
    """Say whether this IR may allocate a typed container, whose destructor a ledger would run."""
    return bool(_TYPED.search(text))


def emit(out: Writer, call: Instruction) -> None:
    """Emit one of the `CALLS`, with its change to the ledger."""
    if call.callee in _SHARING:
        out.do(f"call void @{CLOSE}(ptr %H)")
        out.do("" if call.callee == SHARE else f"{call.result} = " * bool(call.result) + call.text)
        return
    size, text, kind = call.operands[0], call.text, Kind.RESIZABLE
    if call.callee in _FIXED:
        kind = Kind.TYPED if makes_typed_containers(text) else Kind.PLAIN
        text = re.sub(
            r"\(i64 [^,)]+", f"(i64 {out.value(f'add i64 {size}, {ROOM}')}", text, count=1
        )
    arguments = f"ptr %H, ptr {out.value(text)}, i64 {size}, i64 {kind:d}"
    out.do(f"{call.result or out.fresh()} = call ptr @{TRACK}({arguments})")
