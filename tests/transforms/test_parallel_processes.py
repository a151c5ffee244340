"""What crosses between processes in a `parallel_sum`: classes, exceptions and reports."""

import io
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import flattape as ft

SCRIPT = """
import dataclasses, enum, sys, threading, typing
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import flattape as ft

MISSING, LOCK = object(), threading.Lock()
scale = 1.0

class Group(enum.Enum):
    TREATED, CONTROL = 1, 2

class Base:
    def weight(self):
        return scale

class Derived(Base):
    pass

class Terms(typing.NamedTuple):
    loss: float

class Locked:
    def weight(self):
        with LOCK:
            return 3.0

class Diverged(Exception):
    def __init__(self, group, step):
        super().__init__(f"at step {step}")
        self.group = group

def double(p):
    return 2.0 * p

def term(shard, p, default=None):
    if shard is Group.TREATED or shard is MISSING or shard is double or shard is default:
        return 10.0 * p
    return shard.weight() * p if isinstance(shard, Base) else p

def fails(shard, p):
    raise Diverged(shard, Base().weight())

if __name__ == "__main__":
    with ProcessPoolExecutor(1, get_context(sys.argv[1])) as pool:
        def slope(f, shards, *more):
            return ft.grad(lambda p: ft.parallel_sum(f, shards, p, *more, executor=pool))(1.0)

        assert slope(term, [*Group, MISSING, double]) == 31.0
        scale, marker, method = 5.0, Base(), Base.weight
        assert slope(term, [Derived(), marker], marker) == 15.0
        assert slope(lambda shard, p: shard.weight() * p, [Locked()]) == 3.0
        found = ft.parallel_sum(lambda shard, p: Terms(shard * p), [1, 2], 2.0, executor=pool)
        assert type(found) is Terms and found.loss == 6.0
        try:
            slope(fails, [Group.CONTROL])
        except Diverged as error:
            assert error.group is Group.CONTROL and str(error) == "at step 5.0"
            print("caught")
        assert Base.weight is method
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_scripts_classes_and_objects_keep_their_identity(tmp_path, method):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", method]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout == "caught\n" and not done.returncode, done.stderr


class Pickling:
    """An executor that pickles what a pool of processes would, but needs none."""

    def submit(self, *call):
        future, (job, *args) = Future(), pickle.loads(pickle.dumps(call))
        try:
            future.set_result(pickle.loads(pickle.dumps(job(*args))))
        except Exception as error:
            future.set_exception(pickle.loads(pickle.dumps(error)))
        return future


def test_a_sentinel_and_a_local_exception_class_survive_the_journey():
    missing = object()

    class Stop(Exception):
        def __init__(self, *, shard):
            self.shard = shard

    def f(shard, p):
        if shard is missing:
            raise Stop(shard=shard)
        return p

    with pytest.raises(Stop, match="shard 1 ") as caught:
        ft.grad(lambda p: ft.parallel_sum(f, [object(), missing], p, executor=Pickling()))(1.0)
    assert caught.value.shard is missing


def test_an_exception_keeps_its_slots():
    with pytest.raises(np.exceptions.AxisError, match="axis 3 is out of bounds"):
        ft.parallel_sum(lambda x: x.sum(axis=3), [np.ones(2)], executor=Pickling())


def check_handlers(executor):
    def total(p):
        return ft.parallel_sum(lambda x, p: np.log(p * x).sum(), shards, p, executor=executor)

    def refuse(kind, flags):
        raise ZeroDivisionError(kind)

    shards, seen, log = [np.array([0.0, 1.0]), np.array([2.0, 3.0])], [], io.StringIO()
    with np.errstate(divide="call", call=lambda kind, flags: seen.append(kind)):
        assert total(1.0) == ft.value_and_grad(total)(1.0)[0] == -np.inf
    assert seen == ["divide by zero"] * 2
    with np.errstate(divide="log", call=log):
        total(1.0)
    assert log.getvalue().count("divide by zero") == 1
    with np.errstate(divide="call", call=refuse), pytest.raises(ZeroDivisionError, match="shard 0"):
        total(1.0)


def test_workers_report_to_the_callers_handler():
    with ThreadPoolExecutor(2) as pool:
        for executor in (None, pool, Pickling()):
            check_handlers(executor)


@pytest.mark.slow
def test_processes_report_to_the_callers_handler():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        check_handlers(pool)
