"""pandas objects as passive data. What they give with a traced value follows pandas' rules."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import flattape as ft
from tests.support.checks import check_function

X = np.array([0.7, -1.3])
FRAME = pd.DataFrame(
    {"t": [0.5, 1.5, 2.0, 3.5], "y": [1.2, np.nan, 0.4, 2.2], "group": list("abab")},
    index=[3, 1, 2, 0],
)
NUMBERS = FRAME[["t", "y"]]


def residual(x):
    return FRAME["y"] - x[0] * np.exp(x[1] * FRAME.t)


def in_place(x):
    first = second = residual(x)
    first += x[0]
    return second.sum()


def row_by_row(x):
    out = np.zeros(len(FRAME))
    for i, row in enumerate(FRAME.itertuples()):
        out[i] = x[int(row.group == "a")] * row.t + FRAME.loc[row.Index, "t"]
    return out * FRAME["t"].to_numpy()


@pytest.mark.parametrize(
    "f",
    [
        row_by_row,
        in_place,
        lambda x: np.asarray(x[0] * FRAME.t)[0] + np.asanyarray(x[1] * FRAME.t)[1:] @ FRAME.t[:3],
        lambda x: np.asarray(NUMBERS.fillna(1) * x[0])[0] * np.ascontiguousarray(x[1] * FRAME.t)[3],
        lambda x: np.asarray(x.flat).reshape(2, 1) * np.isnan(np.asarray(residual(x)).sum()),
        lambda x: np.exp(x[0] * FRAME.t).std() + np.square(FRAME.y - x[1]).mean(),
        lambda x: expit(x[0] * FRAME.t)[0] + np.add(FRAME.y, x[0], dtype=float).sum(),
        lambda x: np.clip(FRAME.t, 0, x[0] + 1).std() + divmod(FRAME.y, x[0])[1].sum(),
        lambda x: np.sum(a=residual(x)) + residual(x).clip(5, 0.2).astype(float).sum(),
        lambda x: FRAME.y.fillna(x[0]).mul(x[1]).where(FRAME.t > 1, x[0]).std(),
        lambda x: x[0] * isinstance(residual(x), pd.Series) * pd.api.types.is_scalar(x[1]),
        lambda x: x[0] * pd.notna(x[1]) + round(residual(x)).sum(),
        lambda x: (residual(x) ** 2).sum() + np.sum(residual(x)) + np.mean(residual(x)),
        lambda x: residual(x).std() + 2 * np.std(residual(x)) + residual(x).var(ddof=0),
        lambda x: residual(x).max() * residual(x).min() * residual(x).median(),
        lambda x: residual(x)[0] + 2 * residual(x).iloc[0] + 4 * residual(x).loc[2],
        lambda x: residual(x)[FRAME.group == "a"].to_numpy(),
        lambda x: residual(x)[residual(x) > 1].values,
        lambda x: residual(x).dropna(),
        lambda x: residual(x).cumsum().fillna(x[0]).diff().abs().clip(0.2, 5).sum(),
        lambda x: np.where(FRAME.t > 1, FRAME.t * x[0], x[1]) + np.asarray(x[0] / FRAME.t),
        lambda x: (NUMBERS * x).mean(),
        lambda x: (NUMBERS * x).sum(axis=1) + (NUMBERS * x).t + (NUMBERS * x)["t"].shift().sum(),
        lambda x: (NUMBERS @ x).sum() + NUMBERS.dot(x).mean() + np.dot(NUMBERS.fillna(1), x).sum(),
        lambda x: np.maximum(FRAME.t, x[0]).sum() + sum(FRAME.t * x[1]) + np.nansum(residual(x)),
        lambda x: np.interp(FRAME.t, [0, 4], x) * FRAME.groupby("group").t.mean()["a"],
    ],
)
def test_right(f):
    check_function(f, X, second_order=False)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: residual(x).groupby(FRAME.group).sum(),
        lambda x: residual(x) + FRAME.t.sort_index(),
        lambda x: FRAME.assign(model=x[0] * FRAME.t).model.sum(),
        lambda x: FRAME.copy().__setitem__("model", x[0] * FRAME.t.to_numpy()),
        lambda x: pd.Series(x).std(),
        lambda x: np.subtract(x[0] * FRAME.t.iloc[1:], FRAME.t.iloc[:-1]),
        lambda x: setattr(residual(x), "index", range(4)),
        lambda x: residual(x).shift(1, None, 0, 2.0),
    ],
)
def test_refused(f):
    with pytest.raises(ft.NoRuleError, match=__file__):
        ft.jacobian(f)(X)
