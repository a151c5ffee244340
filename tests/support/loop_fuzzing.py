"""Random loops of the kinds that native recording shortens, checked against eager recording.

`python -m tests.support.loop_fuzzing 0 200` checks those seeds.
"""

import math
import random
import sys

import numpy as np
from numba import njit

import flattape as ft

TEMPLATE = """
def f(p, x, y, n):
    total, out = 0.0, np.zeros(len(x))
    for k in range(2):
        a, b, s = {starts}
        out[{spot}] = x[1]
        for i in range(1, n):
{body}
        total += {result} + np.sum(out * out)
        x = {next}
    return total
"""
STEADY = ["p[0]", "p[1]", "p[2]", "0.7", "k", "p[k]"]
DATA = ["x[i]", "x[i - 1]", "y[i]", "x[n - i]"]
OWN = ["out[i - 1]", "out[i]", "out[i - 3]", "out[i - 4]"]


def expression(rng, atoms, depth):
    if not depth:
        return rng.choice(atoms)
    a, b = (expression(rng, atoms, rng.randrange(depth)) for _ in "ab")
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (1.0 + {} ** 2))"]
    forms += ["math.sin({})", "max({}, {} - 0.1)", "({0} if {1} > 0.2 else 0.5)"]
    return rng.choice(forms).format(a, b)


def term(rng, atoms, depth):
    """Only of what vectors can hold."""
    if not depth:
        return rng.choice(atoms)
    a, b = (term(rng, atoms, rng.randrange(depth)) for _ in "ab")
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (1.0 + {} ** 2))"]
    forms += ["abs({} - 0.1)", "math.sqrt(2.0 + {} ** 2)", "({} * (1.5 if {} > 0.2 else 0.5))"]
    return rng.choice(forms).format(a, b)


def statement(rng, kind):
    atoms = rng.sample(STEADY, 3) + rng.sample(DATA, rng.randrange(3))
    if kind == "stencil":
        factors = ["0.5", "-1.0", "(k + 0.25)", "0.0", "p[0]"]
        terms = [f"{rng.choice(factors)} * {x}" for x in rng.sample([*DATA, *OWN], 2)]
        return f"out[i] = {' + '.join(terms)}{rng.choice(['', '', ' + p[1]'])}"
    if kind == "wide sum":
        atoms = [*rng.sample(STEADY, 2), *DATA, "x[i // 2]", "out[i]", "0.1 * i"]
        return f"s = s {rng.choice('+-')} {term(rng, atoms, 3)} + {rng.choice(atoms)}"
    if kind == "sum":
        line = f"s += {expression(rng, atoms + DATA[:2], 2)}"
    else:
        value = expression(rng, [*atoms, "a", "b"], 2)
        line = rng.choice(["a = 0.3 * a + math.tanh({})", "a, b = b, math.cos({})", "s -= {}"])
        line = line.format(value)
    test = f"if {rng.choice(['y[i]', 'x[i]', 'a', 's'])} > {rng.choice([0.0, 0.5, 1.2])}: "
    return rng.choice(
        [line, line, line, test + line, f"{test}break\n{line}", f"{line}\n{test}break"]
    )


def generate(seed):
    rng = random.Random(seed)
    kind = ["sum", "recurrence", "stencil", "wide sum"][seed % 4]
    lines = [statement(rng, kind) for _ in range(rng.randint(1, 3) if kind == "recurrence" else 1)]
    return TEMPLATE.format(
        spot=rng.randrange(25),
        starts=", ".join(rng.choice(["0.3", "p[2]", "total", "x[0]"]) for _ in "abs"),
        body="\n".join(" " * 12 + line for line in "\n".join(lines).splitlines()),
        result=rng.choice(["s * s", "s + a", "s * a * b"]),
        next=rng.choice(["x", "out + x"]) if kind == "stencil" else "x",
    )


def check(source, second_order=False):
    names = {"np": np, "math": math}
    exec(source, names)
    f, compiled, rng = names["f"], njit(names["f"]), np.random.default_rng(0)
    in_one_call = ft.value_and_grad(compiled, (0, 1))
    for n in (0, 2, 3, 5, 22, 25):
        args = rng.normal(size=3), rng.normal(size=25), rng.normal(size=25), n
        value, wanted = ft.value_and_grad(f, (0, 1, 2))(*args)
        found = in_one_call(*args)
        np.testing.assert_allclose(found[0], value, rtol=1e-11)
        pairs = list(zip(found[1], wanted, strict=False))
        for position in range(3):
            ours, eager = (ft.jacobian(g, position, sparse=True)(*args) for g in (compiled, f))
            assert set(ours.indices) <= set(eager.indices)
            pairs.append((ours.toarray()[0], wanted[position]))
        if second_order:
            pairs.append([ft.hvp(g)(args[0], args[1][:3], *args[1:]) for g in (compiled, f)])
            pairs.append([ft.hessian(g, 1)(*args) for g in (compiled, f)])
        for got, want in pairs:
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-11 * (1 + abs(want).max()))


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(generate(seed), second_order=seed % 5 == 0)
        except Exception as error:
            print(f"Seed {seed}:{generate(seed)}{error!r}", flush=True)
