"""CasADi: a graph that is built once, with the data as constants, and evaluated in its buffers.

It is a graph of matrices (MX) where that is faster, and else of the loops' own scalars (SX).
"""

import casadi
import numpy as np

from rivals import vectorised
from rivals.problems import block_columns
from rivals.scalars import in_python, objects


def rosenbrock(x):
    return 100.0 * casadi.sumsqr(x[1:] - x[:-1] ** 2) + casadi.sumsqr(1.0 - x[:-1])


def garch(p, r):
    h, shift, factor = casadi.vertcat(1.0, p[0] + p[1] * r[:-1] ** 2), 1, p[2]
    while shift < len(r):
        h = casadi.vertcat(h[:shift], h[shift:] + factor * h[:-shift])
        shift, factor = 2 * shift, factor * factor
    return -0.5 * casadi.sum1(casadi.log(h[1:]) + (casadi.DM(r[1:]) - p[3]) ** 2 / h[1:])


def logistic(w, features, labels):
    z = casadi.DM(features) @ w
    return casadi.dot(labels, z) - casadi.sum1(casadi.log(1.0 + casadi.exp(z)))


def lennard_jones(x):
    i, j = np.triu_indices(x.numel() // 3, 1)
    q = 1.0 / sum((x[3 * i + k] - x[3 * j + k]) ** 2 for k in range(3))
    q3 = q * q * q
    return 4.0 * casadi.dot(q3, q3 - 1.0)


def advection(q, steps):
    c, n = 0.125, q.numel()
    for _ in range(steps):
        flux = 0.5 * c * (1.0 + c) * q[:-1] + 0.5 * c * (1.0 - c) * q[1:]
        inner = q[1:-1] + flux[:-1] - flux[1:]
        q = casadi.vertcat(inner[n - 3], inner, inner[0])
    return casadi.sumsqr(q)


def log_sum_exp(terms):
    top = terms[0]
    for term in terms[1:]:
        top = casadi.fmax(top, term)
    return top + casadi.log(sum(casadi.exp(term - top) for term in terms))


def gaussian_mixture(p, points, k):
    (n, d), terms, prior = points.shape, [], 0.0
    means, factors = casadi.reshape(p[k : k + k * d], d, k), casadi.reshape(p[k + k * d :], -1, k)
    order = np.argsort(vectorised.triangle_places(d).argmax(axis=1))
    points = casadi.DM(points)
    for c in range(k):
        entries = casadi.vertcat(casadi.exp(factors[:d, c]), factors[d:, c])
        matrix = casadi.MX(casadi.Sparsity.upper(d), entries[order])
        z = points @ matrix - casadi.repmat(means[:, c].T @ matrix, n, 1)
        terms.append(p[c] + casadi.sum1(factors[:d, c]) - 0.5 * casadi.sum2(z * z))
        prior += 0.5 * casadi.sumsqr(entries)
    return casadi.sum1(log_sum_exp(terms)) - n * log_sum_exp(casadi.vertsplit(p[:k])) + prior


def lstm(p, text, start):
    def sigmoid(x):
        return 1.0 / (1.0 + casadi.exp(-x))

    (n, d), text = text.shape, casadi.DM(text.T)
    rows = casadi.vertsplit(p, d)
    x = text[:, :-1] * rows[-3]
    for layer, (hidden, cell) in enumerate(start):
        w, outputs = rows[8 * layer : 8 * layer + 8], []
        inputs = (casadi.horzsplit(sigmoid(x * w[i] + w[i + 4])) for i in (0, 2))
        for forget, emit in zip(*inputs, strict=True):
            cell = forget * cell + sigmoid(w[1] * hidden + w[5]) * casadi.tanh(w[3] * hidden + w[7])
            outputs.append(hidden := emit * casadi.tanh(cell))
        x = casadi.horzcat(*outputs)
    y, wanted = x * rows[-2] + rows[-1], text[:, 1:]
    log_norm = casadi.log(2.0 + casadi.sum1(casadi.exp(y)))
    return (casadi.dot(casadi.sum1(wanted), log_norm) - casadi.dot(wanted, y)) / ((n - 1) * d)


def determinant(entries, n):
    minors = 1.0
    for row, level in reversed(list(enumerate(vectorised.expansion_levels(n)))):
        a = entries[n * row : n * row + n]
        terms = casadi.vertcat(a, -a)[level.ravel()] * minors
        minors = casadi.sum2(casadi.reshape(terms, level.shape[::-1]))
    return minors


def blocks(x, seen, features, cameras):
    row = [casadi.MX.sym("entry", len(seen)) for _ in range(15)]
    values = vectorised.reproject(casadi, row, casadi.horzsplit(casadi.DM(features)))
    slopes = [s for value in values for s in casadi.reverse([casadi.sum1(value)], row, [[1.0]])[0]]
    outputs = [casadi.densify(casadi.horzcat(*parts)) for parts in (values, slopes)]
    columns = block_columns(x.numel(), seen, cameras).T
    return casadi.Function("blocks", row, outputs)(*(x[places] for places in columns))


_FORMS = rosenbrock, garch, logistic, lennard_jones, advection, gaussian_mixture, lstm, determinant
MATRIX_FORMS = {f.__name__: f for f in _FORMS}


def prepare(problem):
    name, f, x, args = problem
    if name == "bundle_adjustment":
        symbols = casadi.MX.sym("x", x.size)
        outputs = blocks(symbols, *args)
        values, jacobian = np.empty((2, len(args[0]))), np.empty((2, 15, len(args[0])))
        results, views = (values, jacobian), (values.T, jacobian.transpose(2, 0, 1))
    else:
        if name in MATRIX_FORMS:
            symbols = casadi.MX.sym("x", x.size)
            value = MATRIX_FORMS[name](symbols, *args)
        else:
            symbols = casadi.SX.sym("x", x.size)
            entries = np.fromiter(casadi.vertsplit(symbols), object)
            value = in_python(f, casadi)(entries, *objects(args))
        outputs = [value, casadi.densify(casadi.gradient(value, symbols))]
        results = views = np.empty(()), np.empty(x.size)
    function = casadi.Function("f", [symbols], list(outputs))
    buffers, evaluate = function.buffer()
    buffers.set_arg(0, memoryview(x))
    for i, result in enumerate(results):
        buffers.set_res(i, memoryview(result.reshape(-1)))

    def call(keep=(function, buffers, x)):
        evaluate()
        return views

    return call
