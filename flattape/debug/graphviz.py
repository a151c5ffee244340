"""Writes a graph in the DOT language."""

import json
from typing import NamedTuple

import numpy as np


class Drawing(NamedTuple):
    """The nodes and edges of a tape or a plan, as arrays."""

    names: list[str]  # of the operations
    name_indices: np.ndarray  # each node's, into `names`
    sizes: np.ndarray  # each node's, in floats
    sources: np.ndarray  # of each edge
    targets: np.ndarray

    def as_dot(self, max_nodes: int) -> str:
        """Return the DOT text. Above `max_nodes`, the nodes that have one name are drawn as one."""
        if len(self.name_indices) <= max_nodes:
            pairs = zip(self.name_indices.tolist(), self.sizes.tolist(), strict=True)
            labels = {
                i: self.names[index] + f" [{n:,}]" * (n > 1) for i, (index, n) in enumerate(pairs)
            }
            sources, targets = self.sources, self.targets
        else:
            indices, counts = np.unique(self.name_indices, return_counts=True)
            labels = {
                index: f"{n:,} x {self.names[index]}"
                for index, n in zip(indices, counts, strict=True)
            }
            sources, targets = self.name_indices[self.sources], self.name_indices[self.targets]
        lines = [f"  n{node} [label={json.dumps(label)}];" for node, label in labels.items()]
        arrows, counts = np.unique(sources.astype(np.int64) << 32 | targets, return_counts=True)
        for arrow, count in zip(arrows.tolist(), counts.tolist(), strict=True):
            label = f' [label="{count:,}"]' * (count > 1)
            lines.append(f"  n{arrow >> 32} -> n{arrow & 0xFFFFFFFF}{label};")
        return "\n".join(["digraph flattape {", "  node [shape=box];", *lines, "}", ""])
