"""The Numba programs of the acceptance corpus, from plain to hard."""

import math
from collections import namedtuple
from math import exp, log, sqrt

import numpy as np
from numba import njit, prange, vectorize

from .program import programs

# --- lennard_jones


@njit(cache=True, fastmath=True)
def lennard_jones(x, box, rcut):
    """Cut and shifted Lennard-Jones energy in a periodic box."""
    pos = x.reshape((-1, 3))
    n = pos.shape[0]
    shift = 4.0 * (rcut**-12 - rcut**-6)
    s = 0.0
    for i in range(n - 1):
        for j in range(i + 1, n):
            r2 = 0.0
            for k in range(3):
                d = pos[i, k] - pos[j, k]
                d -= box * np.rint(d / box)
                r2 += d * d
            if r2 < rcut * rcut:
                inv6 = 1.0 / r2**3
                s += 4.0 * inv6 * (inv6 - 1.0) - shift
    return s


# --- gjr_garch


@njit(cache=True)
def variance_recursion(params, resid, backcast, out):
    omega, alpha, gamma, beta = params
    out[0] = omega + (alpha + 0.5 * gamma + beta) * backcast
    for t in range(1, len(resid)):
        shock = resid[t - 1] ** 2
        out[t] = omega + alpha * shock + beta * out[t - 1]
        if resid[t - 1] < 0:
            out[t] += gamma * shock
        out[t] = max(out[t], 1e-8)


@njit(cache=True)
def gjr_garch(x, returns):
    """Negative log likelihood of GJR-GARCH(1,1) with Student t errors."""
    nu = x[-1]
    if nu <= 2.0:
        raise ValueError("nu must exceed 2")
    resid = returns - x[0]
    sigma2 = np.empty(resid.size)
    variance_recursion(x[1:5], resid, np.mean(resid[:50] ** 2), sigma2)
    const = math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - 0.5 * log(np.pi * (nu - 2))
    ll = const - 0.5 * np.log(sigma2) - (nu + 1) / 2 * np.log1p(resid**2 / sigma2 / (nu - 2))
    return -np.sum(ll)


# --- rainfall_runoff


@njit
def snow_step(pack, precip, temp, t_melt, degree_day):
    if temp < 0.0:
        return pack + precip, 0.0
    melt = min(pack, degree_day * max(temp - t_melt, 0.0))
    return pack - melt, precip + melt


@njit
def rainfall_runoff(x, forcing, q_obs, warmup):
    """1 - Nash-Sutcliffe efficiency of a bucket model with snow and channel routing."""
    t_melt, degree_day, capacity, shape, wilting, perc_max, k_fast, k_slow, lag = x
    n = forcing.shape[0]
    nlag = int(math.ceil(lag))  # noqa: RUF046
    weights = np.zeros(nlag)
    for i in range(nlag):
        weights[i] = min((i + 1) / lag, 1.0) ** 2.5 - (i / lag) ** 2.5
    pack, soil, upper, lower = 0.0, 0.5 * capacity, 0.0, 20.0
    q = np.zeros(n + nlag)
    for t in range(n):
        precip, temp, pet = forcing[t]
        pack, water = snow_step(pack, precip, temp, t_melt, degree_day)
        recharge = water * (soil / capacity) ** shape
        soil += water - recharge
        soil -= pet * min(soil / (wilting * capacity), 1.0)
        if soil > capacity:
            recharge += soil - capacity
            soil = capacity
        perc = min(perc_max, upper + recharge)
        upper = max(upper + recharge - perc, 0.0)
        lower += perc
        fast, slow = k_fast * upper**1.5, k_slow * lower
        upper -= fast
        lower -= slow
        q[t : t + nlag] += (fast + slow) * weights
    sim, obs = q[warmup:n], q_obs[warmup:]
    return np.sum((sim - obs) ** 2) / np.sum((obs - obs.mean()) ** 2)


# --- plate_cooling


@njit("float64(float64[:], float64[:])")
def squared_distance(a, b):
    s = 0.0
    for i in range(a.shape[0]):
        s += (a[i] - b[i]) ** 2
    return s


@njit(fastmath=True)
def diffuse(u, kappa, r, out):
    flux_x = 0.5 * (kappa[1:, :] + kappa[:-1, :]) * (u[1:, :] - u[:-1, :])
    flux_y = 0.5 * (kappa[:, 1:] + kappa[:, :-1]) * (u[:, 1:] - u[:, :-1])
    out[:, :] = u
    out[:-1, :] += r * flux_x
    out[1:, :] -= r * flux_x
    out[:, :-1] += r * flux_y
    out[:, 1:] -= r * flux_y


@njit
def plate_cooling(x, u0, edge_obs, r):
    """Misfit of edge temperatures on a plate whose log conductivity is x, cell by cell."""
    kappa = np.exp(x).reshape(u0.shape)
    u = u0.copy()
    unew = np.zeros_like(u)
    misfit = 0.0
    for step in range(edge_obs.shape[0]):
        diffuse(u, kappa, r, unew)
        unew[0, :] = 0.0  # cold wall
        u, unew = unew, u
        misfit += squared_distance(u[:, -1], edge_obs[step])
    return misfit + 10.0 * u.max() + 0.01 * squared_distance(x[1:], x[:-1])


# --- embedded_atom


@njit(inline="always")
def lookup(table, h, r):
    k = min(int(r / h), len(table) - 2)
    w = r / h - k
    return (1.0 - w) * table[k] + w * table[k + 1]


@njit(parallel=True, fastmath=True)
def embedded_atom(x, neighbours, pair_table, density_table, h):
    """Tabulated embedded-atom energy of a cluster; neighbour rows are padded with -1."""
    n = len(x) // 3
    pos = x.reshape(n, 3)
    rcut = h * (len(pair_table) - 1)
    rho = np.zeros(n)
    energy = 0.0
    for i in prange(n):
        e_i = 0.0
        for j in neighbours[i]:
            if j < 0:
                break
            d = pos[j] - pos[i]
            r = sqrt(d[0] ** 2 + d[1] ** 2 + d[2] ** 2)
            if r >= rcut:
                continue
            e_i += 0.5 * lookup(pair_table, h, r)
            rho[i] += lookup(density_table, h, r)
        energy += e_i
    return energy - np.sqrt(rho).sum()


# --- heston_asian


@vectorize(["float64(float64, float64)"])
def call_payoff(price, strike):
    return price - strike if price > strike else 0.0


@njit(cache=True, fastmath=True)
def heston_asian(x, strike, expiry, npaths, nsteps, seed=2024):
    """Monte Carlo price of an Asian call under Heston, full-truncation Euler."""
    s0, rate, v0, kappa, theta, xi, rho = x[0], x[1], x[2], x[3], x[4], x[5], x[6]
    np.random.seed(seed)
    dt = expiry / nsteps
    paths = np.empty((npaths, nsteps + 1))
    paths[:, 0] = s0
    for p in range(npaths):
        z = np.random.standard_normal(nsteps)
        v = v0
        for t in range(nsteps):
            zv = rho * z[t] + sqrt(1.0 - rho * rho) * np.random.normal(0.0, 1.0)
            vplus = max(v, 0.0)
            vol = sqrt(vplus * dt)
            paths[p, t + 1] = paths[p, t] * exp((rate - 0.5 * vplus) * dt + vol * z[t])
            v += kappa * (theta - vplus) * dt + xi * vol * zv
    average = paths[:, 1:].sum(axis=1) / nsteps
    return exp(-rate * expiry) * call_payoff(average, strike).mean()


# --- stiff_kinetics


@njit
def enzyme_rates(y, k):
    s, e, c = y
    bind = k[0] * s * e - k[1] * c
    dydt = np.array([-bind, k[2] * c - bind - k[3] * e, bind - k[2] * c])
    jac = np.zeros((3, 3))
    jac[2, 0], jac[2, 1], jac[2, 2] = k[0] * e, k[0] * s, -k[1] - k[2]
    jac[0] = -jac[2]
    jac[0, 2] = k[1]
    jac[1] = -jac[2]
    jac[1, 1] -= k[3]
    return dydt, jac


@njit
def backward_euler(rhs, y0, k, times):
    history = [y0]
    eye = np.eye(len(y0))
    for n in range(1, len(times)):
        dt = times[n] - times[n - 1]
        y = history[-1].copy()
        for _ in range(25):
            dydt, jac = rhs(y, k)
            delta = np.linalg.solve(eye - dt * jac, history[-1] + dt * dydt - y)
            y += delta
            if np.abs(delta).max() < 1e-12:
                break
        history.append(y)
    return history


@njit
def stiff_kinetics(x, times, absorbance, extinction):
    """Fit of log rate constants and enzyme load to an absorbance trace."""
    y0 = np.array([1.0, x[4], 0.0])
    history = backward_euler(enzyme_rates, y0, 10.0 ** x[:4], times)
    resid = []
    for i in range(len(history)):
        resid.append(np.dot(extinction, history[i]) - absorbance[i])
    r = np.array(resid)
    return r @ r


# --- household_savings

Settings = namedtuple("Settings", ["grid", "income", "transition", "tol", "max_iter"])


@njit
def marginal_utility(c, γ):
    return c**-γ


@njit
def egm_step(u_prime, c, β, γ, R, wage, m):
    expected = m.transition @ u_prime(c, γ)
    c_new = np.empty_like(c)
    for s, y in enumerate(m.income):
        c_endo = (β * R * expected[s]) ** (-1 / γ)
        a_endo = (c_endo + m.grid - wage * y) / R
        saving = np.interp(m.grid, a_endo, m.grid)  # flat on the left: no borrowing
        c_new[s, :] = R * m.grid + wage * y - saving
    return c_new


@njit
def household_savings(x, m, assets, states, consumption):
    """Nested fixed point: solve the savings problem, then match surveyed consumption."""
    β, γ, r, wage = x
    c = np.outer(wage * m.income, np.ones(len(m.grid))) + 0.2 * m.grid
    error, it = m.tol + 1, 0
    while error > m.tol and it < m.max_iter:
        c_new = egm_step(marginal_utility, c, β, γ, 1 + r, wage, m)
        error = np.max(np.abs(c_new - c))
        c[:] = c_new
        it += 1
    loss = 0
    for i in range(len(assets)):
        predicted = np.interp(assets[i], m.grid, c[states[i]])
        loss += log(predicted / consumption[i]) ** 2
    return loss / len(assets)


# --- data (synthetic; RandomState streams are frozen across NumPy versions)


def _cases():
    rs = np.random.RandomState(2)
    lattice = np.indices((3, 3, 3)).reshape(3, -1).T + 0.5
    yield lennard_jones, (1.2 * lattice + 0.06 * rs.randn(27, 3)).ravel(), (3.6, 1.75)

    returns = rs.standard_t(6, 1500) * (1 + 0.4 * np.sin(np.arange(1500) / 60))
    yield gjr_garch, [0.04, 0.05, 0.04, 0.08, 0.88, 7.0], (returns,)

    season = np.sin(2 * np.pi * np.arange(730) / 365)
    precip = rs.gamma(0.8, 9.0, 730) * (rs.rand(730) < 0.4)
    forcing = np.column_stack([precip, 6 + 11 * season + 3 * rs.randn(730), 1.6 + 1.4 * season])
    q_obs = 0.4 + np.convolve(precip, 0.1 * 0.75 ** np.arange(20))[:730]
    x = [0.6, 3.2, 180.0, 2.2, 0.7, 1.3, 0.04, 0.03, 2.95]
    yield rainfall_runoff, x, (forcing, q_obs, 60)

    i, j = np.indices((8, 10))
    u0 = 5 * np.exp(-((i - 4.3) ** 2 + (j - 6.2) ** 2) / 6)
    yield plate_cooling, 0.3 * rs.randn(80), (u0, 0.8 + 0.1 * rs.randn(60, 8), 0.1)

    pos = 2.5 * (lattice - 1.5) + 0.12 * rs.randn(27, 3)
    neighbours = np.full((27, 26), -1, dtype=np.int32)
    for a in range(27):
        near = [b for b in range(27) if 0 < np.linalg.norm(pos[a] - pos[b]) < 4.8]
        neighbours[a, : len(near)] = near
    r = np.linspace(0, 4.4, 45)
    taper = 1 - (r / 4.4) ** 8
    pair, density = 0.17 * np.exp(-11 * (r / 2.55 - 1)), 1.5 * np.exp(-4.6 * (r / 2.55 - 1))
    yield embedded_atom, pos.ravel(), (neighbours, pair * taper, density * taper, 0.1)

    yield heston_asian, [100.0, 0.03, 0.04, 1.5, 0.05, 0.45, -0.6], (98.0, 1.0, 150, 12)

    times = np.append(0.0, np.geomspace(1e-3, 30, 40))
    absorbance = np.exp(-0.15 * times) + 0.01 * rs.randn(41)
    x = [2.1, 1.2, 0.3, -1.1, 0.12]
    yield stiff_kinetics, x, (times, absorbance, np.array([1.0, 0.1, 0.6]))

    transition = np.array([[0.7, 0.25, 0.05], [0.15, 0.7, 0.15], [0.05, 0.25, 0.7]])
    m = Settings(8 * np.linspace(0, 1, 30) ** 2, np.array([0.5, 1.0, 1.6]), transition, 1e-13, 500)
    assets, states = rs.uniform(0, 6, 50), rs.randint(0, 3, 50)
    consumption = (0.5 + 0.25 * states + 0.12 * assets) * np.exp(0.1 * rs.randn(50))
    yield household_savings, [0.9, 2.2, 0.02, 1.1], (m, assets, states, consumption)


PROGRAMS = programs(_cases())
