"""Six loop workloads, written with no thought for differentiation."""

import math

import numpy as np
from numba import njit


@njit
def rosenbrock(x):
    s = 0.0
    for i in range(x.size - 1):
        a, b = x[i + 1] - x[i] * x[i], 1.0 - x[i]
        s += 100.0 * a * a + b * b
    return s


@njit
def garch(p, r):
    h, ll = 1.0, 0.0
    for t in range(1, r.size):
        h = p[0] + p[1] * r[t - 1] * r[t - 1] + p[2] * h
        e = r[t] - p[3]
        ll += -0.5 * (math.log(h) + e * e / h)
    return ll


@njit
def logistic(w, features, labels):
    ll = 0.0
    for i in range(features.shape[0]):
        z = 0.0
        for j in range(w.size):
            z += features[i, j] * w[j]
        ll += labels[i] * z - math.log(1.0 + math.exp(z))
    return ll


@njit
def lennard_jones(x):
    n, energy = x.size // 3, 0.0
    for i in range(n):
        for j in range(i + 1, n):
            dx, dy, dz = (
                x[3 * i] - x[3 * j],
                x[3 * i + 1] - x[3 * j + 1],
                x[3 * i + 2] - x[3 * j + 2],
            )
            q = 1.0 / (dx * dx + dy * dy + dz * dz)
            q3 = q * q * q
            energy += 4.0 * (q3 * q3 - q3)
    return energy


@njit
def advection(q0, steps):
    n, c = q0.size, 0.125
    q, flux = q0.copy(), np.empty(n - 1)
    for _ in range(steps):
        for i in range(n - 1):
            flux[i] = 0.5 * c * (q[i] + q[i + 1] + c * (q[i] - q[i + 1]))
        for i in range(1, n - 1):
            q[i] += flux[i - 1] - flux[i]
        q[0], q[n - 1] = q[n - 2], q[1]
    s = 0.0
    for i in range(n):
        s += q[i] * q[i]
    return s


@njit
def rates(p, u, v):
    return p[0] * u - p[1] * u * v, p[2] * u * v - p[3] * v


@njit
def predator_prey(p, steps):
    u, v, h, s = 1.0, 0.5, 0.002, 0.0
    for _ in range(steps):
        a, b = rates(p, u, v)
        c, d = rates(p, u + 0.5 * h * a, v + 0.5 * h * b)
        e, f = rates(p, u + 0.5 * h * c, v + 0.5 * h * d)
        g, k = rates(p, u + h * e, v + h * f)
        u += h / 6.0 * (a + 2.0 * c + 2.0 * e + g)
        v += h / 6.0 * (b + 2.0 * d + 2.0 * f + k)
        s += (u - 1.0) * (u - 1.0)
    return s


def wave(n, k=1.0):
    return np.sin(k * np.arange(1.0, n + 1))


lattice = 1.1 * np.indices((6, 6, 6)).reshape(3, -1).T.ravel()
_CASES = [
    (rosenbrock, wave(10_000), ()),
    (garch, np.array([0.1, 0.1, 0.8, 0.01]), (wave(10_000),)),
    (logistic, 0.1 * wave(20), (wave(40_000, 0.7).reshape(2000, 20), 1.0 * (wave(2000) > 0))),
    (lennard_jones, lattice + 0.05 * wave(648), ()),
    (advection, wave(100, 0.1), (2000,)),
    (predator_prey, np.array([1.1, 0.9, 0.8, 1.2]), (5000,)),
]
WORKLOADS = {f.__name__: (f, x, args) for f, x, args in _CASES}
