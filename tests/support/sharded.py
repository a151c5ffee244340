"""Functions that other processes import."""

import math
import os
import time
from pathlib import Path

import numpy as np
from numba import njit

import flattape as ft

POINT = np.array([0.3, -0.2])


def draws(seed, size):
    return np.random.default_rng(seed).normal(1.5, 0.5, size)


def in_python(shard, p):
    return np.sum(0.5 * ((shard - p[0]) * np.exp(-p[1])) ** 2 + p[1])


@njit(cache=True)
def compiled(shard, p):
    total = 0.0
    for y in shard:
        total += 0.5 * ((y - p[0]) * math.exp(-p[1])) ** 2 + p[1]
    return total


def by_hand(shards, p):
    """The value, the gradient and the Hessian."""
    z, w = (np.concatenate(shards) - p[0]) * np.exp(-p[1]), np.exp(-p[1])
    mixed = 2 * w * z.sum()
    hessian = np.array([[len(z) * w**2, mixed], [mixed, 2 * z @ z]])
    return 0.5 * z @ z + len(z) * p[1], np.array([-w * z.sum(), len(z) - z @ z]), hessian


def total(p, f, shards, executor=None):
    return ft.parallel_sum(f, shards, p, executor=executor)


def fails_on_three(shard, p):
    if len(shard) == 3:
        raise KeyError("three entries")
    return in_python(shard, p)


def stalls_once(shard, p, folder):
    """The first worker to get here leaves its process id, and waits to be ended."""
    try:
        (Path(folder) / "claimed").touch(exist_ok=False)
    except FileExistsError:
        return compiled(shard, p)
    (Path(folder) / f"{os.getpid()}.pid").touch()
    time.sleep(120)
    raise TimeoutError("nobody ended this worker")


@ft.grad
def cube_slope(x):
    return x**3


@ft.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -1.0, 1.0),))


@ft.jit
@ft.checkpoint
def replayed(x):
    return np.sum(x**3)
