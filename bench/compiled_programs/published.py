"""Functions from QuantEcon and Choclo, imported unchanged and called through thin wrappers."""

import numpy as np
from choclo.prism import gravity_u, magnetic_field
from numba import njit
from quantecon import gini_coefficient, lorenz_curve
from quantecon._lss import simulate_linear_model
from quantecon.optimize import brentq, lcp_lemke, linprog_simplex
from quantecon.quad import _qnwbeta1

from .program import programs


@njit
def lorenz_misfit(x, attributes, shares):
    """Distance of the Lorenz curve of log-linear incomes from observed shares."""
    _, cumulative = lorenz_curve(np.exp(attributes @ x))
    return np.sum((cumulative - shares) ** 2)


@njit
def var_simulation(x, shocks, observed):
    """Misfit of a vector autoregression; x is the transition matrix, then the first state."""
    path = simulate_linear_model(x[:16].reshape(4, 4), x[16:], shocks, observed.shape[1])
    return np.mean((path - observed) ** 2)


@njit
def beta_quadrature(x, n):
    """Expected CRRA utility of a Beta-distributed payoff, by Gauss-Jacobi quadrature."""
    nodes, weights = _qnwbeta1(n, x[0], x[1])
    return weights @ (x[2] + nodes) ** (1 - x[3]) / (1 - x[3])


@njit
def present_value(rate, cash_flows, times):
    return np.sum(cash_flows * (1 + rate) ** -times)


@njit
def rate_of_return(x, times):
    """Internal rate of return of the cash flows x, by Brent's method."""
    return brentq(present_value, -0.5, 1.0, args=(x, times), xtol=1e-15).root


@njit
def production_plan(x, technology):
    """Best profit of a linear programme; x is the prices, then the capacities."""
    n = technology.shape[1]
    return linprog_simplex(x[:n], A_ub=technology, b_ub=x[n:]).fun


@njit
def cournot_output(x, substitution):
    """Total output of a Cournot market by Lemke's method; x is the margins, then the slopes."""
    n = len(substitution)
    return lcp_lemke(substitution + np.diag(x[n:]), -x[:n]).z.sum()


@njit
def prism_gravity(x, stations, observed):
    """Misfit in mGal of a buried prism; x is its six faces and its density."""
    w, e, s, n, bottom, top, density = x
    g = [gravity_u(p[0], p[1], p[2], w, e, s, n, bottom, top, density) for p in stations]
    return np.sum((1e5 * np.array(g) - observed) ** 2)


@njit
def prism_magnetics(x, stations, direction, observed):
    """Misfit in nT of a total-field anomaly; x is a prism's faces and its magnetisation."""
    w, e, s, n, bottom, top, me, mn, mu = x
    b = [magnetic_field(p[0], p[1], p[2], w, e, s, n, bottom, top, me, mn, mu) for p in stations]
    return np.mean((1e9 * np.array([np.array(v) @ direction for v in b]) - observed) ** 2)


def _cases():
    rs = np.random.RandomState(4)
    yield gini_coefficient, rs.permutation(np.geomspace(8, 400, 40)), ()

    shares = np.linspace(0, 1, 61) ** 2.5
    yield lorenz_misfit, [0.5, -0.3, 0.2, 0.35], (rs.randn(60, 4), shares)

    x = np.append(0.6 * np.eye(4) + 0.1 * rs.randn(4, 4), rs.randn(4))
    shocks = rs.randn(4, 999)
    yield var_simulation, x, (shocks, np.hstack([np.ones((4, 1)), shocks]))

    yield beta_quadrature, [2.5, 4.0, 0.3, 2.2], (30,)

    yield rate_of_return, np.append(-100.0, rs.uniform(2, 8, 39)), (0.5 * np.arange(40),)

    x = np.append(rs.uniform(4, 8, 24), rs.uniform(80, 120, 16))
    yield production_plan, x, (rs.gamma(2.0, 1.0, (16, 24)),)

    overlap = rs.uniform(0.1, 0.3, (20, 20))
    x = np.append(rs.uniform(3, 10, 20), rs.uniform(1.5, 2.5, 20))
    yield cournot_output, x, (0.5 * (overlap + overlap.T),)

    stations = np.column_stack([rs.uniform(-900, 900, (150, 2)), rs.uniform(5, 40, 150)])
    bump = (1 + (stations[:, :2] ** 2).sum(axis=1) / 400**2) ** -1.5
    faces = [-220.0, 260.0, -180.0, 310.0, -520.0, -140.0]
    yield prism_gravity, [*faces, 450.0], (stations, -2 * bump + 0.02 * rs.randn(150))

    direction, anomaly = np.array([0.0, 0.6, -0.8]), 150 * bump + 3 * rs.randn(150)
    yield prism_magnetics, [*faces, 0.2, 0.7, -1.1], (stations, direction, anomaly)


PROGRAMS = programs(_cases())
