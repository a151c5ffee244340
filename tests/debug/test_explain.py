"""`explain`."""

import re

import numpy as np
import pytest
from numba import njit

import flattape as ft

X = np.array([0.3, -1.2, 2.0])
RATE = 1.0


def f(x):
    y = np.sin(RATE * x)
    return np.sum(y * y) if x[0] > 0 else x[1]


@pytest.mark.parametrize(
    ("function", "recorder"),
    [(f, "eager"), (ft.grad(f), "eager"), (njit(f), "native"), (ft.jit(ft.grad(f)), "replay")],
)
def test_it_names_the_recorder_and_the_sizes(function, recorder):
    report = ft.explain(function, X)
    assert report.recorder == recorder
    assert f"{report.n_nodes} nodes, {report.n_edges} edges, {report.nbytes:,} bytes" in str(report)
    assert all(work.seconds > 0 and work.kind in str(report) for work in report.work)


def test_the_sizes_are_those_of_the_tape():
    with ft.Tape() as tape:
        f(tape.var(X))
    report = ft.explain(f, X)
    assert (report.n_nodes, report.n_edges, report.nbytes) == (
        tape.n_nodes,
        tape.n_edges,
        tape.nbytes,
    )


def test_it_shows_each_pass():
    report = ft.explain(ft.jit(ft.grad(lambda x: f(x) + f(x))), X)
    shrunk = {sizes.name for sizes in report.passes if sizes.nodes_after < sizes.nodes_before}
    assert shrunk >= {"dead code", "peepholes", "common subexpressions", "pruning", "fusion"}
    assert re.search(r"constant folding +\d+ -> \d+", str(report))


def test_it_says_why_a_function_was_traced_again(monkeypatch):
    g = ft.jit(f)
    g(X), g(-X), g(X[:2])
    monkeypatch.setitem(globals(), "RATE", 2.0)
    first = f.__code__.co_firstlineno
    assert ft.explain(g, X[:2]).notes == [
        "traces: 4, replays: 0, plans kept: 4",
        f"retraced: A branch, a count or a mask has come out differently. ({__file__}:{first + 2})",
        "retraced: args[0] is no longer float64 of shape (3,) in that layout.",
        f"retraced: RATE has changed. ({__file__}:{first + 1})",
    ]


def test_it_says_why_a_function_is_not_replayed():
    report = ft.explain(ft.jit(lambda x: x * len(dir(x))), X)
    assert report.recorder == "eager"
    assert "not replayed: It calls dir" in report.notes[-1]


def test_a_vmap_is_explained_by_its_first_lane():
    assert "first of 5 lanes" in str(ft.explain(ft.vmap(ft.grad(f)), np.ones((5, 3))))


def with_a_block(x):
    return np.linalg.cholesky(np.outer(x, x) + np.eye(len(x))).sum()


@pytest.mark.parametrize("function", [f, with_a_block, ft.jit(ft.grad(with_a_block))])
@pytest.mark.parametrize(("size", "most"), [(2, 200), (40, 5)])
def test_graphviz(function, size, most):
    text = ft.explain(function, np.ones(size)).to_graphviz(max_nodes=most)
    nodes = dict(re.findall(r'^  (n\d+) \[label="(.*)"\];$', text, re.M))
    arrows = re.findall(r"^  (n\d+) -> (n\d+)", text, re.M)
    assert text.startswith("digraph")
    assert len(text.splitlines()) == 3 + len(nodes) + len(arrows) < 200
    assert {node for arrow in arrows for node in arrow} <= nodes.keys()
    assert all((" x " in label) == (size > most) for label in nodes.values())
