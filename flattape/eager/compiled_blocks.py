"""Records a large matrix operation for compiled code, with the rule that eager code uses."""

from collections.abc import Callable, Sequence

import numpy as np

from flattape.eager.values.operands import as_values, words_of
from flattape.native.runtime.routines import Routine, arrays_at
from flattape.tape.recording import Recording

# The routines whose options, which come as further operands, or results differ from NumPy's.
_CALLS: dict[Routine, Callable[..., object]] = {
    Routine.slogdet: lambda a: np.linalg.slogdet(a)[1],
    Routine.svd: lambda a, is_full: np.linalg.svd(a, bool(is_full[0])),
    Routine.lstsq: lambda a, b, rcond: np.linalg.lstsq(a, b, rcond[0]),
    Routine.pinv: lambda a, rcond: np.linalg.pinv(a, rcond[0]),
}


@np.errstate(all="ignore")  # compiled code never warns
def record_block(levels: list[Recording], question: Sequence[int]) -> int:
    """Serve a request for a block. Its arrays are the operands, then the places for the results."""
    routine, count = Routine(question[0]), question[1]
    arrays = list(arrays_at(question[2:]))
    operands = [as_values(levels[0], words) for words in arrays[:count]]
    result = (_CALLS.get(routine) or getattr(np.linalg, routine.name))(*operands)
    results = result if isinstance(result, tuple) else (result,)
    for place, part in zip(arrays[count:], results, strict=True):
        if place.size:
            place[...] = words_of(part)
    return 0
