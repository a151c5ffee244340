"""Plans notice ties and searches, and leave those calls or lanes to the plain transform."""

import math
import warnings

import numpy as np
import pytest
from scipy import special

import flattape as ft
from flattape.transforms.jitted import Replayed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "error::flattape.ReplayWarning")

AWAY, ON = np.array([0.7, 1.3, 0.4]), np.array([0.7, 0.0, 0.4])
WEIGHTS = np.array([1.0, 2.0, 3.0])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.fixture
def handed_over(monkeypatch):
    """A list that grows with each call or lane that a plan leaves to the plain transform."""
    seen, at_tie = [], Replayed.at_tie
    monkeypatch.setattr(
        Replayed, "at_tie", lambda *args, **kwargs: seen.append(1) or at_tie(*args, **kwargs)
    )
    return seen


def softplus(z):
    return np.sum(np.clip(z, 0.0, None) + np.log1p(np.exp(-np.abs(z))))


def relu(x):
    return np.where(x > 0.0, x, 0.0)


def ramp(x):
    return np.maximum(np.maximum(x, 0.0), 0.0)


def elu(x):
    return sum(max(v, 0.0) + min(math.expm1(v), 0.0) for v in x)


def are_zero(x):
    return np.apply_along_axis(lambda row: row[0] == 0, 1, x[:, None])


def ones(x):
    return np.ones(3)


SLOPES = {
    "clip and abs": (softplus, special.expit),
    "two sides of a where": (lambda x: np.sum(relu(x) - relu(-x)), ones),
    "nested maxima": (lambda x: np.sum(ramp(x) - ramp(-x)), ones),
    "the built-in max and min": (elu, ones),
    "sign": (lambda x: np.sum(np.sign(x) * np.log1p(abs(x))), lambda x: 1 / (1 + x)),
    "a root": (lambda x: np.sum(np.sqrt(x) ** 2), ones),
    "a power": (lambda x: np.sum((x**0.5) ** 2.0), ones),
    "a logarithm": (lambda x: np.sum(np.exp(np.log(x))), ones),
    "an equality": (lambda x: np.sum(np.where(x == 0, 0.0, np.sin(x))), np.cos),
    "a tolerance": (lambda x: np.sum(np.where(abs(x) < 1e-9, 0.0, np.sin(x))), np.cos),
    "a curved tolerance": (lambda x: np.sum(np.where(x * x < 1e-10, 0.0, np.sin(x))), np.cos),
    "a callback's truths": (lambda x: np.sum(np.where(are_zero(x), 0.0, np.sin(x))), np.cos),
    "isclose": (lambda x: np.sum(np.where(np.isclose(x, 0.0), 0.0, np.sin(x))), np.cos),
}


@pytest.mark.parametrize("name", SLOPES)
@pytest.mark.parametrize("points", [(AWAY, ON, AWAY), (ON, AWAY, ON)], ids=["later", "first"])
def test_only_the_tied_call_is_handed_over(name, points, handed_over):
    f, slope = SLOPES[name]
    gradient = ft.jit(ft.grad(f))
    for x in points:
        handed_over.clear()
        close(gradient(x), slope(x))
        assert len(handed_over) == (x is ON)
    assert (gradient.cache.n_traces, gradient.cache.obstacle) == (1, None)


def summed(f):
    return lambda x: np.sum(f(x))


def rows(f):
    return lambda x: f(x[:, None]).reshape(3)


GRADIENTS = {
    "jvp": lambda f: ft.jit(lambda x: [ft.jvp(f, (x,), (v,))[1] for v in np.eye(3)]),
    "vjp": lambda f: ft.jit(lambda x: ft.vjp(f, x)[1](1.0)[0]),
    "jacobian": lambda f: ft.jit(ft.jacobian(f)),
    "has_aux": lambda f: ft.jit(lambda x: ft.grad(lambda x: (f(x), 2 * x), has_aux=True)(x)[0]),
    "unoptimised": lambda f: ft.jit(ft.grad(f), optimize=False),
    "a block": lambda f: ft.grad(summed(ft.jit(f))),
    "vmap of grad": lambda f: rows(ft.vmap(ft.grad(f))),
    "grad of vmap": lambda f: ft.grad(summed(rows(ft.vmap(f)))),
    "jit of vmap of grad": lambda f: ft.jit(rows(ft.vmap(ft.grad(f)))),
    "jit of grad of vmap": lambda f: ft.jit(ft.grad(lambda x: np.sum(ft.vmap(f)(x[:, None])))),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_every_way_to_a_first_derivative(name, handed_over):
    gradient = GRADIENTS[name](softplus)
    close(gradient(AWAY), special.expit(AWAY))
    assert not handed_over
    close(gradient(ON), special.expit(ON))


@pytest.mark.parametrize(
    "make",
    [
        lambda f: ft.jit(lambda x: np.diag(ft.hessian(f)(x))),
        lambda f: ft.jit(lambda x: ft.hvp(f)(x, np.ones(3))),
        lambda f: ft.grad(summed(ft.jit(ft.grad(f)))),
        lambda f: rows(ft.vmap(ft.hessian(f))),
    ],
)
def test_one_kink_bends_a_second_derivative(make):
    curvature = make(lambda x: np.sum(abs(x) ** 2))
    for x in (AWAY, ON):
        close(curvature(x), 2.0)


def test_kinks_inside_and_outside_a_block_cancel():
    inner = ft.jit(lambda z: np.log1p(np.exp(-np.abs(z))))
    close(ft.grad(lambda z: np.sum(np.clip(z, 0.0, None) + inner(z)))(ON), special.expit(ON))


def once_for_each_value(x):
    distinct, inverse = np.unique(x, return_inverse=True)
    return np.sum(np.square(distinct)[inverse])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.max(x) ** 2 + np.median(x) ** 2 + np.min(x) ** 2,
        lambda x: np.max(x) ** 2 + np.sum(np.sort(x)[:2] ** 2),
        lambda x: x[np.argmax(x[:2])] ** 2 + x[np.argmin(x[:2])] ** 2 + x[2] ** 2,
        once_for_each_value,
    ],
)
def test_equal_entries_in_opaque_steps(f):
    gradient = ft.jit(ft.grad(f))
    for x in (AWAY, np.array([1.5, 1.5, 0.5]), AWAY):
        close(gradient(x), 2 * x)


def newton(p):
    x = 2.0
    while abs(x * x - p) > 1e-12:
        x -= (x * x - p) / (2 * x)
    return x


def masked_newton(p):
    x = np.full(len(p), 2.0)
    for _ in range(7):
        residual = x * x - p
        x = np.where(np.abs(residual) < 1e-12, x, x - residual / (2 * x))
    return np.sum(x)


@pytest.mark.parametrize("make", [ft.vmap(ft.grad(newton)), ft.jit(ft.grad(masked_newton))])
def test_a_warm_start_is_a_tie_and_a_cold_one_is_not(make, handed_over):
    for p, count in ((np.array([3.0, 5.0, 3.1]), 0), (np.array([3.0, 4.0, 3.1]), 1)):
        close(make(p), 0.5 / np.sqrt(p))
        assert len(handed_over) == count


def test_a_zero_late_in_a_loop_is_within_its_tolerance():
    gradient = ft.jit(ft.grad(lambda x: sum(math.sin(v) for v in x if abs(v) > 1e-8)))
    x = np.append(np.linspace(1e-3, 1e-4, 9), 0.0)
    close(gradient(x), np.cos(x))


def bisection(p):
    low, high = 0.0, 4.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        low, high = (middle, high) if middle**3 < p else (low, middle)
    return low


def bisections(p):
    low, high = np.zeros(len(p)), np.full(len(p), 4.0)
    for _ in range(16):
        middle = (low + high) / 2
        is_low = middle**3 < p
        low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
    return np.sum(low)


@pytest.mark.parametrize(
    "gradient",
    [
        ft.jit(ft.grad(lambda p: bisection(p[0]))),
        ft.vmap(ft.grad(bisection)),
        ft.grad(summed(ft.vmap(bisection))),
        ft.jit(ft.grad(lambda p: p[0] + float(repr(float(p[0]))))),
    ],
)
def test_searches_and_text_are_refused(gradient):
    with pytest.raises(ft.TieError):
        gradient(np.array([5.0, 6.0]))


def test_a_search_that_the_traced_call_did_not_show_is_refused():
    gradient = ft.jit(ft.grad(bisections))
    assert not gradient(np.array([100.0, 100.0])).any()  # beyond the bracket it is flat
    with pytest.raises(ft.TieError):
        gradient(np.array([5.0, 6.0]))


def test_a_search_that_ends_with_a_newton_step_is_right():
    def root(p):
        x = bisection(p)
        return x - (x**3 - p) / (3 * x * x)

    assert ft.jit(ft.grad(root))(5.0) == pytest.approx(5 ** (-2 / 3) / 3, rel=1e-3)


def pooled(w, data):
    hidden = np.maximum(w * data, 0.0).reshape(-1, 2).max(axis=1)
    return np.sum(hidden.reshape(-1, 2).max(axis=1))


@pytest.mark.parametrize(
    "f",
    [
        lambda w, data: np.sum(np.exp(-np.sqrt((w[:, None] - w) ** 2))),
        lambda w, data: softplus(w * np.round(data)),
        lambda w, data: np.sum(np.abs(w * (data > 0))) + np.sum(np.maximum(w, 0.0)),
        lambda w, data: np.sum(np.where(abs(w * data) < 1e-3, w, np.sin(w))),
        pooled,
    ],
    ids=["a zero diagonal", "zero data", "an L1 penalty", "chance", "dead ReLUs"],
)
def test_ties_that_do_not_move_are_replayed(f, handed_over):
    gradient, rng = ft.jit(ft.grad(f)), np.random.default_rng(0)
    for _ in range(3):
        w, data = rng.normal(size=(2, 200))
        close(gradient(w, data), ft.grad(f)(w, data))
    assert not handed_over


def test_zero_data_does_not_hide_as_many_ties_of_zero_weights():
    def loss(w, data):
        return softplus(w * data)

    gradient, per_example = ft.jit(ft.grad(loss)), ft.vmap(ft.grad(loss))
    close(gradient(WEIGHTS, np.zeros(3)), 0.0)
    close(gradient(np.zeros(3), WEIGHTS), WEIGHTS / 2)
    close(per_example(np.array([[1.0], [0.0]]), np.array([[0.0], [1.0]])), [[0.0], [0.5]])


def test_harmless_ties_that_move_cost_one_plain_call(handed_over):
    def f(x):
        return np.sum(np.clip(x, 0.0, 1.0) ** 2)

    gradient = ft.jit(ft.grad(f))
    for x in (np.array([0.0, 1.0, 0.5]), np.array([1.0, 0.2, 0.0])):
        close(gradient(x), 2 * x)
    xs = np.tile([0.0, 1.0], (50, 1))
    close(ft.vmap(ft.grad(f))(xs), 2 * xs)
    assert len(handed_over) == 2


def test_writes_and_draws_happen_once_at_a_tie():
    rng, seen = np.random.default_rng(0), []

    def step(x):
        seen.append(rng.normal())
        return ft.grad(softplus)(x)

    with warnings.catch_warnings(action="ignore", category=ft.ReplayWarning):
        close(ft.jit(step)(ON), special.expit(ON))
    assert [*seen, rng.normal()] == np.random.default_rng(0).normal(size=2).tolist()


def test_many_tied_calls_need_no_new_trace():
    gradient = ft.jit(ft.grad(softplus))
    for _ in range(40):
        gradient(ON)
    close(gradient(AWAY), special.expit(AWAY))
    assert (gradient.cache.n_traces, gradient.cache.n_replays) == (1, 1)


def test_without_probes_a_plan_gives_the_path_taken(handed_over):
    gradient = ft.jit(ft.grad(softplus))
    with ft.config(probe=False):
        assert gradient(ON)[1] == ft.vmap(ft.grad(softplus))(ON[:, None])[1] == 1.0
    assert not handed_over
    close(gradient(ON), special.expit(ON))


def test_a_marked_comparison_of_constants_is_folded():
    def f(x):
        return x + ft.grad(lambda y: np.sum(np.where(y > 1.0, y * y, y)))(np.full(3, 2.0))

    close(ft.jit(f)(AWAY), AWAY + 4.0)


def test_plans_on_the_gpu_notice_ties(cupy, handed_over):
    gradient = ft.jit(ft.grad(softplus), device="cuda")
    distances = ft.jit(ft.grad(lambda x: np.sum(np.sqrt((x[:, None] - x) ** 2))), device="cuda")
    close(gradient(AWAY), special.expit(AWAY))
    close(distances(AWAY), [0.0, 4.0, -4.0])
    assert not handed_over
    close(gradient(cupy.asarray(ON, blocking=True)).get(), special.expit(ON))
    close(rows(ft.vmap(gradient))(ON), special.expit(ON))
    close(
        ft.vmap(gradient)(cupy.asarray(ON[:, None], blocking=True)).get()[:, 0], special.expit(ON)
    )
