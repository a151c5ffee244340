"""Each pass and each way of batching keeps a graph's outputs, and does what it is for."""

import numpy as np
import pytest
from hypothesis import given, settings

import flattape as ft
import networks
from flattape.lifting.hooks.calls import call
from flattape.replay.capture.tracing import Tracing
from flattape.replay.graph import batching, passes
from flattape.replay.plans.compiler import BATCHING, Compiler
from flattape.replay.plans.plan import Plan
from flattape.replay.symbols.trace import Trace
from flattape_kernels.cpu.replay import graph as g
from tests.programs.test_random_programs import build, programs, seeds
from tests.support.checks import check_replays, same

SPECIAL = np.array([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e308, 5e-324, 0.1])


def traced(f, *args):
    """The graph without any pass, and its inputs."""
    tracing = Tracing(Compiler(False, "off"), args, {})
    found = tracing.run(f, lambda f, args, kwargs: call(f, *args))
    return found.graph, found.inputs


def bits(graph, inputs, fuses=False):
    outputs = Plan(graph, fuses).run(inputs)
    return outputs and [np.where(np.isnan(x), np.nan, x).tobytes() for x in outputs]


def count(graph, code):
    return len(graph.having(code))


def batched_by(strategy):
    def batch(graph):
        (schedule,) = batching.schedules(graph, np.zeros(len(graph.nodes), bool), (strategy,))
        return batching.batched(graph, schedule)[0]

    return batch


PASSES = [*passes.SIMPLIFICATIONS, passes.no_steering, *map(batched_by, batching.STRATEGIES)]


def many_times(f):
    """So that there is something to batch and to sum."""
    return lambda x: (
        sum(f(x * (1 + k / 64)) for k in range(2)) + sum(x[k % 4] * k for k in range(40))
    )


@pytest.mark.parametrize("change", PASSES)
@settings(max_examples=15)
@given(programs, seeds)
def test_a_pass_is_pure_and_keeps_every_bit(change, source, seed):
    f, x, v = build(source, seed)
    graph, _ = traced(ft.value_and_grad(many_times(f)), x)
    before = graph.copy()
    new = change(graph)
    assert (graph.nodes == before.nodes).all()
    assert (graph.edges == before.edges).all()
    assert bits(graph, [x]) is not None
    for point in (x, x + 1e-3 * v):
        assert bits(new, [point]) == bits(graph, [point])


@settings(max_examples=15)
@given(programs, seeds)
def test_fusion_keeps_every_bit(source, seed):
    f, x, _ = build(source, seed)
    graph, _ = traced(ft.value_and_grad(f), x)
    assert bits(graph, [x], fuses=True) == bits(graph, [x])


@settings(max_examples=15)
@given(programs, seeds)
def test_pruning_drops_no_derivative_and_keeps_nothing_passive(source, seed):
    f, x, v = build(source, seed)
    graph, _ = traced(lambda x, v: f(x) + f(v), x, v)
    of_x, of_v, of_both = (passes.needs_derivative(graph, which) for which in ([0], [1], [0, 1]))
    assert ((of_x | of_v) == of_both).all()
    # The paths meet only in sums: that of the two values, and those of the guards.
    assert set(graph.nodes[of_x & of_v, g.CODE]) == {g.ADD, g.OUTPUT}
    same(ft.jit(ft.grad(lambda x, v: f(x) + f(v)))(x, v), ft.grad(f)(x))


IDENTITIES = "x * 1, 1 * x, x * -1, x / 1, x - 0.0, x + -0.0, x ** 1, -(-x), x + -y, x - -y"
TRAPS = "x + 0.0, x - -0.0, x * 0, 0.0 - x, x - x, x / x, 1 / x, x ** 0, (x + 1) - 1"


@pytest.mark.parametrize("text", [*IDENTITIES.split(", "), *TRAPS.split(", ")])
def test_peepholes_keep_ieee_results(text):
    f = eval(f"lambda x, y: {text}")
    x, y = (a.ravel() for a in np.meshgrid(SPECIAL, SPECIAL))
    graph, _ = traced(f, x, y)
    new = passes.peepholes(graph)
    with np.errstate(all="ignore"):
        assert bits(new, [x, y]) == [np.where(np.isnan(f(x, y)), np.nan, f(x, y)).tobytes()]
    assert (len(new.nodes) < len(graph.nodes)) == (text in IDENTITIES.split(", "))


def test_dead_code_goes():
    graph, _ = traced(lambda x: (np.exp(x), x + 1), SPECIAL)
    assert len(passes.dead_code(graph.keeping([0, 2])).nodes) == len(graph.nodes) - 1


def test_constants_fold():
    graph, _ = traced(ft.grad(lambda x: 3 * np.mean(2 * x)), SPECIAL)
    assert count(graph, g.CHAIN) > count(passes.constant_folding(graph), g.CHAIN)


def test_common_subexpressions_are_shared():
    graph, _ = traced(lambda x: np.sqrt(x + 1) * np.sqrt(x + 1), SPECIAL)
    assert (count(graph, g.SQRT), count(passes.common_subexpressions(graph), g.SQRT)) == (2, 1)


def test_a_running_total_is_one_node_that_rounds_as_the_loop_does():
    def total(x):
        s = x[0]
        for i, term in enumerate(x):
            s = s - term if i % 3 else term + s
        return s

    x = np.random.default_rng(0).normal(size=100) * 10.0 ** (np.arange(100) % 17)
    graph = passes.fused_sums(traced(total, x)[0])
    assert (count(graph, g.SUM), count(graph, g.ADD)) == (1, 0)
    assert ft.jit(total)(x) == total(x)


def test_the_intermediates_of_an_expression_take_no_memory():
    def f(x):
        return np.sum(np.sin(x) * (x + 1) ** 2 - x / 3)

    x = np.ones(1_000_000)
    fused, apart = (ft.explain(ft.jit(f, optimize=flag), x) for flag in (True, False))
    assert (len(fused.work), fused.work[0].batches) == (1, 1)
    assert fused.nbytes < x.nbytes / 100 < 2 * x.nbytes < apart.nbytes
    assert not any(sizes.name in ("peepholes", "fusion") for sizes in apart.passes)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", BATCHING)
@pytest.mark.parametrize("optimize", [True, False])
@settings(max_examples=12)
@given(programs, seeds)
def test_replay_equals_eager_at_new_inputs(optimize, strategy, source, seed):
    f, x, v = build(source, seed)
    eager = ft.value_and_grad(lambda x: sum(f(x + k / 999) for k in range(1 + 8 * (seed % 2))))
    jitted = ft.jit(eager, optimize=optimize, batching=strategy)
    for point in (x, x + 1e-4 * v, v, x - 1e-4 * v, x + v):
        same(jitted(point), eager(point), rtol=1e-9, atol=1e-11)
    assert jitted.cache.obstacle is None
    assert jitted.cache.n_traces < 5


def products_of(f, *args, **options):
    return count(check_replays(f, args, **options).cache.paths[0].program.plan.graph, g.PRODUCT)


@pytest.mark.parametrize("strategy", ["depth", "agenda", "auto"])
@pytest.mark.parametrize(
    "text", ["W @ x", "x @ W", "W.T @ x", "np.dot(x, W.T)", "np.stack([x, -x]) @ W"]
)
def test_products_with_a_shared_matrix_are_one_forwards_and_backwards(text, strategy):
    layer = eval(f"lambda W, x: {text}")

    def f(W, b, xs):
        return sum(np.sum(np.tanh(layer(W, x) + b)) for x in xs)

    rng = np.random.default_rng(0)
    args = rng.normal(size=(9, 9)), rng.normal(size=9), list(rng.normal(size=(12, 9)))
    assert products_of(f, *args, batching=strategy) == 1
    assert products_of(ft.grad(f, (0, 1, 2)), *args, batching=strategy) == 3
    assert products_of(f, *args, batching="off") == 12


def test_the_operand_with_the_most_uses_is_the_shared_one():
    rng = np.random.default_rng(0)
    matrices, vectors = list(rng.normal(size=(6, 5, 5))), list(rng.normal(size=(9, 5)))

    def f(matrices, vectors):
        return [m @ v for m in matrices for v in vectors]

    assert products_of(f, matrices[:2], vectors) == 2
    assert products_of(f, matrices, vectors[:1]) == 1


def test_contiguous_operands_are_read_in_place_and_others_gathered():
    def f(W, x, rows):
        return [np.tanh(W @ x[i]) for i in rows]

    W, x = np.ones((4, 4)), np.arange(32.0).reshape(8, 4)
    for rows, copies in ((range(8), 0), ((0, 5, 2, 7), 1)):
        graph = check_replays(f, (W, x, rows)).cache.paths[0].program.plan.graph
        assert (count(graph, g.COPY), count(graph, g.VIEW)) == (copies, copies)


@pytest.mark.parametrize("strategy", BATCHING)
def test_a_recurrent_network_equals_the_one_batched_by_hand(strategy):
    params, *data = networks.recurrent_problem(9, 40, longest=12)
    g = check_replays(ft.grad(networks.recurrent), (params, *data), batching=strategy)
    same(g(params, *data), ft.grad(networks.recurrent_by_hand)(params, *networks.packed(*data)))


def test_the_agenda_waits_where_depth_does_not():
    params, *data = networks.recurrent_problem(9, 8, longest=12)
    depth, agenda, auto = (
        products_of(networks.recurrent, params, *data, batching=x)
        for x in ("depth", "agenda", "auto")
    )
    assert auto == agenda < depth


def test_an_opaque_step_for_each_example_does_not_break_the_batch():
    def f(W, xs):
        return sum(np.tanh(W @ np.gradient(x)) for x in xs)

    rng = np.random.default_rng(0)
    assert products_of(f, np.ones((4, 4)), rng.normal(size=(9, 4)), batching="agenda") == 1


def test_what_is_run_afresh_is_still_batched():
    params, rng = networks.tree_parameters(6), np.random.default_rng(0)
    trees = [networks.random_tree(np.random.RandomState(i), 12) for i in range(8)]

    def noisy(p):
        return networks.tree_network(p, trees) + 0 * rng.random()

    with pytest.warns(ft.ReplayWarning, match="random"):
        report = ft.explain(ft.jit(noisy), params)
    assert report.recorder == "replay"
    assert sum(work.batches for work in report.work if work.kind == "matmul") < 12


def test_asking_for_a_value_runs_just_the_pending_batches(monkeypatch):
    ran, evaluate = [], Trace._evaluate

    def spy(self, graph, addresses, start, stop):
        ran.append(int(np.sum(graph.nodes[start:stop, g.CODE] == g.PRODUCT)))
        evaluate(self, graph, addresses, start, stop)

    def f(W, xs):
        hs = [np.tanh(W @ x) for x in xs]
        if sum(hs).sum() > 0:
            hs = [W @ h for h in hs[:3]]
        return hs if hs[0][0] > 0 else [W @ h for h in hs]

    monkeypatch.setattr(Trace, "_evaluate", spy)
    check_replays(f, (np.ones((3, 3)), list(np.arange(60.0).reshape(20, 3))))
    assert ran == [1, 3]


@pytest.mark.parametrize("shift", [1, 511, 512, 700, 1499])
def test_a_sum_is_cleared_ahead_of_each_tile(shift):
    def f(x):
        return np.sum(x[shift:1500] * np.sin(x[: 1500 - shift])) + np.sum(x[3:9] ** 2)

    points = np.random.default_rng(0).normal(size=(2, 1700))
    check_replays(ft.grad(f), (points[0],), (points[1],))
