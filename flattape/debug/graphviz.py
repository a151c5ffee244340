"""A graph in the DOT language."""

import json
from typing import NamedTuple

import numpy as np


class Drawing(NamedTuple):
    names: list[str]  # of the kinds of node
    kinds: np.ndarray  # of each node
    sizes: np.ndarray  # its floats
    sources: np.ndarray  # of each edge
    targets: np.ndarray

    def as_dot(self, max_nodes: int) -> str:
        if len(self.kinds) <= max_nodes:
            pairs = zip(self.kinds.tolist(), self.sizes.tolist(), strict=True)
            labels = {
                i: self.names[kind] + f" [{n:,}]" * (n > 1) for i, (kind, n) in enumerate(pairs)
            }
            sources, targets = self.sources, self.targets
        else:
            kinds, counts = np.unique(self.kinds, return_counts=True)
            labels = {
                kind: f"{n:,} x {self.names[kind]}" for kind, n in zip(kinds, counts, strict=True)
            }
            sources, targets = self.kinds[self.sources], self.kinds[self.targets]
        lines = [f"  n{node} [label={json.dumps(label)}];" for node, label in labels.items()]
        arrows, counts = np.unique(sources.astype(np.int64) << 32 | targets, return_counts=True)
        for arrow, count in zip(arrows.tolist(), counts.tolist(), strict=True):
            label = f' [label="{count:,}"]' * (count > 1)
            lines.append(f"  n{arrow >> 32} -> n{arrow & 0xFFFFFFFF}{label};")
        return "\n".join(["digraph flattape {", "  node [shape=box];", *lines, "}", ""])
