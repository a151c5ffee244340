"""Records one call of a `custom_vjp` function as a block.

`fwd` and `bwd` only ever see arrays of their own, and never a value of the tape that the block is
on. Under nesting they see the values of the levels outside, which therefore record them.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree

from flattape.eager.blocks.block_step import BlockRule, Derivatives, Seeds
from flattape.eager.blocks.blocks import append_block, kept, open_for_block
from flattape.eager.rules.products import product
from flattape.eager.values.operands import innermost, shape_of
from flattape.eager.values.stand_in import Real, RealArray, RealScalar, Shape
from flattape.eager.values.traced import Traced
from flattape.errors import (
    ON_PURPOSE,
    ArgumentError,
    LostDerivativeError,
    OutputTypeError,
    describe,
    name_of,
)
from flattape.introspect.objects import ObjectGraph
from flattape.lifting.hooks.calls import call_lifted
from flattape.lifting.hooks.views import traced_views
from flattape.tape.recording import Recording, refused
from flattape.tape.segments.blocks import Block
from flattape.transforms.closures.snapshots import KeptObjects
from flattape.transforms.core.leaves import real_leaf
from flattape.transforms.core.results import summary
from flattape.transforms.core.user_code import (
    Function,
    any_active,
    captured,
    fail,
    is_active,
    own,
)
from flattape.transforms.custom.writes import Writes


class CustomRule(BlockRule):
    """One call of a `custom_vjp` function, as the rule of its block."""

    has_cheap_forward = False

    def __init__(self, f: Function, fwd: Function, bwd: Function) -> None:
        self._name, self._fwd, self._bwd = name_of(f), fwd, bwd

    def record(self, args: tuple[Any, ...], nondiff: tuple[int, ...]) -> object:
        """Call `fwd` on copies of `args`, append the block, and return the traced result."""
        for i in nondiff:
            if any_active(args[i]):
                cause = f"Argument {i} of {self._name} is traced, but is in nondiff_argnums."
                fix = "Take it out of nondiff_argnums, and have bwd return its cotangent."
                raise refused(LostDerivativeError(describe(cause, f"{fix}\n{ON_PURPOSE}")))
        self._positions = [i for i in range(len(args)) if i not in nondiff]
        tree: Any = tuple(args[i] for i in self._positions)
        leaves, self._arguments = optree.tree_flatten(tree)
        recording = innermost(leaf for leaf in leaves if is_active(leaf))
        assert recording is not None
        recording.flush()
        opened = [open_for_block(recording, leaf) for leaf in leaves]
        self._argument_shapes = [shape_of(leaf) if _is_real(leaf) else None for leaf in leaves]
        writes = Writes(self._name, self._fwd)
        fixed = [args[i] for i in nondiff]
        fixed = [writes.lend(x, x, False) if isinstance(x, np.ndarray) else x for x in fixed]
        lent = [writes.lend(x, at.value, True) for x, (at, _) in zip(leaves, opened, strict=True)]
        given = self._arguments.unflatten(lent)
        by_position = dict(zip([*self._positions, *nondiff], [*given, *fixed], strict=True))
        pair = call_lifted(self._fwd, *[by_position[i] for i in range(len(args))])

        self._check_containers(given, lent)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            cause = f"The fwd rule of {self._name} must return a pair, not {summary(pair)}."
            fail(OutputTypeError, cause, "Return (result, residuals).", self._fwd)
        self._check_captures(recording, pair)
        self._saved = _kept(recording, traced_views([*fixed, pair[1]]))
        leaves, self._result = optree.tree_flatten(pair[0])
        values = [self._result_leaf(leaf) for leaf in leaves]
        self._result_shapes = [shape_of(value) if _is_real(value) else None for value in values]
        places = [place for _, place in opened]
        results = append_block(recording, self, places, values)
        writes.pass_on(recording, places, leaves, results)
        return self._result.unflatten(results)

    def _check_containers(self, given: Any, lent: Sequence[object]) -> None:
        """Raise if `fwd` changed a list or dict, which is a copy that the caller cannot see."""
        leaves, structure = optree.tree_flatten(given)
        if structure != self._arguments or not all(map(operator.is_, leaves, lent)):
            cause = f"The fwd rule of {self._name} changed a list or dict among its arguments."
            fix = "Return the new entries, or put that argument in nondiff_argnums."
            fail(ArgumentError, cause, fix, self._fwd)

    def _check_captures(self, recording: Recording, tree: Any) -> None:
        """Raise if what `fwd` returned has a derivative on `recording`, or on a level within it."""
        for leaf in optree.tree_leaves(tree):
            if isinstance(leaf, Traced) and leaf.recording.serial < recording.serial:
                recording.admit(leaf.recording)
            elif is_active(leaf):
                captured(f"The fwd rule of {self._name}", self._fwd)

    def _result_leaf(self, leaf: object) -> object:
        """Convert a leaf of the result of `fwd` to float64, unless it is an integer or a string."""
        if isinstance(leaf, Traced):
            return own(leaf)
        if isinstance(leaf, int | str) or getattr(leaf, "dtype", np.dtype(float)).kind in "biu":
            return leaf  # a count or a status
        role = f"A result of the fwd rule of {self._name}"
        real = self._real(leaf, role, self._fwd)
        if np.ndim(real) and type(leaf) is not np.ndarray:  # it would index and align otherwise
            cause = f"{role} is a {type(leaf).__name__}, which would become an ordinary array."
            fix = "Return np.asarray of it, and convert the result outside the function."
            fail(OutputTypeError, cause, fix, self._fwd)
        return real

    def _real(self, leaf: object, role: str, function: Function) -> Real:
        """Convert a leaf as `real_leaf` does, with an error that points at `function`."""
        try:
            return real_leaf(leaf, role, OutputTypeError)
        except OutputTypeError as error:
            cause, *_, fix = str(error).splitlines()
        fail(OutputTypeError, cause, fix, function)

    def result_tangents(self, recording: Recording, block: Block, tangents: Seeds) -> Derivatives:
        """Find the tangents by one call of `bwd` for each entry of the results."""

        def entry(which: int, index: tuple[int, ...], shape: Shape) -> RealScalar:
            seeds: list[Any] = [None] * len(block.results)
            seeds[which] = np.zeros(shape)
            seeds[which][index] = 1.0
            rows = zip(self.operand_cotangents(recording, block, seeds), tangents, strict=True)
            pairs = [pair for pair in rows if pair[0] is not None and pair[1] is not None]
            with np.errstate(all="ignore"):
                return sum(
                    (product(np.ravel(row), np.ravel(tangent)) for row, tangent in pairs), 0.0
                )

        def result(which: int, shape: Shape) -> RealArray:
            return np.stack([entry(which, index, shape) for index in np.ndindex(shape)]).reshape(
                shape
            )

        return [place and result(which, place.shape) for which, place in enumerate(block.results)]

    def operand_cotangents(
        self, recording: Recording, block: Block, cotangents: Seeds
    ) -> Derivatives:
        seeds = [
            None if shape is None else np.zeros(shape)[()] if seed is None else own(seed[()])
            for seed, shape in zip(cotangents, self._result_shapes, strict=True)
        ]
        saved = optree.tree_map(_restored, self._saved)
        found = call_lifted(self._bwd, *saved, self._result.unflatten(seeds))
        count = len(self._positions)
        if not isinstance(found, tuple) or len(found) != count:
            cause = (
                f"The bwd rule of {self._name} must return a tuple of length {count}, "
                f"not {summary(found)}."
            )
            fix = "Return a cotangent for each argument that is not in nondiff_argnums: (dx,)."
            fail(OutputTypeError, cause, fix, self._bwd)
        labelled = [
            (position, leaf)
            for position, tree, like in zip(
                self._positions, found, self._arguments.children(), strict=True
            )
            for leaf in self._leaves(tree, like, position)
        ]
        return [
            self._cotangent(leaf, shape, position)
            for (position, leaf), shape in zip(labelled, self._argument_shapes, strict=True)
        ]

    def _leaves(self, tree: Any, like: optree.PyTreeSpec, position: int) -> list[object]:
        """Return an item of `tree` for each leaf of `like`. None may stand for a whole subtree."""
        if tree is None or like.is_leaf():
            return [tree] * like.num_leaves
        top = like.one_level()
        try:
            children = top.flatten_up_to(tree)  # type: ignore[union-attr]
        except ValueError:
            cause = (
                f"The bwd rule of {self._name} returned the structure "
                f"{optree.tree_structure(tree)} for {like} in argument {position}."
            )
        else:
            pairs = zip(children, like.children(), strict=True)
            return [leaf for child, spec in pairs for leaf in self._leaves(child, spec, position)]
        fail(OutputTypeError, cause, "Give a cotangent its argument's structure.", self._bwd)

    def _cotangent(self, leaf: object, shape: Shape | None, position: int) -> Real | None:
        if leaf is None or shape is None:
            return None
        role = f"The cotangent that the bwd rule of {self._name} gave argument {position}"
        leaf = self._real(leaf, role, self._bwd)
        if shape_of(leaf) != shape:
            cause = f"{role} has shape {shape_of(leaf)}, where {shape} is needed."
            fix = "Give it the argument's shape; sum over any axes that were broadcast."
            fail(OutputTypeError, cause, fix, self._bwd)
        return leaf


def _is_real(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind == "f"
    return isinstance(leaf, float)


def _kept(recording: Recording, tree: Any) -> Any:
    """Return a pytree that keeps the residuals as they are now, for `_restored` to give back."""

    def keep(leaf: object) -> object:
        if isinstance(leaf, Traced):
            return kept(recording, own(leaf))
        if isinstance(leaf, np.ndarray | np.generic | float | int | str):
            return kept(recording, leaf)
        return KeptObjects(recording, ObjectGraph(leaf))

    return optree.tree_map(keep, tree)


def _restored(leaf: object) -> object:
    return leaf.restored() if type(leaf) is KeptObjects else own(leaf)
