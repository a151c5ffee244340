"""The problems rewritten by hand with whole arrays. `xp` is JAX's, PyTorch's or autograd's NumPy.

`xp` also has `logsumexp`, `sigmoid`, `constant`, and `scan`, which is JAX's or a Python loop.
"""

import itertools
import types

import numpy as np


def namespace(module, **more):
    names = ["sum", "exp", "log", "sqrt", "sin", "cos", "tanh", "concatenate", "stack"]
    return types.SimpleNamespace(**{name: getattr(module, name) for name in names} | more)


def rosenbrock(xp, x):
    head = x[:-1]
    a, b = x[1:] - head * head, 1.0 - head
    return xp.sum(100.0 * a * a + b * b)


def garch(xp, p, r):
    """The recurrence is linear, so doubling solves it in log(n) steps."""
    h = xp.concatenate([xp.constant(np.ones(1)), p[0] + p[1] * (r[:-1] * r[:-1])])
    shift, factor = 1, p[2]
    while shift < len(r):
        h = h + factor * xp.concatenate([xp.constant(np.zeros(shift)), h[:-shift]])
        shift, factor = 2 * shift, factor * factor
    return garch_likelihood(xp, h[1:], r[1:] - p[3])


def garch_likelihood(xp, h, e):
    return -0.5 * xp.sum(xp.log(h) + e * e / h)


def logistic(xp, w, features, labels):
    z = features @ w
    return xp.sum(labels * z - xp.log(1.0 + xp.exp(z)))


def lennard_jones(xp, x, eye):
    """Each pair twice, from a Gram matrix, which is faster than differences or gathering pairs."""
    x = x.reshape(-1, 3)
    norms = xp.sum(x * x, 1)
    # A particle is put at distance 1 from itself, where the energy is 0.
    q = 1.0 / (norms + norms[:, None] - (2.0 * x) @ x.T + eye)
    q3 = q * q * q
    return 2.0 * xp.sum(q3 * q3 - q3)


def advection(xp, q, steps):
    c = 0.125

    def step(q, _):
        left, right = q[:-1], q[1:]
        flux = 0.5 * c * (1.0 + c) * left + 0.5 * c * (1.0 - c) * right
        inner = q[1:-1] + flux[:-1] - flux[1:]
        return xp.concatenate([inner[-1:], inner, inner[:1]]), None

    q = xp.scan(step, q, None, steps)[0]
    return xp.sum(q * q)


def predator_prey(xp, p, steps):
    """Both populations in one array."""
    h, growth = 0.002, xp.stack([p[0], -p[3]])
    meeting = xp.stack([0.0 * p[0], -p[1], p[2], 0.0 * p[0]]).reshape(2, 2)

    def rates(y):
        return y * (growth + meeting @ y)

    def step(y, _):
        a = rates(y)
        b = rates(y + 0.5 * h * a)
        c = rates(y + 0.5 * h * b)
        y = y + h / 6.0 * (a + 2.0 * (b + c) + rates(y + h * c))
        return y, y

    path = xp.scan(step, xp.constant(np.array([1.0, 0.5])), None, steps)[1]
    return xp.sum((path[:, 0] - 1.0) ** 2)


def gaussian_mixture(xp, p, points, k, places):
    n, d = points.shape
    logits, means = p[:k], p[k : k + k * d].reshape(k, 1, d)
    factors = p[k + k * d :].reshape(k, -1)
    entries = xp.concatenate([xp.exp(factors[:, :d]), factors[:, d:]], 1)
    matrices = (entries @ places).reshape(k * d, d)
    shifts = xp.sum(matrices.reshape(k, d, d) * means, 2)
    z = (matrices @ points.T).reshape(k, d, n) - shifts[:, :, None]
    terms = (logits + xp.sum(factors[:, :d], 1))[:, None] - 0.5 * xp.sum(z * z, 1)
    prior = 0.5 * xp.sum(entries * entries)
    return xp.sum(xp.logsumexp(terms, 0)) - n * xp.logsumexp(logits, 0) + prior


def triangle_places(d):
    """The matrix of 0 and 1 that lays a factor's entries out as a square."""
    rows, columns = np.tril_indices(d, -1)
    return np.eye(d * d)[np.concatenate([(d + 1) * np.arange(d), d * rows + columns])]


def reproject(xp, row, feature):
    """Each entry may be a vector. The branch for no rotation, which is never taken, is left out."""
    a, b, c = row[0], row[1], row[2]
    x, y, z = row[11] - row[3], row[12] - row[4], row[13] - row[5]
    cx, cy, cz = b * z - c * y, c * x - a * z, a * y - b * x
    square = a * a + b * b + c * c
    angle = xp.sqrt(square)
    cosine, sinc = xp.cos(angle), xp.sin(angle) / angle
    along = (a * x + b * y + c * z) * (1.0 - cosine) / square
    depth = z * cosine + cz * sinc + c * along
    u = (x * cosine + cx * sinc + a * along) / depth
    v = (y * cosine + cy * sinc + b * along) / depth
    r2 = u * u + v * v
    zoom = row[6] * (1.0 + r2 * (row[9] + row[10] * r2))
    return row[14] * (u * zoom + row[7] - feature[0]), row[14] * (v * zoom + row[8] - feature[1])


def lstm(xp, p, text, start):
    """A layer at a time, so that only what depends on its own state is inside the loop."""
    (n, d), layers = text.shape, len(start)
    gates, outer = p[: 8 * layers * d].reshape(layers, 8, d), p[8 * layers * d :].reshape(3, d)
    x = text[:-1] * outer[0]
    for layer in range(layers):
        w = [gates[layer, i] for i in range(8)]

        def step(state, inputs, w=w):
            (hidden, cell), (forget, emit) = state, inputs
            cell = cell * forget + xp.sigmoid(hidden * w[1] + w[5]) * xp.tanh(hidden * w[3] + w[7])
            hidden = emit * xp.tanh(cell)
            return (hidden, cell), hidden

        inputs = xp.sigmoid(x * w[0] + w[4]), xp.sigmoid(x * w[2] + w[6])
        x = xp.scan(step, (start[layer, 0], start[layer, 1]), inputs, n - 1)[1]
    y = x * outer[1] + outer[2]
    log_norm = xp.log(2.0 + xp.sum(xp.exp(y), 1))
    return xp.sum(text[1:] * (log_norm[:, None] - y)) / ((n - 1) * d)


def determinant(xp, entries, n, levels):
    """All the minors of one size at once. Like the recursion, it shares none of them."""
    a = entries.reshape(n, n)
    minors = a[n - 1][levels[n - 1]]
    for row in range(n - 2, -1, -1):
        signed = xp.concatenate([a[row], -a[row]])
        minors = xp.sum(signed[levels[row]] * minors.reshape(n - row, -1), 0)
    return minors[0]


def expansion_levels(n):
    """For each row, the column of each term of each minor, plus n where the sign is negative."""
    levels, remaining = [], np.arange(n)[:, None]
    for size in range(n, 0, -1):
        levels.append(remaining + n * (np.arange(size)[:, None] % 2))
        remaining = np.hstack([np.delete(remaining, i, 0) for i in range(size)])
    return levels


def tables(problem):
    """Further arguments, which depend only on sizes and are made once."""
    if problem.name == "lennard_jones":
        return (np.eye(problem.x.size // 3),)
    if problem.name == "gaussian_mixture":
        return (triangle_places(problem.args[0].shape[1]),)
    return (expansion_levels(*problem.args),) if problem.name == "determinant" else ()


def python_scan(stack, unstack):
    def scan(step, state, inputs, length):
        outputs = []
        rows = zip(*map(unstack, inputs), strict=True) if inputs else itertools.repeat(None, length)
        for row in rows:
            state, output = step(state, row)
            outputs.append(output)
        return state, None if output is None else stack(outputs)

    return scan
