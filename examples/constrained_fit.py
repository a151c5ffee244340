"""A constrained fit by `trust-constr` with sparse derivatives, to a simulated noisy pendulum.

The unknowns are its stiffness, its damping and its angle at every time, and each time step is a
constraint. So the Jacobian is a band with two dense columns, and the Hessian is an arrow.
"""

import numpy as np
from scipy.optimize import NonlinearConstraint, minimize

import flattape as ft

STEP, TRUTH = 0.01, np.array([9.0, 0.3])


def imbalance(x):
    (stiffness, damping), angle = x[:2], x[2:]
    acceleration = np.diff(angle, 2) / STEP**2
    velocity = (angle[2:] - angle[:-2]) / (2 * STEP)
    return STEP * (acceleration + damping * velocity + stiffness * np.sin(angle[1:-1]))


def observe(size):
    def swing(y, t):
        return [y[1], -TRUTH[0] * np.sin(y[0]) - TRUTH[1] * y[1]]

    angle = ft.odeint(swing, [2.0, 0.0], STEP * np.arange(size))[:, 0]
    return angle + 0.02 * np.random.default_rng(0).normal(size=size)


def main():
    data = observe(1000)

    def misfit(x):
        return np.sum((x[2:] - data) ** 2)

    jacobian = ft.jacobian(imbalance, sparse=True)
    curvature = ft.hessian(lambda x, multipliers: multipliers @ imbalance(x), sparse=True)
    fit = minimize(
        ft.value_and_grad(misfit),
        np.concatenate([[5.0, 0.0], data]),
        method="trust-constr",
        jac=True,
        hess=ft.hessian(misfit, sparse=True),
        constraints=NonlinearConstraint(imbalance, 0.0, 0.0, jacobian, curvature),
    )
    matrix = jacobian(fit.x)
    print(f"The Jacobian has {matrix.nnz:,} entries of {np.prod(matrix.shape):,}.")
    print(f"After {fit.nit} iterations, stiffness and damping are {fit.x[:2].round(3)}.")
    print(f"The truth is {TRUTH}, and the largest imbalance {fit.constr_violation:.0e}.")
    return fit


if __name__ == "__main__":
    main()
