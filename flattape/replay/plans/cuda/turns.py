"""Makes the turns that Python takes between launches.

BLAS and sorts run on the device, and the rest on the host.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flattape.device import Device, DeviceArray
from flattape.ops.op import Op
from flattape.replay.graph.graph import Run
from flattape.replay.plans.cuda.places import ENTRY
from flattape.replay.plans.steps import Kept, make_call
from flattape_kernels.cpu.replay import graph as g
from flattape_kernels.cuda.tasks import LANED

if TYPE_CHECKING:
    from flattape.replay.rules.opaque import Opaque, Pullback


class Memory(NamedTuple):
    """The arenas of one run on the device."""

    device: Device
    shared: DeviceArray
    laned: DeviceArray
    n_lanes: int
    kept: Kept

    def at(self, place: int, *shape: int) -> DeviceArray:
        """Return a view of the floats at `place`. The lanes, if it has any, are a further axis."""
        start, arena = divmod(place, ENTRY)
        stop = start + int(np.prod(shape))
        if arena != LANED:
            return self.shared[start:stop].reshape(shape)
        return self.laned[start * self.n_lanes : stop * self.n_lanes].reshape(*shape, self.n_lanes)


class Turn(NamedTuple):
    """Something that Python does between two launches."""

    label: str  # for `explain` and for warnings
    take: Callable[[Memory], None]
    floats: int = 0  # that cross the bus
    has_lanes: bool = False  # then `floats` counts one lane's


def product(parameters: list[int], columns: int, out: int, left: int, right: int) -> Turn:
    """Return the turn that multiplies stacks of matrices with the device's BLAS."""
    stack, rows, inner, flags = parameters

    def matrices(
        memory: Memory, place: int, height: int, width: int, is_transposed: int
    ) -> DeviceArray:
        if is_transposed:
            return memory.at(place, stack, width, height).swapaxes(1, 2)
        return memory.at(place, stack, height, width)

    def take(memory: Memory) -> None:
        a = matrices(memory, left, rows, inner, flags & g.LEFT_TRANSPOSED)
        b = matrices(memory, right, inner, columns, flags & g.RIGHT_TRANSPOSED)
        result = memory.at(out, stack, rows, columns)
        if result.ndim == 4:
            memory.device.einsum(f"{'sikl'[: a.ndim]},{'skjl'[: b.ndim]}->sijl", a, b, result)
        else:
            memory.device.matmul(*(x if stack > 1 else x[0] for x in (a, b, result)))

    return Turn("matmul", take)


def sorting(count: int, out: int, keys: int) -> Turn:
    """Return the turn that writes to `out` the order that sorts `keys`."""

    def take(memory: Memory) -> None:
        memory.device.argsort(memory.at(keys, count), memory.at(out, count))

    return Turn("sort", take)


def host_row(op: Op, size: int, out: int, operands: int) -> Turn:
    """Return the turn that computes a row of the op table on the host, from adjacent operands."""

    def take(memory: Memory) -> None:
        values = memory.device.download(memory.at(operands, len(op.operands), size))
        with np.errstate(all="ignore"):
            result = op.numpy(*values.reshape(len(values), -1))
        memory.device.move(np.reshape(result, values.shape[1:]), memory.at(out, size))

    return Turn(
        f"on the host: {op.name}", take, size * (len(op.operands) + 1), out % ENTRY == LANED
    )


def opaque(
    call: "Opaque",
    pullback: "Pullback | None",
    runs: list[Run],
    result: Run,
    out: int,
    operands: int,
) -> Turn:
    """Return the turn that makes an opaque step. Copies of its `runs` lie from `operands` on."""
    ends = np.cumsum([length for _, length in runs]).tolist()

    def take(memory: Memory) -> None:
        arrays = np.split(memory.device.download(memory.at(operands, ends[-1])), ends[:-1])
        # A pullback finds what its step has kept by the address of that one's result.
        arrays = [memory.kept.get(run, x) for run, x in zip(runs, arrays, strict=True)]
        values = memory.kept[result] = np.empty(result[1])
        with np.errstate(all="ignore"):
            make_call(call, arrays, values, memory.kept, pullback)
        memory.device.move(values, memory.at(out, result[1]))

    return Turn(f"opaque: {call.name}", take, ends[-1] + result[1])
