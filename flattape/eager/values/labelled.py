"""Defines `Labelled`, which a pandas object of data gives when it meets a traced value.

A bare traced array would differ from the plain call's result without a word: pandas skips NaNs,
divides a variance by n - 1, and indexes by label. So the result keeps its labels, follows pandas
in the methods below, and refuses the rest. pandas is never imported here.
"""

import operator
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flattape.eager.values.array import wrap
from flattape.eager.values.dispatch import dispatch, rule
from flattape.eager.values.operands import (
    as_real,
    innermost,
    plain,
    require_float64,
    traced_within,
)
from flattape.eager.values.stand_in import Real, RealArray, RealScalar
from flattape.eager.values.traced import LABELLED, Traced, has_labels
from flattape.eager.values.var import COMPARISONS, OPERATOR_UFUNCS

if TYPE_CHECKING:
    import pandas as pd

    Pandas: TypeAlias = pd.Series | pd.DataFrame

_FIX = "Take .to_numpy() of the data, and work with arrays."
_REDUCTIONS: dict[str, Callable[..., Real]] = {
    "sum": np.nansum,
    "prod": np.nanprod,
    "mean": np.nanmean,
    "median": np.nanmedian,
    "min": np.nanmin,
    "max": np.nanmax,
    "var": np.nanvar,
    "std": np.nanstd,
}
_MOVES = (
    "copy drop head reindex rename repeat shift sort_index squeeze tail take to_frame transpose"
)
_ALIGN = "Align the data first."
_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")},
    **{"subtract": operator.sub, "multiply": operator.mul, "div": operator.truediv},
}
ELEMENTWISE_METHODS = {*_ARITHMETIC, "clip", "fillna", "mask", "where"}
_OF_VALUES = "all any argmax argmin count idxmax idxmin isna isnull notna notnull"
_OF_LABELS = "index columns name axes shape ndim size dtype dtypes empty"


class Labelled:
    """A traced array with the labels of a Series or a DataFrame."""

    __array_priority__ = Traced.__array_priority__
    __pandas_priority__ = Traced.__pandas_priority__
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, values: Real, like: "Pandas") -> None:
        vars(self).update(values=values, _like=like)

    values: Traced
    _like: "Pandas"  # has the labels; its entries are not used

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._like)

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type, tuple[Traced, "Pandas"]]:
        return Labelled, (self.values, self._like)

    def _filled(self, entries: np.ndarray | np.generic) -> "Pandas":
        """Return a pandas object with these labels and plain `entries`."""
        like = self._like
        labels = {"name": like.name} if like.ndim == 1 else {"columns": like.columns}
        return type(like)(entries, index=like.index, **labels)

    def plain(self) -> "Pandas":
        return self._filled(plain(self.values))

    def _moved(self, move: "Callable[[Pandas], Pandas | float]") -> "Labelled | RealScalar":
        """Move the entries as `move` moves their positions, which are floats to allow for gaps."""
        moved = move(self._filled(np.arange(float(self.size)).reshape(self.shape)))
        positions = np.nan_to_num(np.asarray(moved, float), nan=-1).astype(int)
        entries = np.append(self.values, np.nan)[positions]
        return Labelled(entries, moved) if positions.ndim else entries

    def to_numpy(
        self, dtype: DTypeLike | None = np.float64, copy: bool = False, **options: RealScalar
    ) -> Real | np.generic:
        if options:
            return self.fillna(options["na_value"]).to_numpy(dtype)
        return self.values.astype(dtype or np.float64, copy=copy)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self.values.__array__(dtype, copy)

    def __len__(self) -> int:
        return len(self._like)

    def __iter__(self) -> Iterator[object]:
        return iter(self.values.tolist() if self.ndim == 1 else self._like)

    def __contains__(self, label: object) -> bool:
        return label in self._like

    def __bool__(self) -> bool:
        return bool(self._like)  # pandas' own error

    def __getitem__(self, key: object) -> "Labelled | RealScalar":
        return self._moved(lambda positions: positions[self._checked(key)])

    def _checked(self, key: object) -> object:
        if callable(key):  # it would be shown positions
            self.values.lack_rule("a function as an index", _FIX)
        return key

    def __setitem__(self, key: object, value: object) -> None:
        self.values.lack_rule("a store into a pandas object", _FIX)

    def __repr__(self) -> str:
        return repr(self.plain())

    iloc = property(lambda self: _Indexer(self, "iloc"))
    loc = property(lambda self: _Indexer(self, "loc"))
    T = property(lambda self: self.transpose())

    def _reduced(
        self, name: str, axis: int | str | None = 0, skipna: bool = True, **options: object
    ) -> "Labelled | Real":
        expected = getattr(self.plain(), name)(axis=axis, skipna=skipna, **options)
        if options.keys() - {"ddof"}:
            self.values.lack_rule(f"pandas' {name} with {', '.join(options)}", _FIX)
        function = _REDUCTIONS[name] if skipna else getattr(np, name)
        options = {"ddof": 1, **options} if name in ("var", "std") else {}
        if not np.ndim(expected):
            return function(self.values, **options)
        return Labelled(function(self.values, int(axis in (1, "columns")), **options), expected)

    def _scanned(
        self, scan: Callable[[Traced, int], RealArray], axis: int | str | None = 0
    ) -> "Labelled":
        scanned = scan(self.values, int(axis in (1, "columns")))
        return Labelled(np.where(np.isnan(self.values), np.nan, scanned), self._like)

    def cumsum(self, axis: int | str | None = 0) -> "Labelled":
        return self._scanned(np.nancumsum, axis)

    def cumprod(self, axis: int | str | None = 0) -> "Labelled":
        return self._scanned(np.nancumprod, axis)

    def diff(self, periods: int = 1) -> Any:
        return np.subtract(self, self.shift(periods))

    def round(self, decimals: int = 0) -> "Pandas":
        return self.plain().round(decimals)

    __round__ = round

    def abs(self) -> Any:
        return np.absolute(self)

    def astype(self, dtype: DTypeLike) -> "Labelled | Pandas":
        values = self.values.astype(dtype)
        return Labelled(values, self._like) if isinstance(values, Traced) else self._filled(values)

    def where(self, cond: ArrayLike, other: ArrayLike = np.nan) -> "Labelled":
        self._check_aligned(cond, other)
        return Labelled(np.where(np.asarray(cond, bool), self.values, as_real(other)), self._like)

    def mask(self, cond: "np.ndarray | Pandas", other: ArrayLike = np.nan) -> "Labelled":
        return self.where(~cond, other)

    def _check_aligned(self, *others: Any) -> None:
        for other in filter(has_labels, others):
            if other.ndim != self.ndim or not all(map(_are_equal, other.axes, self.axes)):
                self.values.lack_rule("pandas objects whose labels differ", _ALIGN)

    def dot(self, other: ArrayLike) -> Any:
        return np.matmul(self, other)

    def clip(self, lower: Any = None, upper: Any = None) -> "Labelled":
        if lower is not None and upper is not None and not np.ndim(lower) + np.ndim(upper):
            lower, upper = sorted([lower, upper])  # as pandas does
        result = self if lower is None else np.fmax(self, lower)
        result = result if upper is None else np.fmin(result, upper)
        return Labelled(np.where(np.isnan(self.values), np.nan, result.values), self._like)

    def fillna(self, value: ArrayLike) -> "Labelled":
        if np.ndim(value):
            self.values.lack_rule("fillna with more than one value", _FIX)
        return Labelled(np.where(np.isnan(self.values), value, self.values), self._like)

    def dropna(self) -> "Labelled":
        is_missing = np.isnan(self.values).reshape(len(self), -1).any(axis=1)
        return self.iloc[~is_missing]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._like, name):
            raise AttributeError(name)
        if name in _OF_LABELS.split():
            return getattr(self._like, name)
        if name in _OF_VALUES.split():
            return getattr(self.plain(), name)
        if name in _REDUCTIONS:
            return partial(self._reduced, name)
        if name in _MOVES.split():
            return partial(self._call_move, name)
        if name in _ARITHMETIC:
            return lambda other: _ARITHMETIC[name](self, other)
        if not hasattr(type(self._like), name):  # a column
            return self[name]
        return self.values.lack_rule(f"pandas' {name}", _FIX)

    def _call_move(self, name: str, *args: object, **options: object) -> "Labelled | RealScalar":
        if options.keys() & {"fill_value", "inplace"} or len(args) > 1:
            self.values.lack_rule(f"pandas' {name} with these options", _FIX)
        return self._moved(lambda positions: getattr(positions, name)(*args, **options))

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
    ) -> object:
        return _with_labels(ufunc if method == "__call__" else (ufunc, method), *inputs, **kwargs)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: Any,
        kwargs: dict[str, Any],
    ) -> object:
        """Do as NumPy does for a pandas object: call its method, or else take its array."""
        if kwargs.get("a") is self:
            args, kwargs = (self,), {key: x for key, x in kwargs.items() if key != "a"}
        name = {"amin": "min", "amax": "max"}.get(function.__name__, function.__name__)
        if (
            args
            and args[0] is self
            and name not in ("dot", "diff", "copy", "shape", "size", "ndim")
        ):
            if name in ("var", "std"):
                kwargs = {"ddof": 0, **kwargs}
            if name in _REDUCTIONS and name != "median":
                return self._reduced(
                    name, *args[1:], **({} if args[1:] else {"axis": None}) | kwargs
                )
            if name != "median" and hasattr(type(self._like), name) and name != "where":
                return getattr(self, name)(*args[1:], **kwargs)
        return dispatch(function, tuple(map(unlabelled, args)), kwargs)


class _Indexer:
    """The `loc` or `iloc` of a `Labelled`, which moves its entries as pandas' own indexer would."""

    def __init__(self, owner: Labelled, name: str) -> None:
        self._owner, self._name = owner, name

    def __getitem__(self, key: object) -> Labelled | RealScalar:
        for part in key if type(key) is tuple else [key]:
            self._owner._checked(part)
        return self._owner._moved(lambda positions: getattr(positions, self._name)[key])

    def __setitem__(self, key: object, value: object) -> None:
        self._owner[key] = value


def _are_equal(labels: "pd.Index", others: "pd.Index") -> bool:
    return labels.equals(others)


def labelled_like(data: "Pandas | Labelled", traced: object) -> Labelled:
    """Wrap a pandas object of data, so that it can be combined with the values in `traced`."""
    if type(data) is Labelled:
        return data
    return Labelled(wrap(innermost(traced_within([traced])), np.array(as_real(data))), data)


def unlabelled(operand: object) -> object:
    return operand.values if type(operand) is Labelled else operand


@rule(LABELLED)
def _with_labels(key: Any, /, *inputs: object, **kwargs: Any) -> object:
    """Apply a ufunc to pandas objects: pandas finds the labels, and the rules the derivatives."""
    arrays = [as_real(operand) for operand in inputs]
    traced = next(traced_within([arrays, list(kwargs.values())]))
    if type(key) is tuple and key[1] == "at":
        return dispatch(key, inputs, kwargs)
    require_float64([traced], kwargs.pop("dtype", None))
    if type(key) is tuple or kwargs:
        traced.lack_rule("this form of a ufunc, with a pandas object", _FIX)
    values = [x.plain() if type(x) is Labelled else plain(x) for x in inputs]
    expected = values[0] @ values[1] if key is np.matmul else key(*values)
    parts = expected if type(expected) is tuple else (expected,)
    if np.asarray(parts[0]).dtype == bool:
        return expected
    labels = [value.axes for value in values if has_labels(value)]
    if key is np.matmul:
        is_aligned = len(labels) < 2 or labels[0][-1].equals(labels[1][0])
    else:
        pairs = (zip(axes[::-1], parts[0].axes[::-1], strict=False) for axes in labels)
        is_aligned = all(own.equals(final) for pair in pairs for own, final in pair)
    if not is_aligned:
        traced.lack_rule("pandas objects whose labels differ", _ALIGN)
    with np.errstate(all="ignore"):
        result = key(*arrays)
    results = tuple(map(_labelled_as, result if type(result) is tuple else [result], parts))
    return results if type(result) is tuple else results[0]


def _labelled_as(result: Real, expected: object) -> object:
    if not has_labels(expected):
        return result
    return Labelled(result, expected) if isinstance(result, Traced) else expected


def _operator(ufunc: Callable[..., object], is_reflected: bool) -> Callable[..., object]:
    def method(*operands: object) -> object:
        with np.errstate(all="ignore"):  # as pandas does
            return _with_labels(ufunc, *(operands[::-1] if is_reflected else operands))

    return method


def _in_place(
    function: Callable[[Labelled, object], Labelled],
) -> Callable[[Labelled, object], Labelled]:
    def method(self: Labelled, other: object) -> Labelled:
        self._check_aligned(result := function(self, other))
        vars(self).update(values=result.values)
        return self

    return method


for _name, _ufunc in (
    OPERATOR_UFUNCS | COMPARISONS | {"matmul": np.matmul, "divmod": np.divmod}
).items():
    setattr(Labelled, f"__{_name}__", _operator(_ufunc, False))
    if _name not in COMPARISONS and _ufunc.nin == 2:
        setattr(Labelled, f"__r{_name}__", _operator(_ufunc, True))
for _name in ("add", "sub", "mul", "truediv", "pow", "mod", "floordiv"):
    setattr(Labelled, f"__i{_name}__", _in_place(getattr(operator, _name)))
