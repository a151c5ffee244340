"""Defines what `explain` returns, and how that prints."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flattape.debug.graphviz import Drawing
from flattape.replay.plans.compiler import PassSizes

_MOST_ROWS = 16


class Work(NamedTuple):
    """The batches of one operation, which `kind` names, and the time that they took."""

    kind: str
    batches: int
    seconds: float


@dataclass(frozen=True, repr=False)
class Explanation:
    """A report on how one call ran. `recorder` is "eager", "native" or "replay"."""

    name: str
    recorder: str
    n_nodes: int
    n_edges: int
    nbytes: int
    work: list[Work]  # for a plan, the slowest first
    _drawing: Drawing
    passes: list[PassSizes] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why it was traced again, or is not replayed

    def to_graphviz(self, max_nodes: int = 200) -> str:
        """Return the graph in the DOT language. Above `max_nodes`, like operations share a node."""
        return self._drawing.as_dot(max_nodes)

    def __repr__(self) -> str:
        sizes = f"{self.n_nodes:,} nodes, {self.n_edges:,} edges, {self.nbytes:,} bytes"
        parts = [f"{self.name}\nrecorder: {self.recorder}\n{sizes}"]
        if self.passes:
            rows = [(x[0], f"{x[1]:,} -> {x[2]:,}", f"{x[3]:,} -> {x[4]:,}") for x in self.passes]
            parts.append(_table(("pass", "nodes", "edges"), rows))
        rows = [(x.kind, f"{x.batches:,}", f"{1e6 * x.seconds:,.1f}") for x in self.work]
        parts.append(_table(("operation", "batches", "time (us)"), rows))
        return "\n\n".join([*parts, *filter(None, ["\n".join(self.notes)])])


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    half, more = _MOST_ROWS, len(rows) - 2 * _MOST_ROWS
    if more > 0:
        rows = [*rows[:half], (f"({more:,} more)", "", ""), *rows[-half:]]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in (header, *rows)
    ]
    return "\n".join(line.rstrip() for line in lines)
