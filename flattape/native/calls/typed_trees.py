"""Converts trees of values between Numba's typed containers and Python's own."""

from collections.abc import Callable, Sequence
from typing import Any

from numba.typed import Dict, List


def untyped(tree: object, of_leaf: Callable[[Any], object] = lambda leaf: leaf) -> Any:
    """Copy a tree with Python's lists and dicts in place of Numba's, and `of_leaf` of each leaf."""
    if isinstance(tree, Dict | dict):
        return {key: untyped(item, of_leaf) for key, item in tree.items()}
    if isinstance(tree, tuple | list | List):
        items = [untyped(item, of_leaf) for item in tree]
        return items if isinstance(tree, List) else rebuilt(tree, items)
    return of_leaf(tree)


def has_typed(tree: object) -> bool:
    """Say whether a value is a typed list or dict, or a tuple with one at any depth."""
    if isinstance(tree, tuple):
        return any(map(has_typed, tree))
    return type(tree) in (List, Dict)


def typed_like(template: object, tree: Any) -> Any:
    """Undo `untyped`, with typed containers where `template` has them. Leaves may change type."""
    if isinstance(template, List):
        return List(typed_like(template[0], item) for item in tree) if tree else template.copy()
    if isinstance(template, Dict):
        table = Dict()
        example = next(iter(template.values()), None)
        table.update({key: typed_like(example, item) for key, item in tree.items()})
        return table if tree else template.copy()
    if isinstance(template, tuple | list):
        return rebuilt(tree, list(map(typed_like, template, tree)))
    return tree


def refill(container: List | Dict, items: Any) -> None:
    """Give a typed list or dict the contents of Python's."""
    example = next(iter(container.values() if isinstance(container, Dict) else container), None)
    container.clear()
    if isinstance(container, Dict):
        container.update({key: typed_like(example, item) for key, item in items.items()})
    for item in items if isinstance(container, List) else ():
        container.append(typed_like(example, item))


def rebuilt(sequence: Any, items: Sequence[object]) -> Any:
    """Return `items` in the class of `sequence`, which is a list, a tuple or a named tuple."""
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)
