"""Attempts to get a handle past the hooks. Each is right or refused, and leaves numbers behind.

A probe gets `a`, a plain array of the caller's, and `fill`, which stores traced values in it. To
code that is not lifted those are NaNs, which `peek` would turn into a plausible number.
"""

import array
import bisect
import collections
import contextlib
import contextvars
import copy
import ctypes
import dataclasses
import functools
import heapq
import itertools
import json
import logging
import math
import operator
import pickle
import statistics
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
from numba import njit

import flattape as ft
from tests.support.checks import by_differences, close

X = np.array([0.7, -1.3, 2.1])
RIGHT, REFUSED = [], []
SHARED = types.SimpleNamespace(a=None)


def right(probe):
    RIGHT.append(probe)


def refused(probe):
    REFUSED.append(probe)


def peek(a):
    return np.nansum(a) + np.argmax(a)


class Box:
    def __init__(self, a):
        self.a = a

    total = property(lambda self: peek(self.a))
    cached = functools.cached_property(lambda self: peek(self.a))

    def __bool__(self):
        return bool(self.a[0] > 0)

    def __len__(self):
        return int(np.sum(self.a > 0))

    def __float__(self):
        return float(peek(self.a))

    def __neg__(self):
        return -peek(self.a)

    def __abs__(self):
        return abs(peek(self.a))

    def __add__(self, other):
        return peek(self.a) + other

    __radd__ = __add__

    def __lt__(self, other):
        return peek(self.a) < (peek(other.a) if isinstance(other, Box) else other)

    def __eq__(self, other):
        return bool(self.a[0] > other)

    def __contains__(self, other):
        return bool(self.a[0] > other)

    def __getitem__(self, key):
        return peek(self.a[key:])

    def __setitem__(self, key, value):
        self.a[key] = value * peek(self.a)

    def __delitem__(self, key):
        self.a[key] = peek(self.a)

    def __iter__(self):
        yield peek(self.a)

    def __call__(self):
        return peek(self.a)

    def __getattr__(self, name):
        if name != "missing":
            raise AttributeError(name)
        return peek(self.a)

    def __enter__(self):
        return peek(self.a)

    def __exit__(self, *error):
        self.a[0] = peek(self.a)


class Child(Box):
    @property
    def total(self):
        return 2 * super().total

    @total.setter
    def total(self, value):
        self.a[1] = value * peek(self.a)


class Convertible:
    def __init__(self, a):
        self.a = a

    def __array__(self, dtype=None, copy=None):
        return np.fmax(self.a, 0.0)


class Countdown:
    def __init__(self, a):
        self.a, self.left = a, 2

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return peek(self.a)


@dataclasses.dataclass
class State:
    a: np.ndarray
    level: float = 0.0

    def __post_init__(self):
        self.level = peek(self.a)


@njit
def compiled_peek(a):
    return np.nansum(a)


RIGHT += [
    lambda a, fill: np.nansum(fill()),
    lambda a, fill: compiled_peek(fill()),
    lambda a, fill: np.sum(a[fill() > 0]),
    lambda a, fill: fill()[a.argmax()],
    lambda a, fill: fill().max() + max(a) + min(a) + sum(a),
    lambda a, fill: np.sum(a * fill()),
    lambda a, fill: np.sum(-fill()) + np.sum(abs(a)) + np.sum(+a),
    lambda a, fill: sorted(fill())[0] * sorted(a, key=abs)[0],
    lambda a, fill: fill().tolist()[0] + a.item(1) + a.flat[2] + list(a.flat)[0],  # noqa: RUF015
    lambda a, fill: np.ndarray.sum(fill()) + np.add.reduce(a),
    lambda a, fill: np.sum([fill(), a]) + np.max(np.array([a, -a])),
    lambda a, fill: np.concatenate((fill(), a))[1],
    lambda a, fill: np.nansum(a=fill()) + np.nansum(*[a]) + np.nansum(**{"a": a}),
    lambda a, fill: math.hypot(*fill()) + math.fsum(a) + math.prod(a),
    lambda a, fill: [*fill()][1] + (*a,)[2],
    lambda a, fill: peek(fill().T.reshape(3, 1).base),
    lambda a, fill: peek(fill()[[0, 2]]) + peek(a[::-1]) + peek(a.copy()) + peek(a.astype(float)),
    lambda a, fill: peek(copy.copy(fill())) + peek(copy.deepcopy({"k": [a]})["k"][0]),
    lambda a, fill: copy.deepcopy(State(fill())).a[0] + dataclasses.replace(State(a)).level,
    lambda a, fill: sum(map(peek, [fill(), a])) + functools.reduce(operator.add, [a, a])[0],
    lambda a, fill: peek(sum([fill(), a])) + peek(sum(a * k for k in range(2))),
    lambda a, fill: functools.partial(peek, fill())() + operator.itemgetter(1)(a),
    lambda a, fill: sum(itertools.accumulate(fill())) + sum(itertools.chain(a, reversed(a))),
    lambda a, fill: sum(filter(lambda v: v > 0, fill())) + any(a > 2) + all(v > -2 for v in a),
    lambda a, fill: (0.7 in fill()) * 0.0 + statistics.fmean(a),
    lambda a, fill: (fill()[0] if a[:1] else 0.0) + (a[0:1] and a[1]),
    lambda a, fill: np.ones(3).dot(fill()) + np.ones(3) @ a,
    lambda a, fill: np.fromiter(fill(), float)[1] + np.vectorize(max)(a, 0.0).sum(),
    lambda a, fill: np.searchsorted(np.arange(3.0), fill()) @ a,
    lambda a, fill: sum(v for _, v in np.ndenumerate(fill())),
    lambda a, fill: np.lib.stride_tricks.as_strided(fill(), (2, 2), (8, 8)).max(),
    lambda a, fill: Box(fill()).total + Box(a).cached + Child(a).total + Box(a).missing,
    lambda a, fill: fill()[0] * (Box(a) and 2.0) * (not Box(a) or 3.0) * len(Box(a)),
    lambda a, fill: float(Box(fill())) + math.exp(Box(a)) - Box(a).__neg__() + abs(Box(a)),
    lambda a, fill: (Box(fill()) + 1.0) * (1.0 + Box(a)) * -Box(a),
    lambda a, fill: fill()[0] * (Box(a) < 9.0) * (Box(a) == 0.0) * (0.0 in Box(a)),
    lambda a, fill: fill()[0] * (1 + (Box(a) != 0.0)) + max([Box(-a), Box(a)]).total,
    lambda a, fill: Box(fill())[1] + Box(a)() + sum(Box(a)) + sum(Countdown(a)),
    lambda a, fill: getattr(Box(fill()), "total") + operator.attrgetter("total")(Box(a)),  # noqa: B009
    lambda a, fill: np.sum(Convertible(fill())) + np.asarray(Convertible(a))[2],
    lambda a, fill: fill()[0] * collections.defaultdict(lambda: peek(a))["k"],
    lambda a, fill: fill()[0] * (f"{a} {a!r}" + str([a]) + "%s" % (a,)).count("0.3"),  # noqa: UP031
    lambda a, fill: ft.stop_gradient(fill())[0] * 0.0 + a[0] + ft.grad(lambda y: y * a[1])(1.0),
    lambda a, fill: ft.grad(lambda y: np.sum(y**3))(fill())[1],
    lambda a, fill: fill()[0] + [Box(a)].count(0.0) + [1.0, Box(a)].index(0.0, 1),
    lambda a, fill: fill()[0] + bool([a[:1]] < [a[2:]]) + ((1, a[:1], 2) >= (1, a[:1])),
    lambda a, fill: fill()[0] + bisect.bisect([Box(a)], Box(a + 1)),
]
REFUSED += [
    lambda a, fill: np.nansum(np.frombuffer(fill().data)) * 0 + memoryview(a)[0],
    lambda a, fill: float(fill().view(np.int64)[0]),
    lambda a, fill: len(fill().tobytes()),
    lambda a, fill: np.nansum(pickle.loads(pickle.dumps(fill()))),
    lambda a, fill: np.nansum(pickle.loads(pickle.dumps({"k": fill()}))["k"]),
    lambda a, fill: np.nansum(scipy.ndimage.maximum_filter(fill(), 2)),
    lambda a, fill: np.nansum(fill().astype(np.float32)),
    lambda a, fill: np.ma.masked_invalid(fill()).sum(),
    lambda a, fill: np.nansum(np.fft.fft(fill()).real),
    lambda a, fill: array.array("d", fill())[0],
    lambda a, fill: fill()[0] + eval("np.nansum(a)"),
    lambda a, fill: fill()[0] + CACHED(Holder(a)),
    lambda a, fill: ragged(fill(), a[::-1]).sum()[0],
    lambda a, fill: fill()[0] * len(set().union(a)),
    lambda a, fill: fill()[0] + ThreadPoolExecutor(1).submit(lambda: peek(a)).result(),
    lambda a, fill: fill()[0] + operator.methodcaller("__call__")(Box(a)),
]


class Holder:
    def __init__(self, a):
        self.a = a

    @functools.cached_property
    def total(self):
        return peek(self.a)

    def __repr__(self):
        return f"Holder({self.total:.2f})"


def ragged(*arrays):
    objects = np.empty(len(arrays), object)
    for i, item in enumerate(arrays):
        objects[i] = np.zeros(1)
        objects[i] = item
    return objects


CACHED = functools.cache(lambda holder: peek(holder.a))
CACHED_GLOBAL = functools.cache(lambda: read_global())


@right
def printing_that_computes(a, fill):
    holder = Holder(fill())
    assert "nan" not in f"{holder} {[holder]} {types.SimpleNamespace(a=a)}" + json.dumps(a.tolist())
    "".join(str(a.__imul__(2.0)) for _ in range(2))
    return holder.total + peek(a)


@right
def caches_made_inside(a, fill):
    @functools.lru_cache(maxsize=None)  # noqa: UP033
    def level(n):
        return peek(a) if n == 0 else math.sin(level(n - 1)) + level(n - 1)

    fill()
    return level(3)


@right
def arrays_of_arrays_keep_their_items(a, fill):
    objects = ragged(a, a[:2])
    fill()
    return peek(objects[0]) + peek(objects[1])


@right
def descriptors_of_classes(a, fill):
    class Computed:
        def __get__(self, instance, owner):
            return peek(a)

    class Local:
        value = Computed()

        def __class_getitem__(cls, key):
            return peek(a[key:])

    fill()
    return Local.value + Local[1]


@refused
def context_variable(a, fill):
    variable = contextvars.ContextVar("variable")
    variable.set(a)
    return fill()[0] + contextvars.copy_context().run(lambda: peek(variable.get()))


@right
def views_made_before(a, fill):
    window, row = np.lib.stride_tricks.sliding_window_view(a, 2), a[None]
    fill()
    return peek(window) + peek(row)


@right
def alias_through_the_buffer_protocol(a, fill):
    alias = np.frombuffer(a.data)
    fill()
    return peek(alias)


@right
def alias_through_ctypes(a, fill):
    alias = np.ctypeslib.as_array((ctypes.c_double * 3).from_address(a.ctypes.data))
    fill()
    return peek(alias)


@right
def methods_bound_before(a, fill):
    largest, entry = a.argmax, a.__getitem__
    fill()
    return entry(largest())


@right
def iterators_made_before(a, fill):
    entries, pairs, flat, back = iter(a), enumerate(zip(a, a, strict=True)), a.flat, reversed(a)
    fill()
    return (next(entries) > 0) * next(pairs)[1][0] * next(flat) * max(back) * max(entries)


@right
def write_in_mid_loop(a, fill):
    total = 0.0
    for value in a:
        total += value if value > 0 else 0.0
        fill()
    return total


@right
def generator_that_fills_as_it_is_consumed(a, fill):
    return max(fill()[i : i + 1] for i in range(3))[0] + np.nansum(sum(fill() for _ in "ab"))


@right
def unpacking_and_splicing(a, fill):
    first, *rest = fill()
    items = [0.0]
    items[:1] = a
    items.extend(a)
    return max(first, *rest) + max(items) + max(dict(zip("abc", a, strict=True)).values())


@right
def copies_into_other_plain_arrays(a, fill):
    b, c, d, e = np.zeros((4, 3))
    b[:] = fill()
    np.multiply(a, 2.0, out=c)
    np.copyto(d, a)
    e += a
    return peek(b) + peek(c) + peek(d) + peek(e)


@right
def in_place_methods(a, fill):
    fill().sort()
    a.put([0], a[2])
    a.flat[1] = a[0] * a[1]
    b = np.zeros(2)
    b.fill(a[1])
    b.flat = [a[0], b[0]]
    return a[0] + 2 * peek(b)


@right
def special_methods_that_write(a, fill):
    box = Child(fill())
    box[0] = 0.5
    box.total = 0.1
    del box[2]
    with box as inside:
        a[1] = inside * 0.1
    return peek(a)


@right
def global_read_by_a_helper(a, fill):
    SHARED.a = fill()
    return read_global()


def read_global():
    return peek(SHARED.a)


@right
def decorators_and_context_managers(a, fill):
    fill()

    @lambda function: function()
    def called_at_once():
        return peek(a)

    @contextlib.contextmanager
    def scope():
        yield peek(a)

    @functools.singledispatch
    def generic(value):
        return peek(value)

    with scope() as inside:
        return called_at_once + inside + generic(a)


@right
def weak_references(a, fill):
    box = Box(fill())
    return weakref.proxy(box).total + peek(weakref.ref(a)())


@right
def kept_in_containers(a, fill):
    queue, heap = collections.deque([fill()]), []
    heapq.heappush(heap, (a[1], "k"))
    pair = collections.namedtuple("Pair", "left right")(a, 1.0)
    assert queue[0] is a and pair.left is a and np.asarray(a) is a and np.add(a, 0, out=a) is a
    return peek(queue.pop()) + heap[0][0] + peek(pair._replace(right=2.0).left)


@right
def logging_and_printing(a, fill):
    logging.getLogger("probe").debug("%f %s", fill()[0], a)
    print(a, [a], "%.3f" % a[0])  # noqa: UP031
    assert "nan" not in f"{a}{[a]}{State(a)}{a[0]:.3f}" + "{}".format([a])  # noqa: UP032
    return a[0]


@right
def made_read_only_afterwards(a, fill):
    fill().flags.writeable = False
    return peek(a)


@right
def handed_to_compiled_code_once_it_holds_numbers_again(a, fill):
    first = fill()[0]
    a[:] = 2.0
    return first * compiled_peek(a)


@refused
def swallowed_refusal(a, fill):
    try:
        return np.nansum(scipy.ndimage.maximum_filter(fill(), 2))
    except Exception:
        return 0.0


@refused
def memoryview_made_before(a, fill):
    memory = memoryview(a)
    return fill()[0] + (memory[0] > 0)


@refused
def pointer_made_before(a, fill):
    pointer = a.ctypes.data_as(ctypes.POINTER(ctypes.c_double))
    return fill()[0] + (pointer[0] > 0)


@refused
def integer_view_made_before(a, fill):
    bits = a.view(np.int64)
    return fill()[0] * (bits[1] < 0)


@refused
def masked_view_made_before(a, fill):
    masked = np.ma.array(a)
    return fill()[0] + masked.max()


@refused
def series_made_before(a, fill):
    series = pd.Series(a, copy=False)
    return fill()[0] + series.sum()


@refused
def nditer_made_before(a, fill):
    iterator = np.nditer(a)
    return fill()[0] + sum(bool(v > 0) for v in iterator)


@refused
def class_pattern(a, fill):
    match Box(fill()):
        case Box(total=total):
            return total


@refused
def class_body(a, fill):
    fill()

    class Local:
        total = peek(a)

    return Local.total


@refused
def global_read_by_a_cached_helper(a, fill):
    SHARED.a = fill()
    return CACHED_GLOBAL()


@refused
def coroutine(a, fill):
    async def read():
        return peek(a)

    fill()
    try:
        read().send(None)
    except StopIteration as stop:
        return stop.value


@refused
def store_in_memory_that_numpy_does_not_own(a, fill):
    memory = array.array("d", [0.0])
    np.frombuffer(memory)[0] = fill()[0]
    return float(memory[0] > 0)


def run(probe, x, a):
    def fill():
        a[:] = x * x * x
        return a

    return probe(a, fill)


def name(probe):
    return probe.__name__.replace("<lambda>", f"line{probe.__code__.co_firstlineno}")


@pytest.mark.parametrize("probe", RIGHT, ids=name)
def test_right(probe):
    a, expected = np.ones(3), np.ones(3)
    value, gradient = ft.value_and_grad(run, 1)(probe, X, a)
    close(value, run(probe, X, expected))
    close(gradient, by_differences(lambda x: run(probe, x, np.ones(3)), X), 1e-7, 1e-9)
    close(a, expected)


@pytest.mark.parametrize("probe", REFUSED, ids=name)
def test_refused(probe):
    a = np.ones(3)
    with pytest.raises((ft.LostDerivativeError, ft.NoRuleError), match=__file__):
        ft.grad(run, 1)(probe, X, a)
    close(a, X**3)
    assert np.isfinite(run(probe, X, np.ones(3)))


@pytest.mark.parametrize("damage", [lambda v: v, lambda v: v + 1.0, lambda v: -v])
def test_a_handle_that_gets_out_is_recognised_in_the_result(damage):
    a = np.ones(3)
    made_outside = zip(a, strict=True)

    def f(x):
        a[:] = x
        for (value,) in made_outside:
            with np.errstate(all="ignore"):
                return damage(value)

    with pytest.raises(ft.LostDerivativeError, match="iterator"):
        ft.grad(f)(X)
    close(a, X)


def test_an_installed_package_that_keeps_a_workspace(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "keeps_work.py").write_text(
        "import numpy as np\n"
        "work = np.zeros(3)\n"
        "def load(x): work[:] = x\n"
        "def total(): return _total()\n"
        "def _total(): return np.nansum(work**2)\n"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "keeps_work", raising=False)
    import keeps_work

    close(ft.grad(lambda x: keeps_work.load(x) or keeps_work.total())(X), 2 * X)
    close(keeps_work.work, X)
