"""Programs in different styles, written with no thought for differentiation."""

import copy
import math
from collections import defaultdict, namedtuple
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import combinations, pairwise
from math import erf, exp, log, pi, sqrt

import numpy as np
import pandas as pd
import scipy.sparse
from scipy import linalg, special, stats

rng = np.random.RandomState(3)


def fortran_heat(x, n=12):
    """Explicit loops, work arrays and a Thomas solver that overwrites its arguments."""

    def tridag(a, b, c, r, u):
        gam = np.empty(n)
        bet = b[0]
        u[0] = r[0] / bet
        for j in range(1, n):
            gam[j] = c[j - 1] / bet
            bet = b[j] - a[j] * gam[j]
            u[j] = (r[j] - a[j] * u[j - 1]) / bet
        for j in range(n - 2, -1, -1):
            u[j] -= gam[j + 1] * u[j + 1]

    a, b, c, u = (np.zeros(n) for _ in range(4))
    old = np.sin(np.linspace(0, pi, n))
    for _ in range(5):
        for i in range(n):
            k = x[0] * math.exp(x[1] * old[i])
            a[i] = c[i] = -k
            b[i] = 1 + 2 * k + x[2]
        tridag(a, b, c, old, u)
        old[:] = u
    return float(np.dot(u, u))


def no_numpy_pricer(x):
    """Lists and math alone: an American put on a tree, less Black-Scholes."""
    spot, rate, vol = map(float, x)
    steps, strike = 15, 100.0
    up = exp(vol * sqrt(1 / steps))
    p = (exp(rate / steps) - 1 / up) / (up - 1 / up)
    values = [max(strike - spot * up ** (2 * j - steps), 0.0) for j in range(steps + 1)]
    for i in reversed(range(steps)):
        held = [exp(-rate / steps) * (p * b + (1 - p) * a) for a, b in pairwise(values)]
        values = [max(v, strike - spot * up ** (2 * j - i)) for j, v in enumerate(held)]
    d1 = (log(spot / strike) + rate + vol**2 / 2) / vol
    cdf = lambda z: (1 + erf(z / sqrt(2))) / 2  # noqa: E731
    return values[0] - (strike * exp(-rate) * cdf(vol - d1) - spot * cdf(-d1))


@dataclass
class Body:
    mass: float
    position: np.ndarray
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(2))

    def __post_init__(self):
        self.position = np.array(self.position, dtype=float)

    @cached_property
    def radius(self):
        return 0.1 * self.mass ** (1 / 3)


def object_orbits(x):
    """Dataclasses, deep copies and forces accumulated in place."""
    bodies = [Body(x[0], [0, 0]), Body(x[1], [1, x[2]]), Body(0.5, [-1, 0.3])]
    history = []
    for _ in range(6):
        for p, q in combinations(bodies, 2):
            d = q.position - p.position
            pull = 0.05 * d / (np.linalg.norm(d) + p.radius + q.radius) ** 3
            p.velocity += q.mass * pull
            q.velocity -= p.mass * pull
        for body in bodies:
            body.position += 0.2 * body.velocity
        history.append(copy.deepcopy(bodies))
    return sum(math.dist(a[2].position, b[1].position) for a, b in pairwise(history))


def hidden_markov(x, y=rng.randn(25)):  # noqa: B008
    """The forward algorithm in logs, with SciPy's densities."""
    log_a = special.log_softmax(x[:4].reshape(2, 2), axis=1)
    emit = np.column_stack([stats.norm.logpdf(y, m, np.exp(x[6])) for m in x[4:6]])
    alpha = np.full((len(y), 2), -np.inf)
    alpha[0] = emit[0] - log(2)
    for t in range(1, len(y)):
        alpha[t] = special.logsumexp(alpha[t - 1][:, None] + log_a, axis=0) + emit[t]
    return -np.logaddexp.reduce(alpha[-1])


Reaction = namedtuple("Reaction", "rate inputs outputs")


def reaction_network(x):
    """Dictionaries, named tuples, generators and a fold."""
    network = [Reaction(x[0], "AB", "C"), Reaction(x[1], "C", "AD"), Reaction(0.3, "DD", "B")]

    def advance(amounts, dt):
        change = defaultdict(float)
        for rate, inputs, outputs in network:
            flux = rate * math.prod(amounts[s] for s in inputs)
            for sign, species in ((-1, inputs), (1, outputs)):
                for s in species:
                    change[s] += sign * flux
        return {s: v + dt * change[s] for s, v in amounts.items()}

    final = reduce(advance, [0.1] * 20, dict(A=1.0, B=x[2], C=0.0, D=0.0))  # noqa: C408
    return math.fsum(v * log(v) for v in sorted(final.values())[1:])


TRIAL = pd.DataFrame({"dose": rng.rand(30), "site": rng.randint(0, 3, 30), "n": rng.poisson(3, 30)})


def data_frame_regression(x):
    """A Poisson model on the columns of a data frame."""
    eta = x[0] * np.log1p(TRIAL["dose"]) + x[1:][TRIAL.site.to_numpy()]
    deviance = np.exp(eta) - TRIAL.n * eta + special.gammaln(TRIAL.n + 1)
    return deviance.mean() + 0.1 * eta.std()


LAPLACIAN = scipy.sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(20, 20)).tocsr()


def sparse_conjugate_gradients(x):
    """A matrix-free solver with preallocated buffers and out arguments."""
    grid = np.linspace(0, 1, 20)
    shift = np.polyval(x, grid) ** 2 + 1
    u, r, work = np.zeros(20), np.ones(20), np.empty(20)
    p, rr = r.copy(), 20.0
    while rr > 1e-26:
        np.multiply(shift, p, out=work)
        work -= LAPLACIAN @ p
        step = rr / p.dot(work)
        u += step * p
        r -= step * work
        rr, previous = r @ r, rr
        p *= rr / previous
        p += r
    return np.trapezoid(np.gradient(u, grid) ** 2, grid)


def compartments(x, times=(0.5, 1.0, 4.0)):
    """A matrix exponential, built from nested lists."""
    ka, ke, k12, k21 = np.exp(x)
    rates = [[-ka, 0, 0], [ka, -ke - k12, k21], [0, k12, -k21]]
    levels = np.array([linalg.expm(np.array(rates) * t) @ [1, 0, 0] for t in times])
    return stats.lognorm.logpdf([0.3, 0.35, 0.1], 0.2, scale=levels[:, 1]).sum()


def tight_binding(x, n=6):
    """A Hamiltonian filled by fancy indexing, and its spectrum."""
    h = np.zeros((n, n))
    i = np.arange(n - 1)
    h[i, i + 1] = h[i + 1, i] = -x[0] * (1 + x[1] * (-1.0) ** i)
    h.flat[:: n + 1] = x[2] * np.cos(np.arange(n))
    energies, states = linalg.eigh(h)
    occupation = special.expit(-energies / 0.3)
    density = np.einsum("ik,k,ik->i", states, occupation, states)
    return energies @ occupation + np.var(density)


def monte_carlo_risk(x):
    """Seeded draws, sorting, quantiles and sums into bins."""
    draws = np.random.default_rng(1)
    losses = np.zeros(40)
    events = draws.integers(0, 40, 100)
    np.add.at(losses, events, draws.lognormal(x[0], x[1], 100))
    losses = np.clip(losses - x[2], 0, None)
    tail = losses[losses >= np.percentile(losses, 80)]
    return tail.mean() + np.median(losses) + np.sort(losses)[-2]


PROGRAMS = {
    fortran_heat: [0.3, 0.2, 0.1],
    no_numpy_pricer: [97.0, 0.04, 0.25],
    object_orbits: [1.5, 0.8, 0.4],
    hidden_markov: [1.0, -0.5, 0.2, 0.9, -0.6, 0.7, -0.2],
    reaction_network: [1.2, 0.7, 0.8],
    data_frame_regression: [0.5, 1.0, 0.8, 1.2],
    sparse_conjugate_gradients: [0.6, -0.4, 0.9],
    compartments: [0.1, -0.8, -0.5, -1.0],
    tight_binding: [1.0, 0.2, 0.5],
    monte_carlo_risk: [0.1, 0.6, 0.35],
}
