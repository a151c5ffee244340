"""`checkpoint` and `checkpointed_loop`: each must equal the plain call or loop."""

import collections
import dataclasses
import math
import random
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import float64, njit
from numba.core.errors import TypingError
from numba.experimental import jitclass
from numba.extending import register_jitable
from numba.typed import List

import flattape as ft
from flattape.transforms.checkpoints import loop_tree
from tests.support.checks import both_recorders, check_function, close

X = np.array([0.3, -0.8, 0.5, 1.1])


@register_jitable
def plain_loop(step, state, n, *args):
    for i in range(n):
        state = step(i, state, *args)
    return state


@pytest.fixture
def short_tapes(monkeypatch):
    """A few steps on each tape, and trees several levels deep."""
    monkeypatch.setattr(loop_tree, "PYTHON_BYTES", 1000)
    monkeypatch.setattr(loop_tree, "COMPILED_BYTES", 1000)


def check_same(program, with_checkpoints, without, x=X):
    ours, theirs = (lambda x, way=way: program(way, x) for way in (with_checkpoints, without))
    close(ours(x.copy()), theirs(x.copy()), rtol=0)
    arguments = x.copy(), x.copy()
    for f, argument in zip((ours, theirs), arguments, strict=True):
        ft.grad(f)(argument)
    close(*arguments)
    found, wanted = (ft.value_and_grad(f)(x.copy()) for f in (ours, theirs))
    close(found[0], wanted[0], rtol=1e-14)
    close(found[1], wanted[1], rtol=1e-11, atol=1e-14)
    close(ft.jvp(ours, (x.copy(),), (x,))[1], wanted[1] @ x, rtol=1e-11, atol=1e-14)
    close(ft.hvp(ours)(x.copy(), x), ft.hvp(theirs)(x.copy(), x), rtol=1e-10, atol=1e-13)


def relax(i, u, rate):
    return u + rate * (np.sin(np.roll(u, 1) + 0.1 * i) - u)


def relax_in_place(i, u, rate):
    for k in range(len(u)):
        u[k] += rate * (math.sin(u[k - 1] + 0.1 * i) - u[k])
    return u


def swap_buffers(i, state, rate):
    old, new = state
    new[:] = old + rate * np.sin(old[::-1])
    return new, old


def observe(i, u, rate, work, seen, count):
    work[:] = np.cos(u) * rate
    if i % 5 == 4:
        seen[count[0]] = u[0] * u[1]
        count[0] += 1
    return u + work


def count_too(i, state, rate):
    x, whole = state
    return x * (1 - rate * x) + 0.01 * whole, (5 * whole + 3) % 7


COMPILED = {f: njit(f) for f in (relax, relax_in_place, swap_buffers, observe, count_too)}


def programs(loop, relax, relax_in_place, swap_buffers, observe, count_too):
    def fresh_states(x):
        return np.sum(loop(relax, x[1:], 23, x[0]) ** 2)

    def in_place(x):
        u = x[1:].copy()
        loop(relax_in_place, u, 23, x[0])[0] *= 2.0
        return np.sum(u**2)

    def on_the_argument(x):
        loop(relax_in_place, x, 23, 0.1)
        return np.sum(x**2)

    def two_buffers(x):
        a, b = np.ones(3), np.zeros(3)
        last = loop(swap_buffers, (a, b), 23, x[0] * x[1])
        return np.sum(last[0] * a) + np.sum(b * x[1:])

    def outputs_in_arguments(x):
        seen, count = np.zeros(4), np.zeros(1, np.int64)
        loop(observe, x[1:], 23, x[0], np.empty(3), seen, count)
        return np.sum(seen**2) * count[0]

    def integers_in_the_state(x):
        last, whole = loop(count_too, (x[2], 1), 23, x[0])
        return last * whole

    def no_steps_and_one(x):
        return np.sum(loop(relax, loop(relax, x, 0, x[0]), 1, x[1]) ** 2)

    return {f.__name__: f for f in locals().values() if getattr(f, "__closure__", None)}


NAMES = list(programs(plain_loop, *COMPILED))


@pytest.mark.slow
@pytest.mark.parametrize("steps", [list(COMPILED), COMPILED.values()], ids=["eager", "native"])
@pytest.mark.parametrize("name", NAMES)
def test_a_loop_equals_the_plain_one(name, steps, short_tapes):
    check_same(lambda loop, x: programs(loop, *steps)[name](x), ft.checkpointed_loop, plain_loop)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES[1:])
def test_a_loop_inside_compiled_code(name, short_tapes):
    f = njit(programs(ft.checkpointed_loop, *COMPILED.values())[name])
    plain = programs(plain_loop, *COMPILED)[name]
    close(f(X.copy()), plain(X.copy()))
    arguments = X.copy(), X.copy()
    close(ft.grad(f)(arguments[0]), ft.grad(plain)(arguments[1]), rtol=1e-11, atol=1e-14)
    close(*arguments)


Settings = collections.namedtuple("Settings", "rate table")
RELAX, WAVE = COMPILED[relax], njit(lambda u: np.sin(u))


@njit
def with_everything(i, u, force, settings, weights):
    return u + settings.rate * force(u) * settings.table[i % 2] * weights[0]


@pytest.mark.slow
def test_compiled_loops_take_functions_and_containers_and_nest(short_tapes):
    def simulated(x, weights):
        settings = Settings(x[0], np.array([0.5, 2.0]))
        return ft.checkpointed_loop(with_everything, x[1:], 9, WAVE, settings, weights).sum()

    compiled, weights = njit(simulated), List([0.7])
    wanted = ft.grad(simulated)(X, weights)
    close(njit(lambda x, weights: ft.grad(compiled)(x, weights))(X, weights), wanted)
    close(ft.hvp(compiled)(X, X, weights), ft.hessian(simulated)(X, weights) @ X, rtol=1e-11)


def test_a_compiled_loop_fits_where_its_whole_tape_would_not():
    def gradient_with(loop):
        return ft.grad(njit(lambda x: loop(RELAX, x, 3000, 0.001).sum()))

    wanted, gradient = gradient_with(plain_loop)(X), gradient_with(ft.checkpointed_loop)
    with ft.config(max_bytes=100_000):
        close(gradient(X), wanted, rtol=1e-10)


def test_what_compiled_code_cannot_hand_over_is_refused():
    @njit
    def listed(x):
        return ft.checkpointed_loop(with_everything, x, 3, WAVE, Settings(1.0, X), List([x[0]]))[0]

    with pytest.raises(ft.NoRuleError, match="checkpointed_loop inside a ListType"):
        ft.grad(listed)(X)
    with pytest.raises(TypingError, match="integer n"):
        njit(lambda x: ft.checkpointed_loop(RELAX, x, 3.0, 0.1))(X)


@settings(max_examples=15)
@given(n=st.integers(0, 150), max_bytes=st.integers(20_000, 100_000))
def test_any_length_under_any_limit(n, max_bytes):
    def f(x, loop):
        return np.sum(loop(relax, x[1:], n, x[0]) ** 2)

    with ft.config(max_bytes=max_bytes):
        found = ft.grad(f)(X, ft.checkpointed_loop)
    close(found, ft.grad(f)(X, plain_loop), rtol=1e-10, atol=1e-14)


def test_a_state_may_be_a_dict_that_grows_or_is_changed_in_place(short_tapes):
    def step(i, state, rate):
        state["path"] = np.append(state["path"], state["x"])
        state["x"], state["label"] = state["x"] * math.cos(rate * i), str(i)
        return state

    def program(loop, x):
        state = {"x": x[0], "path": np.empty(0)}
        assert loop(step, state, 12, x[1]) is state and state["label"] == "11"
        return np.sum(state["path"] ** 2)

    check_same(program, ft.checkpointed_loop, plain_loop)


def into_a_list(loop, x):
    history = []
    loop(lambda i, y: history.append(y) or y * y if i % 7 == 6 else y, x[0], 20)
    return history[0] * history[1]


def through_two_views(loop, x):
    y = x * 1.0
    loop(relax_in_place, y, 9, y[:1].reshape(()))
    return np.sum(y**2)


def with_views_in_the_state(loop, x):
    def step(i, state, rate):
        whole = state[0] + 0.0 if i % 4 == 0 else state[0]
        inner = whole[1:-1] if i % 4 == 0 else state[1]
        inner *= np.cos(rate * whole[0])
        return whole, inner

    return np.sum(loop(step, (x, None), 14, x[0])[0] ** 2)


def along_the_rows_of_a_table(loop, x):
    def step(i, row):
        table[i + 1] = np.sin(row * x[0])
        return table[i + 1]

    table = np.zeros((10, 3))
    loop(step, x[1:], 9)[0] *= 2.0
    return np.sum(table**2)


def in_fortran_order(loop, x):
    def step(i, a):
        a.T.reshape(-1)[1] *= math.cos(a[1, 1])  # a view, but only in that order
        return a

    return loop(step, np.asfortranarray(np.outer(x, x)), 9).ravel("K") @ np.arange(16.0)


def with_nested_containers(loop, x):
    def step(i, state):
        state[0]["body"]["v"] *= math.cos(x[0] * body["v"])
        state[1].append(i)
        return state

    body, log = {"v": x[1]}, collections.deque(maxlen=3)
    loop(step, ({"body": body}, log), 12)
    return body["v"] ** 2 * sum(log)


def with_counters_that_come_full_circle(loop, x):
    def step(i, state):
        u, visits = state
        visits[position[0]] += 1
        position[0] = (position[0] + 1) % 4
        return u * np.cos(x[position[0]]), visits

    position, visits = np.zeros(1, int), np.zeros(4, np.int32)
    return loop(step, (x[0], visits), 12)[0] * visits.sum() + position[0]


def stopped_by_an_exception(loop, x):
    def step(i, u):
        u *= np.cos(x[0] * u)
        return u if i < 11 else {}["stop"]

    u = x * 1.0
    with pytest.raises(KeyError):
        loop(step, u, 30)
    return np.sum(u**2)


def on_an_object_that_counts(loop, x):
    class Model(Layer):
        calls = 0

        def step(self, i, h):
            self.calls += 1
            return self(h)

    model = Model(x)
    return np.sum(loop(model.step, np.ones(4), 12)) * model.calls


def with_a_clock_beside_an_array(loop, x):
    u, t = loop(TICK, (x[1:], 0.0), 20, x[0])
    return t * np.sum(u**2)


def around_a_solver_and_a_loop(loop, x):
    def step(i, y):
        sides = np.zeros(2)
        sides[0] = y * x[0]
        loop(relax_in_place, sides, 2, x[1])
        return ft.root(lambda z, sides: z + z**3 - sides[0], 0.0, sides)

    return loop(step, x[2], 3)


def with_a_setting_beside_a_counter(loop, x):
    def step(i, y):
        options["calls"] += 1
        return y + options["weight"] * (x[0] - X[0]) * math.cos(y)

    options, y = {"calls": 0}, x[1]
    for options["weight"] in (1.0, 2.0):
        y = loop(step, y, 5)
    return y


def reading_memory_that_is_lent_later(loop, x):
    table = np.ones(6)
    head = table[:4]
    y = loop(lambda i, y: loop(lambda j, z: np.sin(z * head), y, 2), x, 2)
    table[5] = np.sin(x[1])
    return np.sum(y) * table[5]


TICK = njit(lambda i, s, k: (s[0] + 0.1 * np.sin(k * s[0] + s[1]), s[1] + 0.1))


def with_a_type_that_changes(loop, x):
    return np.sum(loop(SPREAD, 1, 5, x) ** 2)


SPREAD = njit(lambda i, y, x: np.sin(y * x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        into_a_list,
        through_two_views,
        with_views_in_the_state,
        along_the_rows_of_a_table,
        in_fortran_order,
        with_nested_containers,
        with_counters_that_come_full_circle,
        stopped_by_an_exception,
        on_an_object_that_counts,
        with_a_clock_beside_an_array,
        around_a_solver_and_a_loop,
        with_a_setting_beside_a_counter,
        reading_memory_that_is_lent_later,
        with_a_type_that_changes,
    ],
)
def test_writes_and_views_behave_as_in_the_plain_loop(program, short_tapes):
    check_same(program, ft.checkpointed_loop, plain_loop)


@njit
def late_dose(i, tank, dose):
    for _ in range(20 if i >= 2000 else 0):
        tank[0] += dose * math.cos(tank[0])
    return tank


def test_a_compiled_step_that_starts_late_and_changes_no_value():
    def final(dose):
        tank = np.zeros(1)
        ft.checkpointed_loop(late_dose, tank, 4000, dose)
        return tank[0]

    with ft.config(max_bytes=200_000):  # the later steps take ten times as much
        assert ft.grad(final)(0.0) == 40_000.0


def test_loops_and_checkpoints_nest_to_third_order(short_tapes):
    def program(loop, wrap, x):
        def outer(i, y):
            return loop(lambda j, z: wrap(math.sin)(z * x) + 0.1 * (i + j), y, 3)

        return loop(outer, x, 3)

    def third(*ways):
        return ft.grad(ft.grad(ft.grad(lambda x: program(*ways, x))))(0.7)

    close(third(ft.checkpointed_loop, ft.checkpoint), third(plain_loop, lambda f: f), rtol=1e-11)


def peak_bytes(f, *args):
    """In a new thread, whose pool of tapes is empty."""
    with ThreadPoolExecutor(1) as thread:
        tracemalloc.start()
        thread.submit(f, *args).result()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2])
def test_memory_grows_as_the_logarithm(order, monkeypatch):
    monkeypatch.setattr(loop_tree, "COMPILED_BYTES", 1 << 17)
    x = np.linspace(0.1, 1.0, 100)

    def f(x, n):
        return np.sum(ft.checkpointed_loop(COMPILED[relax_in_place], x.copy(), n, 1e-4) ** 2)

    derivative = ft.grad(f) if order == 1 else lambda x, n: ft.hvp(f)(x, x, n)
    derivative(x, 100)
    short, long = (peak_bytes(derivative, x, n) for n in (400, 12_000 // order))
    assert long < 2.5 * short  # a whole tape would be 15 or 30 times as large


@dataclasses.dataclass
class Layer:
    weights: np.ndarray
    bias: float = 0.0

    def __call__(self, h):
        return np.tanh(self.weights * h + self.bias)


def late_binding(wrap, x):
    h, scale = x, np.ones(4)
    for k in range(3):
        weights = x * (k + 1)
        scale[:] = 1.0 / (k + 1)
        h = wrap(lambda h: np.sin(h * weights) * scale + k)(h)  # noqa: B023
    return np.sum(h**2)


def in_an_object(wrap, x):
    return np.sum(wrap(Layer(x**2, x[0]))(np.ones(4)) * wrap(Layer(X).__call__)(x))


def with_keywords_and_pytrees(wrap, x):
    def f(parts, *, power, label):
        return {"sum": parts[0] ** power + np.sum(parts[1]), "label": label, "count": 2}

    result = wrap(f)([x[0], x[1:] ** 2], power=3, label="a")
    return result["sum"] * [1.0, 2.0, 3.0][result["count"]] * len(result["label"])


def writing_to_arguments(wrap, x):
    def fill(out, u):
        out[1:] = u[1:] * u[:-1]
        u *= 2.0

    out, u = np.zeros(4), x - X  # what is written is all zeros, which changes no value
    wrap(fill)(out, u + 0.0)
    wrap(fill)(np.empty(4), x)
    wrap(lambda: out.__setitem__(0, u[0]))()
    return np.sum((out + 1.0) ** 2) + np.sum(x**2)


def from_a_filled_array(wrap, x):
    table = np.zeros(4)
    table[1] = x[0] * x[1]
    first = wrap(lambda: np.sum(table**2))()
    table[1] = x[2]
    return first * wrap(np.sum)(table)


def around_compiled_code(wrap, x):
    return np.sum(wrap(COMPILED[relax_in_place])(2, x * x, rate=x[0]) ** 2)


def around_a_transform(wrap, x):
    return np.sum(wrap(ft.grad(lambda y: np.sum(np.sin(y * x))))(x) ** 2)


def returning_its_argument(wrap, x):
    u, grid = x * 1.0, wrap(lambda x: (x, np.linspace(0.0, 1.0, 4)))(x)[1]
    same, inner = wrap(lambda u: (u, u[1:-1]))(u)
    same += np.fft.fft(grid).real  # a passive result stays plain
    inner *= 3.0
    return np.sum(u**2)


def with_a_seeded_generator(wrap, x):
    return wrap(lambda x, seed: x @ np.random.default_rng(seed).normal(size=4))(x * x, 3)


@pytest.mark.parametrize(
    "program",
    [
        late_binding,
        in_an_object,
        with_keywords_and_pytrees,
        writing_to_arguments,
        from_a_filled_array,
        around_compiled_code,
        around_a_transform,
        returning_its_argument,
        with_a_seeded_generator,
    ],
)
def test_a_checkpoint_equals_the_plain_call(program):
    check_same(program, ft.checkpoint, lambda f: f)


def test_a_checkpoint_leaves_one_block_and_runs_again_in_each_sweep():
    calls = []

    @ft.checkpoint
    def long_chain(x):
        calls.append(None)
        for _ in range(50):
            x = np.sin(x)
        return x

    with ft.Tape() as tape:
        total = np.sum(long_chain(tape.var(X)))
        assert (tape.n_blocks, tape.n_edges, len(calls)) == (1, 4, 1)
        tape.backward(total)
    assert (len(calls), long_chain.__name__) == (2, "long_chain")
    check_function(long_chain, X)


@pytest.mark.parametrize("rows", [2, 40])
def test_all_the_lanes_of_a_jacobian_share_one_replay(rows, short_tapes):
    calls = []

    def f(x, loop):
        return np.resize(loop(lambda i, u: calls.append(i) or relax(i, u, x[0]), x[1:], 9), rows)

    wanted = ft.jacobian(f)(X, plain_loop), ft.hessian(f)(X, plain_loop)
    close(ft.hessian(f)(X, ft.checkpointed_loop), wanted[1], rtol=1e-10, atol=1e-14)
    calls.clear()
    ft.vjp(lambda x: f(x, ft.checkpointed_loop), X)[1](np.ones(rows))
    of_one_sweep = len(calls)
    close(ft.jacobian(f)(X, ft.checkpointed_loop), wanted[0])
    assert len(calls) == 2 * of_one_sweep


NOISY = njit(lambda i, u, size: np.cos(u) + size * np.random.randn() * random.random())
NOISY_WITH = njit(lambda i, u, size, generator: np.cos(u) + size * generator.normal())
DRAW = njit(lambda: np.random.rand() + random.random())
DOSE, WORLD = 1.0, types.SimpleNamespace(parts=[{"source": np.random.default_rng(0)}])


@njit
def seed_numba():
    np.random.seed(0)
    random.seed(0)


def noisy(draw):
    return lambda i, u, size: np.cos(u) + size * draw() if i % 9 else u


def with_a_generator(loop, size):
    generator = np.random.default_rng(0)
    return loop(noisy(generator.normal), 1.0, 40, size) * generator.normal(), generator.random


def with_old_generators(loop, size):
    old, own = np.random.RandomState(0), random.Random(0)
    return loop(noisy(lambda: old.randn() * own.gauss(0, 1)), 1.0, 40, size), own.random


def with_the_global_generators(loop, size):
    np.random.seed(0)
    random.seed(0)
    return loop(noisy(lambda: np.random.randn() * random.random()), 1.0, 40, size), np.random.randn


def with_a_generator_deep_in_a_global(loop, size):
    WORLD.parts[0]["source"] = generator = np.random.default_rng(0)
    return loop(noisy(lambda: WORLD.parts[0]["source"].normal()), 1.0, 40, size), generator.random


def with_a_generator_that_a_step_makes(loop, size):
    def step(i, state):
        u, generator = state if i else (state, np.random.default_rng(0))
        return np.cos(u) + generator.gamma(1.0 + size), generator

    u, generator = loop(step, 1.0, 40)
    return u, generator.random


def with_loops_in_a_loop(loop, size):
    generator = np.random.default_rng(0)
    step = lambda i, u: loop(noisy(generator.normal), u, 4, size) * generator.random()  # noqa: E731
    return loop(step, 1.0, 4), generator.random


def with_numbas_generators(loop, size):
    seed_numba()
    return loop(NOISY, 1.0, 90, size), DRAW


def with_a_generator_in_compiled_code(loop, size):
    generator = np.random.default_rng(0)
    return loop(NOISY_WITH, 1.0, 90, size, generator), generator.random


@pytest.mark.parametrize(
    "program",
    [
        with_a_generator,
        with_old_generators,
        with_the_global_generators,
        with_a_generator_deep_in_a_global,
        with_a_generator_that_a_step_makes,
        with_loops_in_a_loop,
        pytest.param(with_numbas_generators, marks=pytest.mark.slow),
        pytest.param(with_a_generator_in_compiled_code, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("size", [0.1, 0.0])  # at 0 only the derivative shows the draws
def test_generators_are_wound_back_and_end_as_after_the_plain_loop(program, size, short_tapes):
    def results(loop):
        following = []

        def f(size):
            value, draw = program(loop, size)
            following.append(draw)
            return value

        value, pullback = ft.vjp(f, size)
        return [value, following[0](), *pullback(1.0), following[0](), *pullback(2.0)]

    close(results(ft.checkpointed_loop), results(plain_loop), rtol=1e-11)


def test_draws_repeat_at_second_order_and_in_a_checkpoint(short_tapes):
    def twice(wrap, x):
        generator = np.random.default_rng(0)
        dropout = wrap(lambda x: np.sin(x) * (generator.random(4) < 0.7))
        return np.sum(dropout(dropout(x) + x) ** 2)

    check_same(twice, ft.checkpoint, lambda f: f)
    check_same(lambda loop, x: with_a_generator(loop, x[0])[0], ft.checkpointed_loop, plain_loop)


def unrepeatable_steps():
    count = [0]

    def counting(i, u, size):
        count[0] += 1
        return u + size / count[0]

    def unseeded(i, u, size):
        return u + size * np.random.default_rng().normal() if i in (0, 77) else u * 1.5

    return [counting, unseeded]


@pytest.mark.parametrize("size", [0.1, 0.0])
@pytest.mark.parametrize("which", range(2))
def test_a_step_that_does_not_repeat_itself_raises(which, size):
    step = unrepeatable_steps()[which]
    with pytest.raises(ft.NotRepeatableError, match="seed") as caught:
        ft.grad(lambda size: ft.checkpointed_loop(step, 1.0, 30, size))(size)
    assert __file__ in str(caught.value)
    with pytest.raises(ft.NotRepeatableError):
        ft.grad(ft.checkpoint(lambda size: step(0, 1.0, size)))(size)
    assert ft.grad(lambda x: ft.checkpointed_loop(lambda i, y: 2 * y, x, 3))(1.0) == 8.0


class Plant:
    gain, index, best, mixing = 2, 0, 1.0, np.eye(60)
    settings = types.ModuleType("settings")
    settings.gain = 2.0

    def step(self, i, level, controls, effect):
        assert self.best > 0
        return 0.99 * level + (effect(self, controls) if i == 77 else 0.01)


@pytest.mark.parametrize(
    ("effect", "change"),
    [
        (lambda plant, x: plant.gain * x[0], (Plant, "gain", 5)),
        (lambda plant, x: x[plant.index], (Plant, "index", 1)),
        (lambda plant, x: plant.settings.gain * x[0], (Plant.settings, "gain", 5.0)),
        (lambda plant, x: np.sum(plant.mixing @ np.outer(x, x + 1)), (Plant, "mixing", np.tri(60))),
        (lambda plant, x: x[0] * np.random.default_rng().normal(), (Plant, "best", 1.0)),
    ],
    ids=["class", "choice", "module", "block", "unseeded"],
)
def test_a_late_change_that_scales_a_zero_raises(effect, change, short_tapes, monkeypatch):
    def f(controls):
        level = ft.checkpointed_loop(Plant().step, 1.0, 80, controls, effect)
        monkeypatch.setattr(*change)
        return level

    with pytest.raises(ft.NotRepeatableError):
        ft.grad(f)(np.zeros(60))


def test_a_setting_of_a_class_that_changes_after_a_solver_raises(monkeypatch):
    def f(control):
        level = ft.root(lambda x, control: x - 1.0 - Plant.gain * control, 0.0, control)
        monkeypatch.setattr(Plant, "gain", 5)
        return level

    with pytest.raises(ft.NotRepeatableError):
        ft.grad(f)(0.0)


def test_a_change_without_effect_and_work_that_is_not_used_do_no_harm(short_tapes, monkeypatch):
    runs = iter(range(100))

    def logged(plant, x):
        for _ in range(next(runs)):
            np.sin(x)
        return x

    def f(control):
        level = ft.checkpointed_loop(Plant().step, 1.0, 80, control, logged)
        monkeypatch.setattr(Plant, "best", 0.5)
        return level

    close(ft.grad(f)(0.0), 0.99**2)


@pytest.mark.slow
def test_a_field_of_a_jitclass_that_changes_before_the_sweep_raises():
    @jitclass([("gain", float64)])
    class Valve:
        def __init__(self):
            self.gain = 2.0

    step = njit(lambda i, y, control, valve: y + (valve.gain * control if i == 77 else 0.0))

    def f(control, later):
        level = ft.checkpointed_loop(step, 1.0, 80, control, valve := Valve())
        valve.gain = later
        return level

    assert ft.grad(f)(0.0, 2.0) == 2.0
    with pytest.raises(ft.NotRepeatableError):
        ft.grad(f)(0.0, 5.0)


LOGISTIC = njit(fastmath=True)(lambda i, x, rate: rate * x - rate * x * x)
MIXING = np.random.default_rng(0).normal(size=(24, 24))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "start"),
    [
        (LOGISTIC, 0.3),
        (njit(lambda i, x, rate: LOGISTIC(i, x, rate)), 0.3),
        (lambda i, x, rate: LOGISTIC(i, x, rate) if i > 30 else x, 0.3),
        (njit(lambda i, x, rate: np.sin(rate * (MIXING @ x))), np.ones(24)),
    ],
    ids=["fastmath", "in_a_callee", "from_python", "blas"],
)
def test_a_chaotic_step_whose_twin_rounds_differently(step, start, short_tapes):
    def f(rate, loop):
        return np.sum(loop(step, start * (rate / 3.9), 120, rate))

    close(*(ft.value_and_grad(f)(3.9, x) for x in (ft.checkpointed_loop, plain_loop)), rtol=1e-9)


def test_a_small_leaf_or_a_global_that_differs_raises(monkeypatch):
    times = iter(range(1000))

    def drifting(i, state, size):
        return state[0], state[1] + (1e-9 * size * next(times) if i else 0.0)

    def dosed(size):
        return ft.checkpointed_loop(lambda i, y: y + size * DOSE if i else y, 0.0, 5)

    pullback = ft.vjp(dosed, 0.0)[1]
    monkeypatch.setitem(globals(), "DOSE", 2.0)
    with pytest.raises(ft.NotRepeatableError):
        pullback(1.0)
    with pytest.raises(ft.NotRepeatableError):
        ft.grad(lambda size: ft.checkpointed_loop(drifting, (6e23, 0.0), 9, size)[1])(1.0)


OPTIONS, CLIPS = {"weight": 1.0, "misfit": 0.0}, 0


def test_hidden_state_that_scales_a_zero_raises_but_logs_do_not(monkeypatch):
    clock = [0.0]

    def forced(i, y, size):
        clock[0] += 0.1
        return y + size * clock[0] if i > 2 else y

    def weighted(i, y, size):
        global CLIPS
        CLIPS += i == 6
        return y + size * OPTIONS["weight"] if i else y

    def twice(size, changed):
        y = ft.checkpointed_loop(weighted, 0.0, 4, size)
        monkeypatch.setitem(OPTIONS, changed, OPTIONS[changed] + 1.0)
        return ft.checkpointed_loop(weighted, y, 8, size)

    assert ft.grad(twice)(0.0, "misfit") == 10.0
    for f in (lambda a: ft.checkpointed_loop(forced, 0.0, 9, a), lambda a: twice(a, "weight")):
        with pytest.raises(ft.NotRepeatableError):
            ft.grad(f)(0.0)


def test_a_step_may_seed_the_shared_generator(short_tapes):
    def f(x, loop):
        return loop(lambda i, y: np.random.seed(i) or y * np.random.rand(), x, 30)

    def twice(loop):  # the second call leaves the generator where it found it
        return ft.grad(f)(1.0, loop), ft.grad(f)(1.0, loop), np.random.rand()

    found = [twice(loop) for loop in (ft.checkpointed_loop, plain_loop)]
    close(*found)


def test_errors_inside_compiled_code_reach_the_caller():
    @njit
    def failing(i, u, size):
        if size > 1.0:
            raise ValueError("too large")
        return u + size * np.random.randn()

    gradient = ft.grad(njit(lambda size: ft.checkpointed_loop(failing, 1.0, 30, size)))
    with pytest.raises(ValueError, match="too large"):
        gradient(2.0)
    seed_numba()
    found = gradient(0.5)
    seed_numba()
    close(found, ft.grad(lambda size: plain_loop(failing, 1.0, 30, size))(0.5))


SHARED, HIDDEN = np.zeros(2), {}


def into_a_variable(x):
    seen = 0.0

    def step(i, y):
        nonlocal seen
        seen = y if i == 7 else seen
        return y

    ft.checkpointed_loop(step, x[0], 20)
    return seen * 2.0


def into_a_global(x):
    def step(i, y):
        SHARED[0] = 0.0 * y if i == 7 else 0.0
        return y

    return ft.checkpointed_loop(step, x[0], 8) + SHARED[0]


def from_a_global(x):
    HIDDEN["x"] = x[1]
    return ft.checkpoint(lambda y: y * HIDDEN["x"])(x[0])


def into_an_object(x):
    layer = Layer(x)
    ft.checkpoint(lambda: setattr(layer, "bias", x[0]))()
    return layer.bias


@pytest.mark.parametrize(
    ("f", "error", "words"),
    [
        (into_a_variable, ft.TapeEndedError, "after its tape had ended"),
        (into_a_global, ft.LostDerivativeError, "outside its arguments"),
        (from_a_global, ft.LostDerivativeError, "pass it as an argument"),
        (into_an_object, ft.ArgumentError, "keep it in a list or dict"),
        (lambda x: ft.checkpoint(Layer)(x).weights[0], ft.OutputTypeError, "inside a Layer"),
        (lambda x: ft.checkpointed_loop(relax, x, 2.5, 0.1), ft.ArgumentError, "integer n"),
        (lambda x: ft.checkpoint(x), ft.InputTypeError, "needs a function"),
    ],
)
def test_no_derivative_is_lost_silently(f, error, words):
    with pytest.raises(error, match=words):
        ft.grad(f)(X)
    assert not np.isnan(SHARED).any()


@both_recorders
def test_outside_a_transform_it_is_the_plain_loop(jit):
    u = X.copy()
    assert ft.checkpointed_loop(jit(relax_in_place), u, 5, 0.1) is u
    close(u, plain_loop(relax_in_place, X.copy(), 5, 0.1))


def test_a_recompiled_step_is_followed():
    scope = {"FACTOR": 2.0}
    step = njit(eval("lambda i, y: FACTOR * y", scope))
    gradient = ft.grad(lambda x: ft.checkpointed_loop(step, x, 3))
    assert gradient(1.0) == 8.0
    scope["FACTOR"] = 3.0
    step.recompile()
    assert gradient(1.0) == 27.0
