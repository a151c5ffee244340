"""Gradients of matrix programs beside PyTorch's eager mode: time, memory and the size of the tape.

PyTorch is first checked to give the same gradient. Both work in float64 with their default number
of threads. Run it on an idle machine.
"""

import argparse
import importlib.util
from functools import partial

import numpy as np
import scipy.linalg

import flattape as ft
from flattape.lifting.hooks.calls import call
from measure import best_time, peak_bytes, print_table, progress

MEGABYTE = 1e6


def gaussian_process(theta, squared_distances, y):
    """The negative log-likelihood under a squared-exponential kernel with noise."""
    variance, length, noise = np.exp(theta)
    kernel = variance * np.exp(-0.5 / length**2 * squared_distances) + noise * np.eye(len(y))
    factor = np.linalg.cholesky(kernel)
    weights = scipy.linalg.cho_solve((factor, True), y)
    return 0.5 * (y @ weights) + np.sum(np.log(np.diag(factor)))


def torch_gaussian_process(torch, theta, squared_distances, y):
    variance, length, noise = torch.exp(theta)
    identity = torch.eye(len(y), dtype=torch.float64)
    kernel = variance * torch.exp(-0.5 / length**2 * squared_distances) + noise * identity
    factor = torch.linalg.cholesky(kernel)
    weights = torch.cholesky_solve(y[:, None], factor)[:, 0]
    return 0.5 * (y @ weights) + torch.sum(torch.log(torch.diagonal(factor)))


def gaussian_process_data(n):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.0, 10.0, n)
    return [np.log([1.0, 1.5, 0.1])], [(x[:, None] - x) ** 2, np.sin(x) + rng.normal(0.0, 0.3, n)]


def network(w1, b1, w2, b2, x, y):
    return np.mean((np.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2)


def torch_network(torch, w1, b1, w2, b2, x, y):
    hidden = torch.tanh(torch.addmm(b1, x, w1))
    return torch.nn.functional.mse_loss(torch.addmm(b2, hidden, w2), y)


def network_data(width, inputs=None, outputs=None):
    rng = np.random.default_rng(0)
    inputs, outputs = inputs or width, outputs or width
    shapes = [(inputs, width), width, (width, outputs), outputs]
    parameters = [rng.normal(0.0, width**-0.5, shape) for shape in shapes]
    return parameters, [rng.normal(size=(width // 2, n)) for n in (inputs, outputs)]


def factor_model(w, observations):
    """The negative log-likelihood of the columns, under the covariance `w @ w.T + I`."""
    factor = np.linalg.cholesky(w @ w.T + np.eye(len(w)))
    whitened = scipy.linalg.solve_triangular(factor, observations, lower=True)
    return 0.5 * np.sum(whitened**2) + observations.shape[1] * np.sum(np.log(np.diag(factor)))


def torch_factor_model(torch, w, observations):
    factor = torch.linalg.cholesky(torch.addmm(torch.eye(len(w), dtype=torch.float64), w, w.T))
    whitened = torch.linalg.solve_triangular(factor, observations, upper=False)
    logarithms = torch.log(torch.diagonal(factor))
    return 0.5 * torch.sum(whitened**2) + observations.shape[1] * torch.sum(logarithms)


def factor_model_data(n):
    rng = np.random.default_rng(0)
    return [rng.normal(0.0, n**-0.5, (n, n))], [rng.normal(size=(n, n))]


def kalman_filter(transition, loadings, observations):
    """The negative log-likelihood of a state-space model: a long loop over tiny matrices."""
    state, covariance = np.zeros(len(transition)), np.eye(len(transition))
    state_noise, noise, total = 0.1 * np.eye(len(transition)), np.eye(len(loadings)), 0.0
    for observation in observations:
        state = transition @ state
        covariance = transition @ covariance @ transition.T + state_noise
        error, cross = observation - loadings @ state, loadings @ covariance
        spread = cross @ loadings.T + noise
        weighted = np.linalg.solve(spread, error)
        total = total + 0.5 * (error @ weighted + np.linalg.slogdet(spread)[1])
        state = state + weighted @ cross
        covariance = covariance - cross.T @ np.linalg.solve(spread, cross)
    return total


def torch_kalman_filter(torch, transition, loadings, observations):
    eye = partial(torch.eye, dtype=torch.float64)
    state, covariance = torch.zeros(len(transition), dtype=torch.float64), eye(len(transition))
    state_noise, noise, total = 0.1 * eye(len(transition)), eye(len(loadings)), 0.0
    for observation in observations:
        state = transition @ state
        covariance = transition @ covariance @ transition.T + state_noise
        error, cross = observation - loadings @ state, loadings @ covariance
        spread = cross @ loadings.T + noise
        weighted = torch.linalg.solve(spread, error)
        total = total + 0.5 * (error @ weighted + torch.linalg.slogdet(spread)[1])
        state = state + weighted @ cross
        covariance = covariance - cross.T @ torch.linalg.solve(spread, cross)
    return total


def kalman_filter_data(steps):
    rng = np.random.default_rng(0)
    return [rng.normal(0.0, 0.2, (6, 6)), rng.normal(size=(3, 6))], [rng.normal(size=(steps, 3))]


# The label, the two forms, the data, its size (full, smoke), and whether the time has a target.
PROGRAMS = [
    ("Gaussian process, n = {}", gaussian_process, torch_gaussian_process, gaussian_process_data,
     (1000, 60), True),
    ("two-layer network, width {}", network, torch_network, network_data, (512, 32), True),
    ("network of 64, {} and 10 units", network, torch_network,
     partial(network_data, inputs=64, outputs=10), (512, 32), False),
    ("factor model, n = {}", factor_model, torch_factor_model, factor_model_data, (200, 20), False),
    ("Kalman filter, {} steps", kalman_filter, torch_kalman_filter, kalman_filter_data,
     (200, 5), False),
]  # fmt: skip


def our_gradient(f, parameters, data):
    return partial(ft.grad(f, tuple(range(len(parameters)))), *parameters, *data)


def torch_gradient(f, parameters, data):
    """None if PyTorch is not installed."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    leaves = [torch.tensor(parameter, requires_grad=True) for parameter in parameters]
    constants = [torch.tensor(array) for array in data]
    return lambda: torch.autograd.grad(f(torch, *leaves, *constants), leaves)


def tape_bytes(f, parameters, data):
    """The size of the tape when `f` returns. Its parameters are the tape's inputs."""
    with ft.Tape() as tape:
        call(f, *map(tape.var, parameters), *data)  # as a transform calls it
        return tape.nbytes


def compare_times(time, smoke):
    rows, targets = [], []
    for label, ours, theirs, make_data, sizes, has_target in progress(PROGRAMS, "matrices"):
        name, (parameters, data) = label.format(sizes[smoke]), make_data(sizes[smoke])
        gradient = our_gradient(ours, parameters, data)
        peer = torch_gradient(theirs, parameters, data)
        seconds, peer_seconds = time(gradient), peer and time(peer)
        if peer:
            for found, expected in zip(gradient(), peer(), strict=True):
                np.testing.assert_allclose(found, expected.numpy(), rtol=1e-7, atol=1e-9)
            if has_target:
                targets.append((f"{name}: PyTorch's time over ours", peer_seconds / seconds, 0.5))
        size = tape_bytes(ours, parameters, data) / MEGABYTE
        if ours is factor_model:
            targets.append((f"{name}: 30 MB over the tape's size", 30 / size, 1))
        plain, theirs = time(ours, *parameters, *data), 1e3 * peer_seconds if peer else "skipped"
        rows.append([name, 1e3 * plain, 1e3 * seconds, theirs, size])
    header = ["program", "plain call (ms)", "flattape (ms)", "PyTorch (ms)", "tape (MB)"]
    print_table("Gradients of matrix programs", header, rows)
    return targets


def compare_growth(smoke):
    """Twice the size takes 4 times the memory if it grows as n^2, and 8 times if as n^3."""
    rows, targets = [], []
    for label, f, _, make_data, sizes, _ in progress(PROGRAMS[:2], "growth of memory"):
        sizes = [sizes[smoke] // 4, sizes[smoke] // 2, sizes[smoke]]
        peaks = [peak_bytes(our_gradient(f, *make_data(size))) / MEGABYTE for size in sizes]
        growth = peaks[2] / peaks[1]
        name = label.format(", ".join(map(str, sizes)))
        rows.append([name, *peaks, growth])
        targets.append((f"{name}: 5 over the growth of memory", 5 / growth, 1))
    header = ["program", "quarter size", "half size", "full size", "last growth"]
    print_table("Peak memory of a gradient (MB)", header, rows)
    return targets


def report(time, smoke):
    """Print the tables. Returns the targets, as rows of (name, measured, at least)."""
    return compare_times(time, smoke) + compare_growth(smoke)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to check that it runs")
    is_smoke = parser.parse_args().smoke
    found = report(partial(best_time, budget=0.01 if is_smoke else 2.0), is_smoke)
    print_table("Targets", ["target", "measured", "at least"], found)
