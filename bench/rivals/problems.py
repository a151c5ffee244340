"""The ten problems: the six workloads, and four from the definitions of ADBench and GradBench."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import njit

from workloads import WORKLOADS


@njit
def log_sum_exp(terms):
    top = terms[0]
    for i in range(1, terms.size):
        if terms[i] > top:
            top = terms[i]
    total = 0.0
    for i in range(terms.size):
        total += math.exp(terms[i] - top)
    return top + math.log(total)


@njit
def gaussian_mixture(p, points, k):
    """Full covariances with a Wishart prior, less the constant terms.

    Each component's factor is the logarithm of its diagonal, and then its lower triangle by rows.
    """
    n, d = points.shape
    logits, means = p[:k], p[k : k + k * d].reshape(k, d)
    factors = p[k + k * d :].reshape(k, d * (d + 1) // 2)
    scales, offsets, total = np.empty((k, d)), logits.copy(), 0.0
    for c in range(k):
        for j in range(d):
            offsets[c] += factors[c, j]
            scales[c, j] = math.exp(factors[c, j])
            total += 0.5 * scales[c, j] * scales[c, j]
        for j in range(d, factors.shape[1]):
            total += 0.5 * factors[c, j] * factors[c, j]
    centred, terms = np.empty(d), np.empty(k)
    for i in range(n):
        for c in range(k):
            for j in range(d):
                centred[j] = points[i, j] - means[c, j]
            square, entry = 0.0, d
            for j in range(d):
                z = scales[c, j] * centred[j]
                for m in range(j):
                    z += factors[c, entry] * centred[m]
                    entry += 1
                square += z * z
            terms[c] = offsets[c] - 0.5 * square
        total += log_sum_exp(terms)
    return total - n * log_sum_exp(logits)


@njit
def reproject(row, feature):
    """The two residuals of an observation.

    `row` is the camera's rotation vector, centre, focal length, principal point and two radial
    distortions, and then the point and the weight.
    """
    a, b, c = row[0], row[1], row[2]
    x, y, z = row[11] - row[3], row[12] - row[4], row[13] - row[5]
    cx, cy, cz = b * z - c * y, c * x - a * z, a * y - b * x
    square = a * a + b * b + c * c
    if square > 0.0:
        angle = math.sqrt(square)
        cosine, sinc = math.cos(angle), math.sin(angle) / angle
        along = (a * x + b * y + c * z) * (1.0 - cosine) / square
        x = x * cosine + cx * sinc + a * along
        y = y * cosine + cy * sinc + b * along
        z = z * cosine + cz * sinc + c * along
    else:
        x, y, z = x + cx, y + cy, z + cz
    u, v = x / z, y / z
    r2 = u * u + v * v
    zoom = row[6] * (1.0 + r2 * (row[9] + row[10] * r2))
    return row[14] * (u * zoom + row[7] - feature[0]), row[14] * (v * zoom + row[8] - feature[1])


@njit
def gather(p, seen, cameras, i, row):
    """`p` is the cameras, the points and the weights; `seen[i]` is a camera and a point."""
    for j in range(11):
        row[j] = p[11 * seen[i, 0] + j]
    for j in range(3):
        row[11 + j] = p[11 * cameras + 3 * seen[i, 1] + j]
    row[14] = p[p.size - len(seen) + i]


@njit
def bundle_adjustment(p, seen, features, cameras):
    """The derivative that is asked for is the Jacobian's 2 x 15 block of each observation."""
    residuals, row = np.empty(features.shape), np.empty(15)
    for i in range(len(seen)):
        gather(p, seen, cameras, i, row)
        residuals[i, 0], residuals[i, 1] = reproject(row, features[i])
    return residuals


def block_columns(size, seen, cameras):
    """For each observation, the places in `p` of its 15 variables."""
    points = 11 * cameras + 3 * seen[:, 1:] + np.arange(3)
    weights = np.arange(size - len(seen), size)
    return np.column_stack([11 * seen[:, :1] + np.arange(11), points, weights])


@njit
def sigmoid(x):
    return 1.0 / (1.0 + math.exp(-x))


@njit
def lstm(p, text, start):
    """The loss in predicting each next character's bits. As in ADBench, weights are diagonal."""
    (n, d), layers = text.shape, len(start)
    gates, outer = p[: 8 * layers * d].reshape(layers, 8, d), p[8 * layers * d :].reshape(3, d)
    state, x, total = start.copy(), np.empty(d), 0.0
    for t in range(n - 1):
        for j in range(d):
            x[j] = text[t, j] * outer[0, j]
        for layer in range(layers):
            w, hidden, cell = gates[layer], state[layer, 0], state[layer, 1]
            for j in range(d):
                forget = sigmoid(x[j] * w[0, j] + w[4, j])
                admit = sigmoid(hidden[j] * w[1, j] + w[5, j])
                emit = sigmoid(x[j] * w[2, j] + w[6, j])
                change = math.tanh(hidden[j] * w[3, j] + w[7, j])
                cell[j] = cell[j] * forget + admit * change
                x[j] = hidden[j] = emit * math.tanh(cell[j])
        norm = 2.0
        for j in range(d):
            x[j] = x[j] * outer[1, j] + outer[2, j]
            norm += math.exp(x[j])
        log_norm = math.log(norm)
        for j in range(d):
            total += text[t + 1, j] * (log_norm - x[j])
    return total / ((n - 1) * d)


@njit
def minor(a, row, after):
    """Of the rows from `row` on, and the columns in the linked list that starts at `after[n]`."""
    n = len(a)
    if row == n - 1:
        return a[row, after[n]]
    total, before = 0.0, n
    for i in range(n - row):
        column = after[before]
        after[before] = after[column]
        rest = minor(a, row + 1, after)
        after[before] = column
        if i % 2:
            total -= a[row, column] * rest
        else:
            total += a[row, column] * rest
        before = column
    return total


@njit
def determinant(entries, n):
    after = np.arange(1, n + 2)
    after[n] = 0
    return minor(entries.reshape(n, n), 0, after)


class Problem(NamedTuple):
    name: str
    f: Callable
    x: np.ndarray
    args: tuple


def mixture_inputs(rs, n, d=10, k=5):
    return 0.5 * rs.randn(k + k * d + k * d * (d + 1) // 2), (rs.randn(n, d), k)


def bundle_inputs(rs, n, cameras=16):
    """Each point is seen four times, from about ten units away."""
    middle = np.array([0, 0, 0, 0, 0, -10, 5, 0, 0, 0, 0])
    parts = middle + 0.2 * rs.randn(cameras, 11), rs.randn(n // 4, 3), 0.5 + rs.rand(n)
    first = rs.randint(cameras, size=(n // 4, 1))
    seen = np.column_stack([(first + np.arange(4)).ravel() % cameras, np.arange(n) // 4])
    return np.concatenate(parts, axis=None), (seen, rs.randn(n, 2), cameras)


def lstm_inputs(rs, n, d=14, layers=2):
    return rs.randn((8 * layers + 3) * d), (1.0 * (rs.rand(n, d) > 0.5), rs.rand(layers, 2, d))


def determinant_inputs(rs, n):
    return rs.randn(n * n), (n,)


# The function, the maker of its inputs, and its small and full sizes.
_MORE = {
    "gaussian_mixture": (gaussian_mixture, mixture_inputs, 4, 1000),
    "bundle_adjustment": (bundle_adjustment, bundle_inputs, 64, 4096),
    "lstm": (lstm, lstm_inputs, 4, 1024),
    "determinant": (determinant, determinant_inputs, 4, 8),
}
SIX = list(WORKLOADS)
NAMES = [*SIX, *_MORE]


def problem(name, is_small=False):
    if name in _MORE:
        f, inputs, small, full = _MORE[name]
        return Problem(name, f, *inputs(np.random.RandomState(0), small if is_small else full))
    f, x, args = WORKLOADS[name]
    if is_small:
        x, args = x[:30], tuple(5 if isinstance(a, int) else a[:20] for a in args)
    return Problem(name, f, x, args)
