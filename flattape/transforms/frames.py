"""Taking the floats out of a pytree into one flat array, and putting others in."""

from typing import Any, NamedTuple

import numpy as np

from flattape import lifting
from flattape.eager.array import Array, wrap
from flattape.eager.operands import innermost, shape_of, words_of
from flattape.eager.var import Var
from flattape.transforms.leaves import Slot, Structure, flatten, slot_for, unflatten


class Frame(NamedTuple):
    """What is left of the pytree. An array that was in it twice is one array again."""

    structure: Structure
    items: list[Any]  # a `Slot`, or else a leaf that is not float64
    order: list[int]  # each leaf's item

    def filled(self, flat: Any) -> Any:
        """The pytree, in memory of its own. `flat` may be traced."""
        level, words = innermost([flat]), words_of(flat)

        def leaf(item: Any) -> Any:
            if type(item) is not Slot:
                return _own(item)
            part = words[item.start : item.stop]
            return wrap(level, part.reshape(item.shape).copy() if item.is_array else part[0])

        leaves = list(map(leaf, self.items))
        return unflatten(self.structure, [leaves[i] for i in self.order])


def split(tree: Any) -> tuple[Any, Frame]:
    leaves, structure = flatten(tree)
    items: list[Any] = []
    places: dict[Any, int] = {}
    order, reals, size = [], [], 0
    for position, leaf in enumerate(leaves):
        key = id(memory_of(leaf)) if isinstance(leaf, np.ndarray) else (position,)
        if key not in places:
            places[key], leaf = len(items), lifting.traced_views(leaf)
            if _is_real(leaf):
                reals.append((leaf, slot_for(size, leaf)))
                size = reals[-1][1].stop
            items.append(reals[-1][1] if _is_real(leaf) else _own(leaf))
        order.append(places[key])
    words = np.empty(size)
    for leaf, slot in reals:
        words[slot.start : slot.stop].reshape(shape_of(leaf))[...] = words_of(leaf)
    return wrap(innermost(leaf for leaf, _ in reals), words), Frame(structure, items, order)


def memory_of(array: Any) -> np.ndarray:
    return array.words if type(array) is Array else array


def _is_real(leaf: Any) -> bool:
    kind = type(leaf)
    return kind in (Var, Array, float, np.float64) or (kind is np.ndarray and leaf.dtype == float)


def _own(leaf: Any) -> Any:
    return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf
