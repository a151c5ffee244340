from importlib import import_module

import numpy as np
import pytest

import flattape as ft
from flattape.interop import to_jax
from tests.support.checks import close
from tests.support.simulator import log_posterior, swing

jax = pytest.importorskip("jax")
jax.config.update("jax_enable_x64", True)
jnp = jax.numpy

TIMES = np.linspace(0.0, 1.0, 20)
DATA = 1.0 - 2.0 * TIMES + np.random.default_rng(0).normal(0.0, 0.5, 20)


def test_check_grads():
    check_grads, start = import_module("jax.test_util").check_grads, jnp.array([0.5, 0.3])

    def simulated(state, damping):
        return to_jax(swing)(jnp.asarray(state), jnp.asarray(damping), 8)

    check_grads(simulated, (start, 0.2), order=2, modes=["rev"])
    check_grads(jax.jit(simulated), (start, 0.2), order=1, modes=["rev"])
    check_grads(to_jax(log_posterior), (start, TIMES, DATA), order=2, modes=["rev"])


def test_jit_grad_and_vmap():
    f, points = to_jax(log_posterior), np.random.default_rng(1).normal(size=(5, 2))
    both = jax.jit(jax.vmap(jax.value_and_grad(f), (0, None, None)))(points, TIMES, DATA)
    close(both[0], [log_posterior(p, TIMES, DATA) for p in points])
    close(both[1], [ft.grad(log_posterior)(p, TIMES, DATA) for p in points])
    total = jax.grad(lambda ps: jax.vmap(lambda p: f(p, TIMES, DATA))(ps).sum())(points)
    close(total, both[1])


def test_pytrees_keywords_and_other_types():
    @to_jax
    def f(params, counts, *, power):
        return {"sum": np.sum(params["w"][counts] ** power) * params["b"], "each": params["w"]}

    params = {"w": jnp.array([1.0, 2.0, 3.0], "float32"), "b": jnp.float32(2.0)}
    gradient = jax.jit(jax.grad(lambda p, i: f(p, i, power=2)["sum"]))(params, jnp.array([0, 2, 2]))
    assert (gradient["w"].tolist(), gradient["b"].item()) == ([4.0, 0.0, 24.0], 19.0)
    assert gradient["w"].dtype == "float32"


def test_a_buffer_that_is_refilled():
    def total(p):
        buffer, found = np.zeros(2), 0.0
        for k in (1.0, 2.0):
            buffer[:] = k
            found += to_jax(np.multiply)(p, buffer).sum()
        return found

    assert jax.jit(jax.value_and_grad(total))(1.0) == (6.0, 6.0)


def test_what_would_be_lost_is_refused():
    with pytest.raises(ft.InputTypeError, match="complex"):
        jax.grad(lambda p: to_jax(lambda z: np.sum(abs(z)))(jnp.fft.fft(p)))(jnp.ones(2))
    with pytest.raises(Exception, match="the result's own structure"):
        to_jax(lambda x: (x, 2 * x), {"b": 0.0, "a": 0.0})(jnp.ones(()))["a"].item()


def test_jax_within_a_transform_is_named():
    with pytest.raises(ft.NoRuleError, match=r"(?s)JAX's sin.*with NumPy"):
        ft.grad(lambda x: jnp.sum(jnp.sin(x)))(np.ones(2))


def test_result_like():
    def f(x):
        return np.linalg.cholesky(x).sum()

    with pytest.raises(ft.ArgumentError, match="result_like"):
        jax.jit(to_jax(f))(jnp.eye(2))
    close(jax.jit(jax.grad(to_jax(f, 0.0)))(jnp.eye(2)), ft.grad(f)(np.eye(2)))


def test_a_sampler_recovers_a_known_posterior():
    blackjax, density = pytest.importorskip("blackjax"), to_jax(log_posterior)
    design = np.column_stack([np.ones(20), TIMES])
    covariance = np.linalg.inv(4.0 * design.T @ design + np.eye(2))
    mean = covariance @ (4.0 * design.T @ DATA)
    nuts = blackjax.nuts(lambda p: density(p, TIMES, DATA), 0.1, jnp.ones(2))

    def step(state, key):
        state = nuts.step(key, state)[0]
        return state, state.position

    keys = jax.random.split(jax.random.key(0), 2000)
    chain = np.asarray(jax.lax.scan(step, nuts.init(jnp.zeros(2)), keys)[1][100:])
    assert (abs(chain.mean(axis=0) - mean) < 0.2 * np.sqrt(np.diag(covariance))).all()
    close(np.cov(chain.T), covariance, rtol=0.2)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_subnormal_numbers_are_kept(transform):
    f, x = to_jax(lambda x: np.log(np.sum(np.exp(x))), 0.0), jnp.array([-708.0, -709.0])
    value, slopes = transform(jax.value_and_grad(f))(x)
    close(value, -708.0 + np.log1p(np.exp(-1.0)))
    close(slopes, [1.0 / (1.0 + np.exp(-1.0)), 1.0 / (1.0 + np.e)])


def test_shapes_follow_whatever_decides_them():
    x, kept = jnp.array([1.0, 2.0, 3.0]), [1]
    stepped, masked = to_jax(lambda x, h: x[0] * np.arange(0, 1, h)), to_jax(lambda x: x[x > 1.5])
    head = to_jax(lambda x: x[: kept[0]])
    for kept[0] in (2, 3):
        size = kept[0]
        for transform in (lambda f: f, jax.jit):
            assert transform(lambda x, h=1 / size: stepped(x, h))(x).shape == (size,)
            assert transform(lambda x: head(x))(x).shape == (size,)
        assert masked(x * (size - 1)).shape == (size,)
        assert jax.grad(lambda x: masked(x).sum())(x * (size - 1)).sum() == size


def test_shapes_of_an_earlier_call_serve_where_ones_fail():
    f = to_jax(lambda x: np.linalg.cholesky(x).sum())
    assert f(jnp.eye(2)) == jax.jit(f)(jnp.eye(2)) == 2.0


def test_wrong_shapes_are_named():
    with pytest.raises(Exception, match="the result's own shapes"):
        to_jax(np.sin, 0.0)(jnp.ones(2)).item()
