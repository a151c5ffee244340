"""Leaves the caller's objects as a loop's steps left their copies."""

from typing import Any

import numpy as np

from flattape.eager.values.array import Array
from flattape.eager.values.operands import store, words_of
from flattape.eager.values.stand_in import RealArray
from flattape.introspect.objects import ObjectGraph, parts_of, refill
from flattape.transforms.closures.captures import Captures
from flattape.transforms.closures.skeletons import is_movable
from flattape.transforms.closures.strided_copies import moved, overlapping


def hand_back(
    captures: Captures, state: object, copies: dict[int, Any], changed: set[int]
) -> object:
    """Write the `changed` ones among `copies` to the caller's objects, and return `state`.

    The state is then made of the caller's own objects wherever it was made of their copies.
    """
    homes: dict[int, Any] = captures.graph.objects | captures.traced
    for key in captures.overwritten(but=copies) & captures.opened.keys():
        store(homes[key], ..., captures.opened[key])
    if not copies:
        return state
    arrays = [key for key, copy in copies.items() if is_movable(copy)]
    for key in changed.intersection(arrays):
        if copies[key].dtype == np.float64:
            store(homes[key], ..., copies[key])
        else:
            homes[key][...] = copies[key]

    own = {id(copy): homes[key] for key, copy in copies.items()}
    views = list(filter(is_movable, ObjectGraph([state, copies]).leaves.values()))
    key_of = {id(copies[key]): key for key in arrays}
    for *_, members in overlapping(list(map(words_of, views))):
        keys = [key_of[id(views[i])] for i in members if id(views[i]) in key_of]
        for view in [views[i] for i in members if keys and id(views[i]) not in own]:
            own[id(view)] = _moved_home(view, copies[keys[0]], homes[keys[0]])
    for key in changed.difference(arrays):
        others = {known: home for known, home in own.items() if known != id(copies[key])}
        refill(homes[key], parts_of(ObjectGraph(copies[key]).rebuilt(others)) or [])
    return ObjectGraph(state).rebuilt(own)


def _moved_home(view: RealArray, copy: RealArray, home: RealArray) -> RealArray:
    """Return the view of the caller's array `home` that matches a `view` of its `copy`."""
    memory = moved(words_of(view), words_of(copy), words_of(home))
    return Array(home.recording, memory) if type(home) is Array else memory
