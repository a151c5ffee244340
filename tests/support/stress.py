"""What the stress tests share: a function with known derivatives, and child processes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from numba import njit

import flattape as ft
from tests.support.checks import close

X = np.array([0.5, -1.25, 2.0, 0.75])


def rosenbrock(x):
    return np.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2)


def rosenbrock_loop(x):
    total = 0.0
    for i in range(len(x) - 1):
        a, b = x[i + 1] - x[i] * x[i], 1.0 - x[i]
        total += 100.0 * a * a + b * b
    return total


compiled_rosenbrock = njit(rosenbrock_loop)


def rosenbrock_gradient(x):
    a = x[1:] - x[:-1] ** 2
    return np.append(-400.0 * a * x[:-1] - 2.0 * (1.0 - x[:-1]), 0.0) + np.append(0.0, 200.0 * a)


def check_the_next_call():
    for f in (rosenbrock, rosenbrock_loop, compiled_rosenbrock):
        close(ft.grad(f)(X), rosenbrock_gradient(X))


def start(function, *args, **variables):
    """A process that calls a test file's function, with these further environment variables."""
    module = function.__module__
    code = f"import {module}; {module}.{function.__name__}(*{args!r})"
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    """What they have printed. All must succeed."""
    try:
        outputs = [process.communicate(timeout=3000)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for process, output in zip(processes, outputs, strict=True):
        assert process.returncode == 0, output
    return outputs
