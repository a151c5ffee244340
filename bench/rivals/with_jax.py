"""JAX: `jax.jit` of the vectorised forms, in float64, with the inputs already on its device."""

import os

import jax
import jax.numpy as jnp

from rivals import vectorised
from rivals.problems import block_columns

# XLA compiles a small loop whole, and interprets a larger one's steps, which is far slower here.
WHOLE_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000"
os.environ["XLA_FLAGS"] = f"{WHOLE_LOOPS} {os.environ.get('XLA_FLAGS', '')}"
jax.config.update("jax_enable_x64", True)
xp = vectorised.namespace(
    jnp, logsumexp=jax.nn.logsumexp, sigmoid=jax.nn.sigmoid, constant=jnp.asarray, scan=jax.lax.scan
)


def garch(xp, p, r):
    def step(h, push):
        h = push + p[2] * h
        return h, h

    h = xp.scan(step, 1.0, p[0] + p[1] * r[:-1] * r[:-1], unroll=8)[1]
    return vectorised.garch_likelihood(xp, h, r[1:] - p[3])


def predator_prey(xp, p, steps):
    h = 0.002

    def rates(u, v):
        return p[0] * u - p[1] * u * v, p[2] * u * v - p[3] * v

    def step(state, _):
        u, v = state
        a, b = rates(u, v)
        c, d = rates(u + 0.5 * h * a, v + 0.5 * h * b)
        e, f = rates(u + 0.5 * h * c, v + 0.5 * h * d)
        g, k = rates(u + h * e, v + h * f)
        u += h / 6.0 * (a + 2.0 * c + 2.0 * e + g)
        v += h / 6.0 * (b + 2.0 * d + 2.0 * f + k)
        return (u, v), u

    step = jax.checkpoint(step, prevent_cse=False)  # recomputing a step is faster than storing it
    return xp.sum((xp.scan(step, (1.0, 0.5), None, steps)[1] - 1.0) ** 2)


def blocks(p, columns, features):
    values, pullback = jax.vjp(lambda row: vectorised.reproject(xp, row, features), [*p[columns]])
    one, zero = jnp.ones_like(values[0]), jnp.zeros_like(values[0])
    return jnp.stack(values), jnp.array([pullback(seed)[0] for seed in ((one, zero), (zero, one))])


OWN = {"garch": garch, "predator_prey": predator_prey}


def prepare(problem):
    name, _, x, args = problem
    if name == "bundle_adjustment":
        f, args = blocks, (block_columns(x.size, args[0], args[2]).T, args[1].T)
    else:
        form, args = OWN.get(name) or getattr(vectorised, name), args + vectorised.tables(problem)
        f = jax.value_and_grad(lambda *args: form(xp, *args))
    args = [a if isinstance(a, int) else jax.device_put(a) for a in (x, *args)]
    static = [i for i, a in enumerate(args) if isinstance(a, int)]
    jitted = jax.jit(f, static_argnums=static)

    def call():
        value, derivative = jitted(*args)
        return value, derivative.block_until_ready()

    def own_bytes():
        """The resident size would mostly show what the compiler has left behind."""
        sizes = jitted.lower(*args).compile().memory_analysis()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes

    call.own_bytes = own_bytes
    if name == "bundle_adjustment":
        call.checkable = lambda results: [jnp.moveaxis(result, -1, 0) for result in results]
    return call
