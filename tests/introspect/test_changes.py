"""The one detector of changes, and its policies for large arrays."""

from types import SimpleNamespace

import numpy as np
import pytest

import flattape as ft
from flattape.introspect.changes import (
    LARGE_ABOVE,
    ArraySnapshot,
    LargeArrays,
    Snapshot,
    same_contents,
)


@pytest.mark.parametrize("size", [6, 60_000])
def test_contents_are_bits_shape_and_dtype(size):
    array = np.zeros((2, size // 2))
    array[0, 1] = np.nan
    assert same_contents(array, array.copy()) and same_contents(array, array.copy("F"))
    other = array.copy()
    other[-1, -1] = -0.0
    for different in (other, array.reshape(-1), array.view(np.int64)):
        assert not same_contents(array, different)


@pytest.mark.parametrize(
    ("large", "seen"),
    [
        (LargeArrays.WHOLE, ["small", "one entry", "all entries"]),
        (LargeArrays.SAMPLED, ["small", "all entries"]),
        (LargeArrays.HASHED, ["small", "one entry", "all entries"]),
    ],
)
def test_what_each_policy_sees(large, seen):
    arrays = {name: np.zeros(LARGE_ABOVE + 1) for name in ("one entry", "all entries", "nothing")}
    snapshot = ArraySnapshot({"small": (small := np.zeros(LARGE_ABOVE))} | arrays, large)
    small[5001] = arrays["one entry"][5001] = arrays["all entries"][:] = 1.0
    assert snapshot.changed() == seen


def test_objects_arrays_and_globals_are_put_back():
    model, space = SimpleNamespace(rate=1.0, log=[], work=np.zeros(3)), {"count": 1}
    snapshot = Snapshot([model], [(space, "count"), (space, "new")])
    assert snapshot.changed() == []
    model.rate, model.work[1], space["count"], space["new"] = 2.0, 5.0, 2, None
    model.log.append("step")
    found = sorted((type(target).__name__, *names) for target, names in snapshot.changed())
    assert found == [
        ("SimpleNamespace", "rate"),
        ("dict", "count"),
        ("dict", "new"),
        ("list", None),
        ("ndarray",),
    ]
    snapshot.undo()
    assert (model.rate, model.log, model.work.any(), space) == (1.0, [], False, {"count": 1})


def padded(size):
    return np.ones(size, [("t", "f8"), ("y", "f8"), ("s", "f8")])[["t", "s"]]


def strings(size):
    return np.array([f"{i:40}" for i in range(size)], np.dtypes.StringDType())


@pytest.mark.parametrize("large", LargeArrays)
@pytest.mark.parametrize("size", [6, 2 * LARGE_ABOVE])
@pytest.mark.parametrize(
    ("make", "new"),
    [(padded, (1.0, 2.0)), (strings, "x" * 40), (lambda n: np.full(n, 1.5, object), 2.5)],
    ids=["padded", "strings", "objects"],
)
def test_arrays_whose_bits_are_not_their_contents(make, new, size, large):
    array = make(size)
    snapshot = ArraySnapshot({0: array}, large)
    assert snapshot.changed() == []
    array[0] = new
    assert snapshot.changed() == [0]


@pytest.mark.parametrize("make", [padded, strings])
def test_shards_may_share_such_arrays(make):
    def f(p, table):
        return ft.parallel_sum(lambda shard, p, table: shard * p * len(table), [1.0, 2.0], p, table)

    assert [ft.grad(f)(1.0, make(size)) for size in (6, 20_000)] == [18.0, 60_000.0]


TABLE = padded(6)


def test_a_global_with_padding_that_changes_before_the_sweep():
    def f(p):
        y = ft.root(lambda x, p: x - p * TABLE["t"][0], 0.0, p)
        TABLE["t"] += 1.0
        return y

    with pytest.raises(ft.NotRepeatableError):
        ft.grad(f)(0.0)


def test_a_checkpoint_that_writes_to_an_array_of_objects():
    @ft.checkpoint
    def f(p, a):
        a[0] += 1.0
        return p * a[0]

    a = np.array([1.5, 2.5], object)
    assert ft.value_and_grad(f)(2.0, a) == (5.0, 2.5) and a.tolist() == [2.5, 2.5]
