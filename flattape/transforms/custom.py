"""`custom_vjp`: a block whose pullback is the user's function.

`fwd` and `bwd` only ever see arrays of their own, and never a value of the tape that the block is
on. Under nesting they see the values of the levels outside, which therefore record them.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NoReturn

import numpy as np
import optree

from flattape import lifting
from flattape.eager.array import Array
from flattape.eager.blocks import append_block, kept, open_for_block
from flattape.eager.operands import innermost, shape_of
from flattape.eager.traced import Traced
from flattape.errors import (
    ON_PURPOSE,
    ArgnumsError,
    FlattapeError,
    InputTypeError,
    LostDerivativeError,
    NoRuleError,
    OutputTypeError,
    describe,
)
from flattape.tape.blocks import Block
from flattape.tape.recording import Recording, refused, running
from flattape.transforms.leaves import real_leaf
from flattape.transforms.results import summary

Function = Callable[..., Any]


class custom_vjp:
    """`f`, with a derivative that you supply through `defvjp`.

    The arguments at `nondiff_argnums` may be anything, and get no derivative. The others, and the
    result, are floats, arrays or pytrees of them. Outside a transform, this just calls `f`.
    """

    def __init__(self, f: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        _check_callable("custom_vjp", f)
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._nondiff = _positions(nondiff_argnums)
        self._rule: tuple[Function, Function] | None = None

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Supply the derivative.

        `fwd(*args)` returns `(f(*args), residuals)`. `bwd(*nondiff_args, residuals, cotangent)`
        returns a tuple with a cotangent for each of the other arguments, or None for a zero one.
        """
        _check_callable("defvjp", fwd)
        _check_callable("defvjp", bwd)
        self._rule = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _any_active([args, kwargs]):
            result = _call(self._f, *args, **kwargs)
            if _any_active(result):
                _captured(_name(self._f), self._f)
            return result
        if self._rule is None:
            cause = f"{_name(self._f)} is a custom_vjp function, but has no rule yet."
            _fail(NoRuleError, cause, "Call its .defvjp(fwd, bwd) first.", self._f)
        return _Rule(self._f, *self._rule).record(self._by_position(args, kwargs), self._nondiff)

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self._f)
        except ValueError:  # compiled code need not have one
            return None

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        # The defaults of a compiled function, such as a ufunc's `out`, are no business of a rule.
        if self._signature and (kwargs or _code_of(self._f)):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, {k: v for k, v in bound.kwargs.items() if k in kwargs}
        if kwargs:
            cause = f"The keyword {next(iter(kwargs))!r} of {_name(self._f)} has no position."
            _fail(InputTypeError, cause, "Make it a positional parameter.", self._f)
        if self._nondiff and self._nondiff[-1] >= len(args):
            cause = f"nondiff_argnums is {self._nondiff}, but there are {len(args)} arguments."
            _fail(ArgnumsError, cause, "Count the positions from 0.", self._f)
        return args


class _Rule:
    """One call of a `custom_vjp` function, as the rule of its block."""

    push_forward = None

    def __init__(self, f: Function, fwd: Function, bwd: Function) -> None:
        self._name, self._fwd, self._bwd = _name(f), fwd, bwd

    def record(self, args: tuple[Any, ...], nondiff: tuple[int, ...]) -> Any:
        for i in nondiff:
            if _any_active(args[i]):
                cause = f"Argument {i} of {self._name} is traced, but is in nondiff_argnums."
                fix = "Take it out of nondiff_argnums, and have bwd return its cotangent."
                raise refused(LostDerivativeError(describe(cause, f"{fix}\n{ON_PURPOSE}")))
        self._positions = [i for i in range(len(args)) if i not in nondiff]
        tree: Any = tuple(args[i] for i in self._positions)
        leaves, self._arguments = optree.tree_flatten(tree)
        recording = innermost(leaf for leaf in leaves if _is_active(leaf))
        assert recording is not None
        recording.flush()
        opened = [open_for_block(recording, leaf) for leaf in leaves]
        self._argument_shapes = [shape_of(leaf) if _is_real(leaf) else None for leaf in leaves]
        fixed = [_own(args[i]) if isinstance(args[i], np.ndarray) else args[i] for i in nondiff]
        self._fixed = _kept(recording, fixed)
        given = self._arguments.unflatten([_own(operand.value) for operand, _ in opened])
        by_position = dict(zip([*self._positions, *nondiff], [*given, *fixed], strict=True))
        pair = _call(self._fwd, *[by_position[i] for i in range(len(args))])

        if not isinstance(pair, tuple | list) or len(pair) != 2:
            cause = f"The fwd rule of {self._name} must return a pair, not {summary(pair)}."
            _fail(OutputTypeError, cause, "Return (result, residuals).", self._fwd)
        self._check_captures(recording, pair)
        self._residuals = _kept(recording, pair[1])
        leaves, self._result = optree.tree_flatten(pair[0])
        values = [self._result_leaf(leaf) for leaf in leaves]
        self._result_shapes = [shape_of(value) if _is_real(value) else None for value in values]
        places = [place for _, place in opened]
        return self._result.unflatten(append_block(recording, self, places, values))

    def _check_captures(self, recording: Recording, tree: Any) -> None:
        for leaf in optree.tree_leaves(tree):
            if isinstance(leaf, Traced) and leaf.recording.serial < recording.serial:
                recording.admit(leaf.recording)
            elif _is_active(leaf):
                _captured(f"The fwd rule of {self._name}", self._fwd)

    def _result_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Traced):
            return _own(leaf)
        if isinstance(leaf, int | str) or getattr(leaf, "dtype", np.dtype(float)).kind in "biu":
            return leaf  # a count or a status
        return self._real(leaf, f"A result of the fwd rule of {self._name}", self._fwd)

    def _real(self, leaf: Any, role: str, function: Function) -> Any:
        try:
            return real_leaf(leaf, role, OutputTypeError)
        except OutputTypeError as error:
            cause, *_, fix = str(error).splitlines()
        _fail(OutputTypeError, cause, fix, function)

    def pull_back(self, recording: Recording, block: Block, cotangents: list[Any]) -> list[Any]:
        seeds = [
            None if shape is None else np.zeros(shape)[()] if seed is None else _own(seed[()])
            for seed, shape in zip(cotangents, self._result_shapes, strict=True)
        ]
        fixed, residuals = (optree.tree_map(_own, x) for x in (self._fixed, self._residuals))
        found = _call(self._bwd, *fixed, residuals, self._result.unflatten(seeds))
        count = len(self._positions)
        if not isinstance(found, tuple) or len(found) != count:
            cause = (
                f"The bwd rule of {self._name} must return a tuple of length {count}, "
                f"not {summary(found)}."
            )
            fix = "Return a cotangent for each argument that is not in nondiff_argnums: (dx,)."
            _fail(OutputTypeError, cause, fix, self._bwd)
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

    def _leaves(self, tree: Any, like: optree.PyTreeSpec, position: int) -> list[Any]:
        """An item for each leaf of `like`. None may stand for a whole subtree."""
        if tree is None or like.is_leaf():
            return [tree] * like.num_leaves
        level = like.one_level()
        try:
            children = level.flatten_up_to(tree)  # type: ignore[union-attr]
        except ValueError:
            cause = (
                f"The bwd rule of {self._name} returned the structure "
                f"{optree.tree_structure(tree)} for {like} in argument {position}."
            )
        else:
            pairs = zip(children, like.children(), strict=True)
            return [leaf for child, spec in pairs for leaf in self._leaves(child, spec, position)]
        _fail(OutputTypeError, cause, "Give a cotangent its argument's structure.", self._bwd)

    def _cotangent(self, leaf: Any, shape: Any, position: int) -> Any:
        if leaf is None or shape is None:
            return None
        role = f"The cotangent that the bwd rule of {self._name} gave argument {position}"
        leaf = self._real(leaf, role, self._bwd)
        if shape_of(leaf) != shape:
            cause = f"{role} has shape {shape_of(leaf)}, where {shape} is needed."
            fix = "Give it the argument's shape; sum over any axes that were broadcast."
            _fail(OutputTypeError, cause, fix, self._bwd)
        return leaf


def _call(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Within a transform, the user's code is lifted like the code that called it."""
    if running.get() is None:
        return function(*args, **kwargs)
    return lifting.traced_views(lifting.call(function, *args, **kwargs))


def _any_active(tree: Any) -> bool:
    return any(map(_is_active, optree.tree_leaves(tree)))


def _is_active(leaf: Any) -> bool:
    if type(leaf) is Array and leaf.start and leaf.size:
        return True  # without writing out its words
    return isinstance(leaf, Traced) and leaf.is_active()


def _is_real(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind == "f"
    return isinstance(leaf, float)


def _own(leaf: Any) -> Any:
    """`leaf` in memory of its own, and plain unless it has a derivative."""
    if isinstance(leaf, Traced) and not _is_active(leaf):
        return leaf.plain()
    return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf


def _kept(recording: Recording, tree: Any) -> Any:
    def keep(leaf: Any) -> Any:
        return kept(recording, _own(leaf) if isinstance(leaf, Traced) else leaf)

    return optree.tree_map(keep, tree)


def _positions(nondiff_argnums: Any) -> tuple[int, ...]:
    try:
        positions = sorted(map(operator.index, nondiff_argnums))
    except TypeError:
        positions = [-1]
    if min(positions, default=0) < 0 or len(set(positions)) < len(positions):
        cause = f"nondiff_argnums cannot be {nondiff_argnums!r}."
        raise ArgnumsError(describe(cause, "Pass a tuple of distinct positions, such as (0,)."))
    return tuple(positions)


def _check_callable(taker: str, function: Any) -> None:
    if not callable(function):
        cause = f"{taker} needs a function, but got {summary(function)}."
        raise InputTypeError(describe(cause, "Pass the function itself, without calling it."))


def _name(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _code_of(function: Function) -> CodeType | None:
    return getattr(getattr(function, "func", function), "__code__", None)


def _captured(subject: str, function: Function) -> NoReturn:
    cause = f"{subject} used a traced value that is not among the leaves of its arguments."
    fix = "Pass it as an argument, or in a tuple, list or dict, and have bwd return its cotangent."
    _fail(LostDerivativeError, cause, f"{fix}\n{ON_PURPOSE}", function)


def _fail(error: type[FlattapeError], cause: str, fix: str, function: Function) -> NoReturn:
    """Raise, pointing at where the user's `function` is defined."""
    code = _code_of(function)
    line = None if code is None else (code.co_filename, code.co_firstlineno)
    raise refused(error(describe(cause, fix, line)))
