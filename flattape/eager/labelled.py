"""What a pandas object of data gives when it is combined with a traced value.

A bare traced array would differ from the plain call's result without a word: pandas skips NaNs,
divides a variance by n - 1, and indexes by label. So the result keeps its labels, follows pandas
in the methods below, and refuses the rest. pandas is never imported here.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from flattape.eager.dispatch import dispatch, rule
from flattape.eager.operands import array_behind, as_real, plain
from flattape.eager.traced import LABELLED, Traced, has_labels
from flattape.eager.var import COMPARISONS, OPERATOR_UFUNCS

_FIX = "Take .to_numpy() of the data, and work with arrays."
_REDUCTIONS = {
    "sum": np.nansum,
    "prod": np.nanprod,
    "mean": np.nanmean,
    "median": np.nanmedian,
    "min": np.nanmin,
    "max": np.nanmax,
    "var": np.nanvar,
    "std": np.nanstd,
}
_MOVES = "copy head tail shift sort_index squeeze transpose reindex take drop rename to_frame"
_OF_VALUES = "all any argmax argmin count idxmax idxmin isna isnull notna notnull"
_OF_LABELS = "index columns name axes shape ndim size dtype dtypes empty"


class Labelled:
    """A traced array with the labels of a Series or a DataFrame."""

    __array_priority__ = Traced.__array_priority__
    __pandas_priority__ = Traced.__pandas_priority__
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, values: Any, like: Any) -> None:
        self.values, self._like = values, like

    def _filled(self, entries: np.ndarray) -> Any:
        like = self._like
        labels = {"name": like.name} if like.ndim == 1 else {"columns": like.columns}
        return type(like)(entries, index=like.index, **labels)

    def plain(self) -> Any:
        return self._filled(plain(self.values))

    def _moved(self, move: Callable[[Any], Any]) -> Any:
        """pandas moves the entries' positions, as floats so that it can mark gaps."""
        moved = move(self._filled(np.arange(float(self.size)).reshape(self.shape)))
        positions = np.nan_to_num(np.asarray(moved, float), nan=-1).astype(int)
        entries = np.append(self.values, np.nan)[positions]
        return Labelled(entries, moved) if positions.ndim else entries

    def to_numpy(self, dtype: Any = np.float64, copy: bool = False) -> Any:
        return self.values.astype(dtype or np.float64, copy=copy)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.values.__array__(dtype, copy)

    def __len__(self) -> int:
        return len(self._like)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values.tolist() if self.ndim == 1 else self._like)

    def __contains__(self, label: Any) -> bool:
        return label in self._like

    def __bool__(self) -> bool:
        return bool(self._like)  # pandas' own error

    def __getitem__(self, key: Any) -> Any:
        return self._moved(lambda positions: positions[self._checked(key)])

    def _checked(self, key: Any) -> Any:
        if callable(key):  # it would be shown positions
            self.values.lack_rule("a function as an index", _FIX)
        return key

    def __setitem__(self, key: Any, value: Any) -> None:
        self.values.lack_rule("a store into a pandas object", _FIX)

    def __repr__(self) -> str:
        return repr(self.plain())

    iloc = property(lambda self: _Indexer(self, "iloc"))
    loc = property(lambda self: _Indexer(self, "loc"))
    T = property(lambda self: self.transpose())

    def _reduced(self, name: str, axis: Any = 0, skipna: bool = True, **options: Any) -> Any:
        expected = getattr(self.plain(), name)(axis=axis, skipna=skipna, **options)
        if options.keys() - {"ddof"}:
            self.values.lack_rule(f"pandas' {name} with {', '.join(options)}", _FIX)
        function: Any = _REDUCTIONS[name] if skipna else getattr(np, name)
        options = {"ddof": 1, **options} if name in ("var", "std") else {}
        if not np.ndim(expected):
            return function(self.values, **options)
        return Labelled(function(self.values, int(axis in (1, "columns")), **options), expected)

    def _scanned(self, scan: Any, axis: Any = 0) -> "Labelled":
        scanned = scan(self.values, int(axis in (1, "columns")))
        return Labelled(np.where(np.isnan(self.values), np.nan, scanned), self._like)

    def cumsum(self, axis: Any = 0) -> "Labelled":
        return self._scanned(np.nancumsum, axis)

    def cumprod(self, axis: Any = 0) -> "Labelled":
        return self._scanned(np.nancumprod, axis)

    def diff(self, periods: int = 1) -> Any:
        return np.subtract(self, self.shift(periods))

    def abs(self) -> Any:
        return np.absolute(self)

    def pow(self, other: Any) -> Any:
        return np.power(self, other)

    def dot(self, other: Any) -> Any:
        return np.matmul(self, other)

    def clip(self, lower: Any = None, upper: Any = None) -> Any:
        result = self if lower is None else np.fmax(self, lower)
        result = result if upper is None else np.fmin(result, upper)
        return Labelled(np.where(np.isnan(self.values), np.nan, result.values), self._like)

    def fillna(self, value: float) -> "Labelled":
        if np.ndim(value):
            self.values.lack_rule("fillna with more than one value", _FIX)
        return Labelled(np.where(np.isnan(self.values), value, self.values), self._like)

    def dropna(self) -> Any:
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
        if not hasattr(type(self._like), name):  # a column
            return self[name]
        return self.values.lack_rule(f"pandas' {name}", _FIX)

    def _call_move(self, name: str, *args: Any, **options: Any) -> Any:
        if options.keys() & {"fill_value", "inplace"}:
            self.values.lack_rule(f"pandas' {name} with {', '.join(options)}", _FIX)
        return self._moved(lambda positions: getattr(positions, name)(*args, **options))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _with_labels(ufunc if method == "__call__" else (ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy calls a pandas object's method if it has one, and else takes its array."""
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
        return dispatch(function, tuple(map(_unlabelled, args)), kwargs)


class _Indexer:
    def __init__(self, owner: Labelled, name: str) -> None:
        self._owner, self._name = owner, name

    def __getitem__(self, key: Any) -> Any:
        for part in key if type(key) is tuple else [key]:
            self._owner._checked(part)
        return self._owner._moved(lambda positions: getattr(positions, self._name)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._owner[key] = value


def _unlabelled(operand: Any) -> Any:
    return operand.values if type(operand) is Labelled else operand


@rule(LABELLED)
def _with_labels(key: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    """pandas works out the result's labels from the values, and we the derivatives."""
    arrays = [as_real(operand) for operand in inputs]
    if type(key) is tuple or kwargs or key.nout > 1:
        if type(key) is tuple and key[1] == "reduce":
            arrays[0].lack_rule("a ufunc's reduce over a pandas object", _FIX)
        return dispatch(
            key, tuple(inputs if type(key) is tuple and key[1] == "at" else arrays), kwargs
        )
    values = [x.plain() if type(x) is Labelled else plain(x) for x in inputs]
    expected = values[0] @ values[1] if key is np.matmul else key(*values)
    if np.asarray(expected).dtype == bool:
        return expected
    labels = [value.axes for value in values if has_labels(value)]
    if key is np.matmul:
        is_aligned = len(labels) < 2 or labels[0][-1].equals(labels[1][0])
    else:
        pairs = (zip(axes[::-1], expected.axes[::-1], strict=False) for axes in labels)
        is_aligned = all(own.equals(wanted) for pair in pairs for own, wanted in pair)
    if not is_aligned:
        traced = next(array for array in arrays if isinstance(array, Traced))
        traced.lack_rule("pandas objects whose labels differ", "Align the data first.")
    with np.errstate(all="ignore"):
        result = key(*arrays)
    return Labelled(result, expected) if has_labels(expected) else result


def _operator(ufunc: Any, is_reflected: bool) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        with np.errstate(all="ignore"):  # as pandas does
            return _with_labels(ufunc, *(operands[::-1] if is_reflected else operands))

    return method


for _name, _ufunc in (OPERATOR_UFUNCS | COMPARISONS | {"matmul": np.matmul}).items():
    setattr(Labelled, f"__{_name}__", _operator(_ufunc, False))
    if _name not in COMPARISONS and _ufunc.nin == 2:
        setattr(Labelled, f"__r{_name}__", _operator(_ufunc, True))
array_behind[Labelled] = _unlabelled
