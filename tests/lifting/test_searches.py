"""A search for traced values never gives up unseen, and does not grow with a container."""

import bisect
import collections
import dataclasses
import heapq
import queue
import random
import sched
import sys
import weakref
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import scipy.stats

import flattape as ft
from tests.support.checks import close


@pytest.mark.parametrize("count", [300, 5000])
def test_a_traced_value_in_the_middle_of_a_long_list(count):
    value, slope = ft.value_and_grad(lambda v: scipy.stats.gmean([1.0] * count + [v, 1.0]))(2.0)
    close(value, 2.0 ** (1 / (count + 2)))
    close(slope, value / 2.0 / (count + 2))


@pytest.fixture
def library(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "far_reader.py").write_text(
        "import math\ndef exp_of(item, find): return math.exp(find(item))\n"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "far_reader", raising=False)
    import far_reader

    return far_reader


def nested(item, depth):
    for _ in range(depth):
        item = [item]
    return item


def innermost(item):
    while isinstance(item, list):
        (item,) = item
    return item


def among_text(item):
    objects = np.array(["text"] * 1000, object)
    objects[500] = item
    return objects


FAR = {
    "objects": (lambda v: [SimpleNamespace(a=x) for x in [0.0] * 400 + [v]], lambda x: x[-1].a),
    "dict": (lambda v: {i: (v if i == 900 else 0.0,) for i in range(1000)}, lambda x: x[900][0]),
    "deep": (lambda v: nested(v, 400), innermost),
    "text": (among_text, lambda x: x[500]),
}


@pytest.mark.parametrize("place", FAR)
def test_a_library_is_lifted_however_far_the_value_lies(library, place):
    hide, find = FAR[place]
    close(ft.grad(lambda v: library.exp_of(hide(v), find))(0.5), np.exp(0.5))


@pytest.mark.parametrize("place", FAR)
def test_a_borrowed_array_is_found_however_far_it_lies(place):
    hide, find = FAR[place]

    def f(v):
        a = np.zeros(1)
        hidden = hide(SimpleNamespace(a=a))
        a[0] = v
        return v * eval("find(hidden).a[0] > 0", {"find": find, "hidden": hidden})

    with pytest.raises(ft.LostDerivativeError, match="cannot be lifted"):
        ft.grad(f)(0.5)


@dataclasses.dataclass(order=True)
class Event:
    time: float
    owner: object = dataclasses.field(compare=False)


class Agenda(list):
    def pop(self):
        return heapq.heappop(self)


def heap(items, i, time):
    heapq.heappush(items, (time, i, items))
    return heapq.heappop(items)[0] if i % 3 == 0 else heapq.heapreplace(items, items[-1])[0]


def heap_of_objects(items, i, time):
    heapq.heappush(items, Event(time, items))
    return items.pop().time if i % 3 == 0 else heapq.heappushpop(items, Event(time, i)).time


def sorted_list(items, i, time):
    bisect.insort(items, (time, i), key=lambda item: -item[0])
    return items[bisect.bisect_left(items, -time, key=lambda item: -item[0]) // 2][0]


def line(items, i, time):
    items.extend([(i, time), (i, 0.5)])
    first = next(iter(items))
    if items != collections.deque() and items.index(first) == 0:
        items.remove(first)
    return first[1] + next(reversed(items))[1]


def recent(items, i, time):
    items[i] = (time,)
    items.move_to_end(next(iter(items)))
    return items[i // 2][0] * (i in items.keys()) * (items != {})  # noqa: SIM118


def waiting(items, i, time):
    items.put((time, i))
    return items.get()[0] if i % 3 == 0 else time * items.qsize()


def schedule(items, i, time):
    return items.enterabs(time, i, print).time


def counting(items, i, time):
    items.update([(i,), (i // 2,)])
    return time * items[(i // 2,)]


def weakly(items, i, time):
    key = items[0][i] = Event(time, i)
    items.append(key)
    return items[0][i // 2].time


def sorted_container(items, i, time):
    items.add((time, i))
    return items[len(items) // 2][0]


STEPS = {
    "heap": (list, heap),
    "heap_of_objects": (Agenda, heap_of_objects),
    "bisect": (list, sorted_list),
    "deque": (collections.deque, line),
    "ordered_dict": (collections.OrderedDict, recent),
    "priority_queue": (queue.PriorityQueue, waiting),
    "simple_queue": (queue.SimpleQueue, waiting),
    "sched": (sched.scheduler, schedule),
    "counter": (collections.Counter, counting),
    "weak": (lambda: [weakref.WeakValueDictionary()], weakly),
    "sorted_list": (lambda: pytest.importorskip("sortedcontainers").SortedList(), sorted_container),
}


QUICK = ("heap", "bisect", "deque", "ordered_dict", "simple_queue")


def simulate(rate, items, step, count, is_traced, borrows):
    generator, work, total = random.Random(1), np.zeros(1) if borrows else [0.0], 0.0
    work[0] = rate
    for i in range(count):
        time = generator.random() * (work[0] if is_traced else 1.0)
        total += step(items, i, time) * (1.0 if is_traced else work[0])
    return total


def count_calls(run):
    """How many functions, in Python or C, `run()` calls."""
    calls = iter(range(sys.maxsize))
    sys.setprofile(lambda *event: next(calls))
    try:
        run()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize(("is_traced", "borrows"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in STEPS]
)
def test_the_work_of_a_step_does_not_grow_with_the_container(name, is_traced, borrows):
    make, step = STEPS[name]

    def run(count):
        return ft.value_and_grad(simulate)(1.5, make(), step, count, is_traced, borrows)

    value, slope = run(60)
    close(value, simulate(1.5, make(), step, 60, is_traced, borrows))
    close(slope, (simulate(3.0, make(), step, 60, is_traced, borrows) - value) / 1.5)
    assert count_calls(lambda: run(400)) < 7 * count_calls(lambda: run(100))  # 16 if quadratic


def test_events_may_carry_what_holds_a_borrowed_array():
    def f(rate):
        level, events = np.zeros(1), []

        def grow():
            level[0] = level[0] * rate + 1.0

        grow()
        events += [(time, i, grow) for i, time in enumerate([2.0, rate, 0.5])]
        heapq.heapify(events)
        while events:
            heapq.heappop(events)[2]()
        return level[0]

    close(ft.value_and_grad(f)(1.5), (f(1.5), 3 * 1.5**2 + 2 * 1.5 + 1))


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (IndexError, lambda: heapq.heappop([])),
        (TypeError, lambda: heapq.heappush((), 1)),
        (TypeError, lambda: heapq.heappush([(1, {})], (1, {1: 2}))),
        (ValueError, lambda: bisect.bisect([1], 1, -1)),
        (ValueError, lambda: [1, 2].index(1, 1)),
        (ValueError, lambda: collections.deque([1]).remove(2)),
        (TypeError, lambda: [1].count(1, 0)),
        (queue.Empty, lambda: queue.Queue().get_nowait()),
    ],
)
def test_mistakes_raise_what_the_plain_call_does(error, mistake):
    def f(v):
        a = np.zeros(1)
        a[0] = v
        return mistake()

    for run in (f, ft.grad(f)):
        with pytest.raises(error):
            run(1.0)


LAZY_LIBRARY = """
def double(items):
    return 2.0 * items[-1]

def lazy(items):
    lazy.__code__ = double.__code__
    return lazy(items)
"""


def test_a_library_function_that_replaces_its_own_code(monkeypatch):
    library = ModuleType("lazy_library")
    library.__file__ = str(Path(np.__file__).parent.with_name("lazy_library.py"))
    monkeypatch.setitem(sys.modules, library.__name__, library)
    exec(compile(LAZY_LIBRARY, library.__file__, "exec"), vars(library))
    assert ft.grad(lambda x: library.lazy([1.0] * 5000 + [x]))(1.0) == 2.0
