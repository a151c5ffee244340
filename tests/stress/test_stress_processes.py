"""Processes with caches of their own: eight that fill one, and one that checks all bounds."""

import sys
from pathlib import Path

import numba
import numpy as np
import pytest

import flattape as ft
from flattape_kernels.cpu import kernel
from flattape_kernels.cpu.words import open_words
from tests.support.checks import close
from tests.support.stress import (
    X,
    compiled_rosenbrock,
    finish,
    rosenbrock,
    rosenbrock_gradient,
    start,
)


def differentiate(seed):
    """In a seeded order, so that processes write different signatures of a kernel at once."""
    jobs = [
        (f, transform, width)
        for f in (rosenbrock, compiled_rosenbrock)
        for transform in (ft.grad, ft.jacobian, ft.hessian)
        for width in (np.int32, np.int64)
    ]
    exact = [rosenbrock_gradient(X + 1e-30j * v).imag * 1e30 for v in np.eye(4)]
    for i in np.random.default_rng(seed).permutation(len(jobs)):
        f, transform, width = jobs[i]
        with ft.config(index_dtype=width):
            close(transform(f)(X), exact if transform is ft.hessian else rosenbrock_gradient(X))
    close(ft.grad(compiled_rosenbrock)(X), rosenbrock_gradient(X))
    print("compiled" if "flattape.native.twins.build" in sys.modules else "loaded")


@pytest.mark.long
def test_eight_processes_fill_one_cold_cache(tmp_path):
    """Numba's cache of the kernels is cold too."""
    caches = {"FLATTAPE_CACHE_DIR": f"{tmp_path}/twins", "NUMBA_CACHE_DIR": f"{tmp_path}/kernels"}
    finish(*[start(differentiate, seed, **caches) for seed in range(8)])
    assert not list(tmp_path.glob("twins/*.draft"))
    assert finish(start(differentiate, 8, **caches)) == ["loaded\n"]


def first(array):
    return array[0]


def test_two_processes_that_save_one_kernel_for_different_types(tmp_path, monkeypatch):
    """Both find no index. One writes its index last, and the other its machine code."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    kernel(first)(np.ones(1))
    (index,) = tmp_path.rglob("*.nbi")
    content = index.read_bytes()
    index.unlink()
    kernel(first)(np.ones(1, np.int64))
    index.write_bytes(content)
    later = kernel(first)
    assert later(np.ones(1)) == 1.0 and later.stats.cache_hits


# For recording, sweeps, lanes, blocks, patterns and plans.
CHECKED = (
    "tape/test_tape eager/test_arrays tape/test_blocks transforms/test_sparse replay/test_passes"
)


def run_checked(files):
    with pytest.raises(IndexError):  # or the checks are not on
        open_words(np.zeros(2), 1, 1, np.zeros(1), np.zeros(1), np.zeros(1, np.int64))
    paths = [str(next(Path(__file__).parents[1].glob(f"*/test_{name}.py"))) for name in files]
    sys.exit(pytest.main(["-q", "-m", "not long", "-p", "no:cacheprovider", "--tb=short", *paths]))


@pytest.mark.long
def test_the_kernels_stay_in_bounds(tmp_path):
    variables = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    print(*finish(start(run_checked, CHECKED.split(), **variables)))
