"""Takes the floats out of a pytree into one flat array, and puts others in."""

from typing import Any, NamedTuple

import numpy as np
import optree

from flattape.eager.values.array import Array, wrap
from flattape.eager.values.operands import innermost, plain, words_of
from flattape.eager.values.stand_in import Real, RealArray
from flattape.eager.values.traced import Traced
from flattape.eager.values.var import Var
from flattape.introspect.objects import CONTAINERS
from flattape.lifting.hooks.views import traced_views
from flattape.transforms.closures.strided_copies import Geometry
from flattape.transforms.core.leaves import LeafSpan, span_for
from flattape.transforms.core.user_code import own


class _Node(NamedTuple):
    """One container of a pytree."""

    structure: optree.PyTreeSpec
    children: "list[_Node | int]"  # nodes, and the positions of leaves


class Skeleton:
    """A pytree without its floats. Arrays that overlap, and a list that is in it twice, stay so."""

    def __init__(self, root: _Node | int, leaves: list[Any]) -> None:
        self._root, self._spans, self.size = root, dict[int, LeafSpan](), 0
        for i, leaf in enumerate(leaves):
            if _is_real(leaf):
                self._spans[i] = span_for(self.size, leaf)
                self.size = self._spans[i].stop
        self._others = {i: own(leaf) for i, leaf in enumerate(leaves) if i not in self._spans}
        self._traced = {i for i, leaf in enumerate(leaves) if isinstance(leaf, Traced)}
        self._arrays = [i for i, leaf in enumerate(leaves) if is_movable(leaf)]
        self._geometry = Geometry([words_of(leaves[i]) for i in self._arrays])

    def other_leaves(self) -> list[object]:
        """Return the leaves that are not floats or arrays of them."""
        return list(self._others.values())

    def packed(self, leaves: list[Any]) -> RealArray:
        """Return the floats of `leaves` as one flat array, traced if any of them is."""
        words = np.empty(self.size)
        for i, span in self._spans.items():
            words[span.start : span.stop].reshape(span.shape)[...] = words_of(leaves[i])
        return wrap(innermost(leaves[i] for i in self._traced), words)

    def filled(self, flat: RealArray, as_found: bool = False) -> Any:
        """Build the pytree from `flat`, in new memory. `as_found` leaves plain what was plain."""
        level, words = innermost([flat]), words_of(flat)
        values = plain(flat) if as_found else words
        leaves = {i: x if is_movable(x) else own(x) for i, x in self._others.items()}
        for i, span in self._spans.items():
            part = (words if i in self._traced else values)[span.start : span.stop]
            leaves[i] = part.reshape(span.shape) if span.is_array else part[0]
        arrays = self._geometry.filled([leaves[i] for i in self._arrays])
        leaves.update(zip(self._arrays, arrays, strict=True))
        wrapped: dict[int, Real] = {}
        words_before = [(i, leaves[i]) for i in (self._traced if as_found else self._spans)]
        for i, leaf in words_before:
            leaves[i] = wrapped.setdefault(id(leaf), wrap(level, leaf))
        return _built(self._root, leaves, {})

    def agree(self, again: np.ndarray, first: np.ndarray) -> bool:
        """Say whether two flat arrays of this pytree agree, each leaf on its own scale."""
        if again.shape != first.shape or again.tobytes() == first.tobytes():
            return again.shape == first.shape
        return all(
            agree(again[x.start : x.stop], first[x.start : x.stop]) for x in self._spans.values()
        )


def split(tree: object) -> tuple[RealArray, Skeleton]:
    """Split a pytree into a flat array of its floats, and its skeleton."""
    leaves: list[Any] = []
    skeleton = Skeleton(_taken_apart(tree, leaves, {}), leaves)
    return skeleton.packed(leaves), skeleton


@np.errstate(all="ignore")
def sample_of(value: np.ndarray) -> np.ndarray:
    """Reduce an array to a few unevenly weighted sums of its entries' sizes, for `agree`."""
    sizes = np.abs(value) * (1.0 + np.arange(len(value)) * 0.618034 % 1.0)
    starts = np.arange(0, len(sizes), len(sizes) // 32 + 1)
    return np.add.reduceat(sizes, starts)


def agree(again: np.ndarray, first: np.ndarray) -> bool:
    """Say whether two runs agree to rounding, which may differ in a twin and its function."""
    scale = np.max(np.abs(first), initial=0.0, where=np.isfinite(first))
    return bool(np.allclose(again, first, rtol=1e-8, atol=1e-12 * scale, equal_nan=True))


def is_movable(leaf: object) -> bool:
    """Say whether `leaf` is an array that `Geometry` can copy."""
    return type(leaf) is Array or (type(leaf) is np.ndarray and not leaf.dtype.hasobject)


def _is_real(leaf: Any) -> bool:
    cls = type(leaf)
    return cls in (Var, Array, float, np.float64) or (cls is np.ndarray and leaf.dtype == float)


def _taken_apart(tree: Any, leaves: list[object], seen: dict[int, _Node]) -> _Node | int:
    """Append the leaves of `tree` to `leaves`, and return its node, or a leaf's position."""
    if optree.tree_is_leaf(tree):
        leaves.append(traced_views(tree, ()))
        return len(leaves) - 1
    if id(tree) in seen:
        return seen[id(tree)]
    children, structure = optree.tree_flatten(tree, lambda part: part is not tree)
    node = _Node(structure, [_taken_apart(child, leaves, seen) for child in children])
    return seen.setdefault(id(tree), node) if isinstance(tree, CONTAINERS) else node


def _built(node: Any, leaves: dict[int, object], made: dict[int, object]) -> object:
    """Build the pytree of a `_Node` or a leaf's position, making each shared container once."""
    if type(node) is int:
        return leaves[node]
    if id(node) not in made:
        made[id(node)] = node.structure.unflatten(_built(x, leaves, made) for x in node.children)
    return made[id(node)]
