"""Holds what `debug_nans` notes beside a tape, which has no operations or lines of its own."""

from typing import Any, NamedTuple

from flattape.errors import Line
from flattape.ops.op import Op


class Anomaly(NamedTuple):
    """An operation that has given a NaN or an infinity, or a block, whose derivative may."""

    name: str
    operands: list[Any]  # plain values, or text for a large array; those of a row broadcast
    line: Line | None
    op: Op | None = None
    within: str = ""  # the function that the user called, if it is another
    constant: "Anomaly | None" = None  # the latest earlier anomaly that had no node
    is_derivative: bool = False  # under nesting, the node holds one of its partials


class Anomalies:
    """The anomalies of one recording, by the scalar node or the span of nodes that each made."""

    def __init__(self) -> None:
        self.by_node: dict[int, Anomaly] = {}
        self.by_span: list[tuple[range, Anomaly]] = []
        self.constant: Anomaly | None = None

    def of(self, node: int) -> Anomaly | None:
        """Return the anomaly that made a node, or None if none was noted."""
        return self.by_node.get(node) or next((x for span, x in self.by_span if node in span), None)
