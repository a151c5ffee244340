"""The one detector of changes, and its policies for large arrays."""

from types import SimpleNamespace

import numpy as np
import pytest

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
        (LargeArrays.IGNORED, ["small"]),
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
