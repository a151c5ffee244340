"""What a jitted function reads and changes outside itself."""

import argparse
import bisect
import dataclasses
import enum
import functools
import itertools
import logging
import random
import sys
import time
import warnings
from collections import Counter, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import optree
import pandas as pd
import pytest
from scipy import interpolate, sparse
from scipy.cluster.vq import kmeans2

import flattape as ft
from flattape.replay.cache import MOST_RETRACES
from tests.support.checks import check_replays, entries, same

X = np.array([0.3, -1.2, 2.0])
SCALE, TABLE, COUNT = 2.0, np.ones(3), 0
this = sys.modules[__name__]
cases = []


@pytest.fixture(autouse=True)
def fresh_globals(monkeypatch):
    for name, value in {"SCALE": 2.0, "TABLE": np.ones(3), "COUNT": 0}.items():
        monkeypatch.setattr(this, name, value)


def case(make):
    """`make` returns a function of an array, and one that changes what that reads."""
    cases.append(make)
    return make


def holding(holder, read, name="k"):
    return lambda x: read(holder) * x, lambda: setattr(holder, name, 5.0)


@case
def global_number():
    return lambda x: SCALE * x, lambda: setattr(this, "SCALE", 3)


@case
def global_array_in_place():
    return lambda x: np.cos(TABLE) * x, lambda: TABLE.fill(2.0)


@case
def global_array_rebound():
    return lambda x: TABLE.sum() * x, lambda: setattr(this, "TABLE", np.arange(4))


@case
def module_attribute():
    return holding(this, lambda module: module.SCALE, "SCALE")


@case
def cell_of_a_helper():
    k = 0.0

    def change():
        nonlocal k
        k = -0.0

    def helper(x):
        return [np.copysign(v, k) for v in x]

    return lambda x: np.array(helper(x)), change


@case
def default_argument():
    def helper(x, k=[1.0]):  # noqa: B006
        return k[0] * x

    return helper, lambda: helper.__defaults__[0].insert(0, 4.0)


@case
def attribute():
    return holding(SimpleNamespace(k=1.0), lambda x: x.k)


@case
def parsed_option():
    return holding(argparse.Namespace(k=1.0), lambda x: vars(x)["k"])


@case
def attribute_that_appears():
    return holding(SimpleNamespace(), lambda x: getattr(x, "k", 1.0) + hasattr(x, "k"))


class Base:
    k = 1.0

    @property
    def twice(self):
        return 2 * self.k

    def __mul__(self, x):
        return self.k * x

    def __iter__(self):
        yield from (self.k, 1.0)

    def __index__(self):
        return int(self.k)


class Derived(Base):
    def __init__(self):
        super().__init__()

    @property
    def twice(self):
        return super().twice + 1


for _read in (lambda x: x.twice, lambda x: x, sum, lambda x: len(range(x))):
    case(lambda read=_read: holding(Derived(), read))


@case
def class_attribute_of_a_new_instance():
    class Own(Base):
        pass

    return lambda x: Own().twice * x, lambda: setattr(Own, "k", 3.0)


@case
def operator_added_to_a_class():
    class Own(Base):
        pass

    own = Own()
    return lambda x: own * x, lambda: setattr(Own, "__mul__", lambda self, x: -x)


@case
def items_of_containers():
    config = {"terms": [1.0, (2, deque([3.0]))], "on": {"a"}}

    def f(x):
        return x * config["terms"][1][1][-1] * len(config["on"])

    return f, lambda: config["terms"][1][1].append(7.0)


@case
def list_that_c_code_reads():
    weights = [1.0, 2.0]
    return lambda x: sum(weights) * np.mean(weights) * x, lambda: weights.append(4.0)


@case
def list_that_a_callback_shares():
    weights = [1.0]
    return (
        lambda x: sum(weights) * ft.checkpoint(lambda w: w[0] * x)(weights),
        lambda: weights.append(4.0),
    )


@case
def objects_that_c_code_compares():
    @dataclasses.dataclass(order=True)
    class Event:
        t: float

    events, now = [Event(1.0), Event(1.2), Event(2.0)], Event(1.5)
    return lambda x: bisect.bisect(events, now) * x, lambda: setattr(events[1], "t", 1.7)


@case
def default_factory():
    table = defaultdict(lambda: 1.0)
    return lambda x: table.default_factory() * x, lambda: setattr(table, "default_factory", float)


@case
def callable_that_is_swapped():
    model = SimpleNamespace(link=functools.partial(np.multiply, 2.0))
    return lambda x: model.link(x), lambda: setattr(model, "link", np.tanh)


@case
def enum_member():
    Mode = enum.Enum("Mode", {"LOW": 1.0, "HIGH": 2.0})
    state = SimpleNamespace(mode=Mode.LOW)
    return lambda x: state.mode.value * x, lambda: setattr(state, "mode", Mode.HIGH)


@case
def column_of_a_table():
    table = pd.DataFrame({"a": [1.0, 2.0, 3.0]})
    return (
        lambda x: table["a"].to_numpy() * table.a.values * x,
        lambda: table.insert(0, "b", 0) or table.update({"a": [5.0] * 3}),
    )


@case
def field_of_a_structured_array():
    rows = np.ones(3, [("t", "f8"), ("n", "i4")])
    return lambda x: rows["t"] * Counter(rows["n"].tolist())[1] * len(rows) * x, lambda: rows[
        "t"
    ].fill(2.0)


@case
def sparse_matrix():
    matrix = sparse.csr_array(np.triu(np.ones((3, 3))))
    return lambda x: matrix.T @ x, lambda: matrix.data.fill(2.0)


@case
def cached_helper():
    @functools.cache
    def table(n):
        return SCALE * np.arange(n)

    return lambda x: table(3) * x, lambda: setattr(this, "SCALE", 7.0) or table.cache_clear()


@case
def silent_logger():
    logger = logging.getLogger("tests.silent")
    return lambda x: logger.debug("at %s", x) or SCALE * x, lambda: setattr(this, "SCALE", 1.0)


@pytest.mark.parametrize("make", cases)
def test_a_change_outside_is_seen(make):
    f, change = make()
    loss = ft.value_and_grad(lambda x: np.sum(np.exp(f(x) / 9)))
    g, before = check_replays(loss, (X,)), loss(X)
    change()
    assert loss(X)[0] != before[0]
    for _ in range(2):
        same(g(X), loss(X))
    assert g.cache.n_traces <= 2


def test_a_captured_array_is_a_live_input():
    g = ft.jit(lambda x: TABLE * x)
    for value in range(30):
        TABLE[1] = value
        same(g(X), TABLE * X)
    assert g.cache.n_traces == 1


@dataclasses.dataclass(frozen=True, slots=True)
class Parameters:
    k: float
    w: np.ndarray


@optree.register_pytree_node_class(namespace=optree.registry.__dict__["__GLOBAL_NAMESPACE"])
class Pair:
    def __init__(self, a, b):
        self.a, self.b = a, b

    def tree_flatten(self):
        return (self.a, self.b), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_new_objects_as_arguments_need_no_new_trace():
    Point = namedtuple("Point", "k w")
    for kind in (Parameters, Point, lambda k, w: SimpleNamespace(k=k, w=w)):
        check_replays(lambda p: p.k * p.w, (kind(1.0, X),), (kind(2.0, -X),))
    check_replays(lambda f: f(X), *[(lambda x, k=k: k * x,) for k in (1.0, 2.0)])
    gradient = ft.grad(lambda p: p.a * np.sum(p.b**2))
    check_replays(lambda p: optree.tree_leaves(gradient(p)), (Pair(1.0, X),), (Pair(2.0, -X),))


def test_an_object_can_be_returned():
    g = ft.jit(lambda x: Parameters(x[0], 2 * x))
    for x in (X, -X):
        same(dataclasses.astuple(g(x)), (x[0], 2 * x))


def test_an_argument_is_told_from_a_captured_object():
    water, oil = Base(), Base()
    check_replays(lambda p: X * (2 if p is water else 1), (oil,), (water,), traces=2)


def test_an_object_that_is_hashed_is_guarded():
    @dataclasses.dataclass(frozen=True)
    class Key:
        n: int

    check_replays(lambda key: X * (key in {Key(1)}), (Key(1),), (Key(2),), traces=2)


# What cannot be replayed. Each returns the function, and one that shows the state.

obstacles = []


def obstacle(make):
    obstacles.append(make)
    return make


@obstacle
def counts_in_a_global():
    def f(x):
        global COUNT
        COUNT += 1  # here
        return COUNT * x

    return f, lambda: COUNT


@obstacle
def counts_in_a_cell():
    count = 0

    def f(x):
        nonlocal count
        count += 1  # here
        return count * x

    return f, lambda: count


@obstacle
def appends_to_a_list():
    history = []

    def f(x):
        history.append(float(ft.stop_gradient(x[0])))  # here
        return len(history) * x

    return f, lambda: history


@obstacle
def sets_an_attribute():
    state = SimpleNamespace(total=np.zeros(3))

    def f(x):
        state.total = state.total + ft.stop_gradient(x)  # here
        return state.total * x

    return f, lambda: state.total


@obstacle
def updates_its_dict():
    state = Base()

    def f(x):
        state.__dict__.update(k=state.k + 1)  # here
        return state.k * x

    return f, lambda: state.k


@obstacle
def writes_to_a_workspace():
    work = np.zeros(3)

    def f(x):
        work[1:] += x[:2]  # here
        return work * x

    return f, lambda: work


@obstacle
def draws_from_a_generator():
    rng = np.random.default_rng(0)
    return lambda x: rng.normal(size=3) * x, rng.random  # here


@obstacle
def draws_from_numpy():
    np.random.seed(0)
    return lambda x: np.random.rand() * x, np.random.rand  # here


@obstacle
def draws_from_python_and_then_gives_up():
    random.seed(0)
    return lambda x: random.gauss(0, 1) * x + 0 * time.time(), random.random  # here


@obstacle
def draws_within_scipy():
    np.random.seed(0)
    return lambda x: kmeans2(np.arange(9.0), 3, minit="points")[0] * x, np.random.rand  # here


@obstacle
def steps_an_iterator():
    counter = itertools.count()
    return lambda x: next(counter) * x, lambda: next(counter)  # here


@obstacle
def changes_a_sparse_matrix():
    matrix = sparse.csr_array(np.eye(3))
    return lambda x: matrix.setdiag(2 * matrix.diagonal()) or matrix @ x, matrix.toarray  # here


@obstacle
def changes_a_spline():
    def f(x):
        spline = interpolate.CubicSpline([0, 1, 2], [0, 1, 4])
        spline.c[-1] += 1.0  # here
        return spline(0.5) * x

    return f, lambda: None


@obstacle
def reads_what_a_callback_writes():
    @ft.custom_vjp
    def solver(x):
        TABLE[:] += 1
        return x

    solver.defvjp(lambda x: (solver(x), None), lambda _, g: (g,))
    return lambda x: solver(x) * TABLE, lambda: TABLE.copy()  # here


@pytest.mark.parametrize("make", obstacles)
def test_what_cannot_be_replayed_runs_afresh_with_one_warning_that_names_the_line(make):
    def outcomes(wrap):
        this.COUNT, this.TABLE = 0, np.ones(3)
        f, state = make()
        g = wrap(ft.value_and_grad(lambda x: np.sum(f(x) ** 2)))
        return [g(k * X) for k in range(1, 5)], state()

    expected = outcomes(lambda f: f)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        same(outcomes(ft.jit), expected)
    assert [(x.category, x.filename) for x in seen] == [(ft.ReplayWarning, __file__)]
    assert "# here" in str(seen[0].message)


def test_printing_happens_at_every_call(capsys):
    g = ft.jit(lambda x: print(f"{x[0]:.1f}", x[1], end="|") or x)
    with pytest.warns(ft.ReplayWarning):
        g(X), g(2 * X)
    assert capsys.readouterr().out == "0.3 -1.2|0.6 -2.4|"


def test_an_argument_is_written_to_as_in_the_plain_call():
    def f(x):
        x[::2] *= 2
        return x.sum()

    g, x = ft.jit(f), X.copy()
    with pytest.warns(ft.ReplayWarning):
        same([g(x), g(x), x], [np.float64(3.4), np.float64(8.0), X * [4, 1, 4]])


def test_each_copy_of_a_column_is_a_new_array():
    table = pd.DataFrame({"a": X})

    def f(x):
        return sum(np.subtract(a := table["a"].to_numpy(copy=True), x, out=a) for _ in range(3))

    with pytest.warns(ft.ReplayWarning):
        same(ft.jit(f)(2 * X), -3 * X)


def test_a_generator_that_is_seeded_inside_is_a_constant():
    check_replays(lambda x: np.random.default_rng(1).normal(size=3) * x, (X,), (-X,))


def test_a_function_that_keeps_retracing_warns_once_and_recovers():
    def f(x):
        return int(100 * x) * x  # here

    g = ft.jit(f)
    with pytest.warns(ft.ReplayWarning, match=r"(?s)keeps needing a new trace.*# here") as seen:
        for x in np.linspace(1, 2, 3 * MOST_RETRACES).tolist():
            assert g(x) == f(x)
    assert len(seen) == 1
    assert g.cache.n_traces < 1.2 * MOST_RETRACES  # most later calls are plain ones
    assert [g(7.0) for _ in range(20)] == [4900.0] * 20
    assert entries(f, lambda: g(7.0)) == 0


def test_a_function_that_always_handles_an_error_warns_once():
    def f(x):
        try:
            return {}["k"]  # here
        except KeyError:
            return 2 * x

    g = ft.jit(f)
    with pytest.warns(ft.ReplayWarning, match="(?s)handles a KeyError.*# here") as seen:
        assert [g(1.0) for _ in range(30)] == [2.0] * 30
    assert len(seen) == 1


def test_an_error_leaves_the_state_of_the_plain_call_and_the_next_call_works():
    log = []

    def f(x):
        if x < 0:
            log.append(x)
            raise ValueError("negative")
        return 2 * x

    g = ft.jit(f)
    with pytest.raises(ValueError, match="negative"):
        g(-1.0)
    assert (log, g(1.0), g(2.0), g.cache.n_replays) == ([-1.0], 2.0, 4.0, 1)
