"""`parallel_sum` on two worker processes, which the tests start on loopback."""

import os
import signal
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.optimize import minimize

import flattape as ft
from tests.support.checks import close, same
from tests.support.sharded import (
    POINT,
    by_hand,
    compiled,
    draws,
    fails_on_three,
    in_python,
    stalls_once,
    total,
)

distributed = pytest.importorskip("distributed")

from cluster import Traffic, local_client  # noqa: E402

SIZES = [200_000, 50_000, 120_000, 7]


@pytest.fixture(scope="module")
def client():
    with local_client() as client:
        yield client


def made_on_workers(client, sizes=SIZES):
    shards = client.map(draws, range(len(sizes)), sizes, pure=False)
    distributed.wait(shards)
    return shards


def made_here(sizes=SIZES):
    return list(map(draws, range(len(sizes)), sizes))


def fitted(*args):
    options = ft.interop.for_minimize(lambda p: total(p, *args) / sum(SIZES), "trust-exact")
    return minimize(x0=POINT, **options)


def test_a_fit_whose_data_stays_on_the_workers(client):
    with Traffic() as traffic:
        fit = fitted(compiled, made_on_workers(client), client)
    assert traffic.n_bytes < 8 * sum(SIZES) / 4 and traffic.largest < 8 * 50_000 / 10
    serial = fitted(compiled, made_here())
    assert (fit.x.tolist(), fit.fun) == (serial.x.tolist(), serial.fun)
    data = np.concatenate(made_here())
    close(fit.x, [data.mean(), np.log(data.std())], rtol=1e-4)


def test_bytes_do_not_grow_with_the_data(client):
    def bytes_for(size):
        shards, counts = made_on_workers(client, [size] * 4), []
        for _ in range(5):
            with Traffic() as traffic:
                ft.grad(total)(POINT, compiled, shards)
            counts.append(traffic.n_bytes)
        return np.median(counts)

    assert 0 < bytes_for(1_000_000) < 1.5 * bytes_for(10)


def test_collections_and_plain_shards(client):
    import dask.array
    import dask.bag

    data = draws(0, 1000)
    wanted, blocks = by_hand([data], POINT)[1], dask.array.from_array(data, chunks=300)
    for shards in (blocks, blocks.persist(), blocks.to_delayed(), np.split(data, 4)):
        close(ft.grad(total)(POINT, in_python, shards, client), wanted)
    bag = dask.bag.from_sequence(data.tolist(), npartitions=3)
    close(ft.grad(total)(POINT, lambda s, p: in_python(np.array(s), p), bag, client), wanted)
    pairs = list(zip(client.scatter(np.split(data, 2)), [1.0, 1.0], strict=True))
    close(ft.grad(total)(POINT, lambda s, p: s[1] * in_python(s[0], p), pairs, client), wanted)
    named = [{"y": block} for block in blocks.to_delayed()]
    close(ft.grad(total)(POINT, lambda s, p: in_python(s["y"], p), named, client), wanted)
    with pytest.raises(ft.ArgumentError, match="executor=client"):
        total(POINT, in_python, blocks)


def test_an_error_comes_with_its_shard_and_traceback(client):
    shards = made_on_workers(client, [5, 4, 3, 2])
    with pytest.raises(KeyError, match="shard 2 ") as caught:
        ft.grad(total)(POINT, fails_on_three, shards)
    assert "in fails_on_three" in "".join(traceback.format_exception(caught.value))
    close(ft.grad(total)(POINT, in_python, shards), by_hand(made_here([5, 4, 3, 2]), POINT)[1])


def test_a_worker_that_is_lost_midway_changes_no_digit(client, tmp_path):
    own = set(client.run(os.getpid).values())

    def end_the_stalled_worker():
        deadline = time.monotonic() + 100
        while not (found := list(tmp_path.glob("*.pid"))) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert int(found[0].stem) in own
        os.kill(int(found[0].stem), signal.SIGKILL)

    def f(shard, p, folder=str(tmp_path)):
        return stalls_once(shard, p, folder)

    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(end_the_stalled_worker)
        fit = fitted(f, made_on_workers(client), client)
        ended.result()
    assert set(client.run(os.getpid).values()) != own
    serial = fitted(f, made_here())
    same((fit.x, fit.fun, fit.jac), (serial.x, serial.fun, serial.jac), rtol=0.0, atol=0.0)
