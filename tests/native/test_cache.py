"""The disk cache of twins, as second processes see it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from numba import njit
from numba.experimental import jitclass
from numba.extending import overload

import flattape as ft
from flattape.native.cache import disk
from flattape.native.twins import build, twin

HELPER = """
import os
import numpy as np
from numba import njit
SCALE = float(os.environ.get("SCALE", 2))
@njit(cache=True)
def scaled(a):
    return {} * a
"""
SCRIPT = """
import collections, json, sys
import numpy as np, flattape as ft, helper
from numba import njit
Aux = collections.namedtuple("Aux", "half")
class Negative(Exception): pass

@njit
def f(x, narrow):
    if x[0] < 0:
        raise Negative(x[0])
    y = float(np.float32(x[0])) if narrow else x[0]
    return helper.scaled(y) * helper.SCALE, Aux(x / 2)

g = ft.grad(f, has_aux=True)
gradient, aux = g(np.ones(1), False)
assert type(aux) is Aux
try:
    g(-np.ones(1), False)
except Negative as error:
    assert error.args == (-1.0,)
try:
    g(np.ones(1), True)
except ft.LostDerivativeError as error:
    assert "np.float32(x[0])" in str(error)
print(json.dumps([gradient[0], "flattape.native.twins.build" in sys.modules]))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATTAPE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def start(tmp_path, folder):
    """Starts a process, which prints its gradient and whether it had to compile."""
    (tmp_path / "helper.py").write_text(HELPER.format(3))
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-B", "script.py"]
    return lambda **variables: subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | variables, stdout=subprocess.PIPE, text=True
    )


def outcome(process):
    return json.loads(process.communicate(timeout=200)[0])


@pytest.mark.slow
def test_later_processes(start, tmp_path, folder):
    together = [start() for _ in range(3)]
    assert [outcome(process)[0] for process in together] == [6.0] * 3
    assert len(list(folder.iterdir())) == 4  # a twin, its door, the sweep and the test for ties
    assert outcome(start()) == [6.0, False]
    assert outcome(start(SCALE="5")) == [15.0, True]
    (tmp_path / "helper.py").write_text(HELPER.format(4.5))
    assert outcome(start()) == [9.0, True]


STALE = """
import os, flattape as ft
from numba import njit
SCALE = float(os.environ["SCALE"])
@njit(cache=True)
def scaled(a):
    return SCALE * a
f = njit(lambda a: scaled(a))
try:
    print(f"[{ft.grad(f)(1.0)}, {len(f.signatures)}]")
except ft.FrozenGlobalError:
    print('"refused"')
"""


@pytest.mark.slow
def test_a_callee_that_numba_loads_from_its_own_cache(start, tmp_path):
    (tmp_path / "script.py").write_text(STALE)
    assert outcome(start(SCALE="2")) == [2.0, 1]  # it has made a trial call
    assert outcome(start(SCALE="2")) == [2.0, 0]
    assert outcome(start(SCALE="5")) == "refused"  # the plain call would still use 2


@pytest.fixture
def compiles(monkeypatch):
    """Gives the gradient of a new dispatcher for `f` at 1, and whether that was compiled."""
    calls, build_ir = [], build.build_ir
    monkeypatch.setattr(build, "build_ir", lambda *args: calls.append(1) or build_ir(*args))

    def run(f):
        calls.clear()
        return ft.grad(njit(f))(1.0), bool(calls)

    return run


def times(factor):
    return lambda x: np.sum(factor * np.ones(1) * x)


def test_a_captured_constant_or_array_changes_the_key(folder, compiles):
    table = np.array([2.0])
    assert [compiles(times(c)) for c in (2.0, 2.0, 3.0)] == [(2, True), (2, False), (3, True)]
    assert [compiles(times(table)) for _ in range(2)] == [(2, True), (2, False)]
    table[0] = 7.0
    assert compiles(times(table)) == (7, True)


FACTOR = 2.0


def stub(x):
    pass


@overload(stub)
def _stub(x):
    return lambda x: FACTOR * x


def test_what_an_overload_reads_changes_the_key(folder, compiles, monkeypatch):
    def f(x):
        return stub(x)

    assert [compiles(f) for _ in range(2)] == [(2, True), (2, False)]
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 5.0)
    assert [compiles(f) for _ in range(2)] == [(5, True), (5, False)]


def test_defaults_and_methods_change_the_key(folder, compiles):
    def with_default(factor):
        return lambda x, factor=factor: factor * x

    def with_method(factor):
        @jitclass([])
        class Scale:
            def __init__(self):
                pass

            def of(self, x):
                return factor * x

        return lambda x: Scale().of(x)

    for make in (with_default, with_method):
        assert [compiles(make(c)) for c in (2.0, 3.0)] == [(2, True), (3, True)]


def from_outside(x):
    pass


@overload(from_outside)
def _from_outside(x):
    factor = float(os.environ["FACTOR"])
    return lambda x: factor * x


def test_what_cannot_be_fingerprinted_is_not_cached(folder, compiles, monkeypatch):
    monkeypatch.setenv("FACTOR", "4")
    assert compiles(lambda x: from_outside(x)) == (4, True)
    assert compiles(lambda x, module=sys.modules[__name__]: module.FACTOR * x) == (2, True)
    assert not folder.exists()


def test_a_rule_or_a_version_changes_the_key(folder, compiles, monkeypatch):
    from dataclasses import replace

    from flattape.native.cache import sources
    from flattape.ops.table import BY_NAME

    assert [compiles(times(2.0))[1] for _ in range(2)] == [True, False]
    monkeypatch.setitem(BY_NAME, "tanh", replace(BY_NAME["tanh"], partials=["1 - out * out"]))
    assert [compiles(times(2.0))[1] for _ in range(2)] == [True, False]
    monkeypatch.setattr(np, "__version__", "2.99.0")
    monkeypatch.setattr(sources, "_platform", sources._platform.__wrapped__)
    assert compiles(times(2.0))[1]


def test_code_that_holds_an_address_is_not_cached(folder, compiles):
    large = np.ones(200_000)
    assert [compiles(lambda x: large[0] * x) for _ in range(2)] == [(1, True)] * 2
    assert not folder.exists()


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-999] + bytes(999)]
)
def test_a_damaged_entry_is_rebuilt(folder, compiles, damage):
    compiles(times(2.0))
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [compiles(times(2.0)) for _ in range(2)] == [(2, True), (2, False)]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_an_entry_that_others_can_write_is_rebuilt(folder, compiles):
    compiles(times(2.0))
    for path in folder.iterdir():
        path.chmod(0o664)
    assert [compiles(times(2.0)) for _ in range(2)] == [(2, True), (2, False)]


def test_a_folder_that_cannot_be_written(folder, compiles, monkeypatch):
    def denied(*args, **kwargs):
        raise PermissionError

    compiles(times(2.0))
    with monkeypatch.context() as patch:  # permissions mean nothing to root
        patch.setattr(os, "open", denied)
        patch.setattr(os, "utime", denied)
        assert [compiles(times(c)) for c in (2.0, 3.0)] == [(2, False), (3, True)]
    monkeypatch.setenv("FLATTAPE_CACHE_DIR", str(next(folder.iterdir()) / "below a file"))
    assert compiles(times(2.0)) == (2, True)


def test_the_size_is_bounded_and_other_files_are_left(folder, monkeypatch):
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(9000))
    monkeypatch.setenv("FLATTAPE_CACHE_BYTES", "3500")
    for age, key in enumerate("abcde"):
        disk.write(key, [], bytes(1000))
        os.utime(folder / f"flattape-{key}", (age, age))
        assert disk.read("a", []) == bytes(1000)  # which keeps it recent
    assert sorted(path.name[-1] for path in folder.iterdir()) == ["a", "d", "e", "t"]
    monkeypatch.setenv("FLATTAPE_CACHE_BYTES", "0")
    assert disk.read("a", []) is None
    monkeypatch.setenv("FLATTAPE_CACHE_BYTES", "plenty")
    with pytest.raises(ft.ArgumentError, match="FLATTAPE_CACHE_BYTES"):
        disk.read("a", [])


def test_a_function_and_its_twins_can_be_collected(folder):
    import gc

    before = len(twin._twins)
    assert ft.grad(njit(times(2.0)))(1.0) == 2.0
    gc.collect()
    assert len(twin._twins) <= before
