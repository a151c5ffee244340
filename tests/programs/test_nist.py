"""The 27 nonlinear regressions of NIST's Statistical Reference Datasets, from both starts.

The data is not part of this project. Set NIST_STRD to the folder that holds Misra1a.dat and the
others, from https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml.
"""

import os
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numba import njit
from scipy.optimize import least_squares

import flattape as ft
from tests.support.checks import close

pytestmark = [
    pytest.mark.skipif("NIST_STRD" not in os.environ, reason="NIST_STRD is not set"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # trial steps overflow
]


def saturation(b, x):
    return b[0] * (1 - np.exp(-b[1] * x))


def chwirut(b, x):
    return np.exp(-b[0] * x) / (b[1] + b[2] * x)


def gauss(b, x):
    first = b[2] * np.exp(-((x - b[3]) ** 2) / b[4] ** 2)
    return b[0] * np.exp(-b[1] * x) + first + b[5] * np.exp(-((x - b[6]) ** 2) / b[7] ** 2)


def cubic_ratio(b, x):
    return (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (
        1 + b[4] * x + b[5] * x**2 + b[6] * x**3
    )


def lanczos(b, x):
    return b[0] * np.exp(-b[1] * x) + b[2] * np.exp(-b[3] * x) + b[4] * np.exp(-b[5] * x)


def enso(b, x):
    angle = 2 * np.pi * x
    y = b[0] + b[1] * np.cos(angle / 12) + b[2] * np.sin(angle / 12)
    for k in (3, 6):
        y += b[k + 1] * np.cos(angle / b[k]) + b[k + 2] * np.sin(angle / b[k])
    return y


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturation,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * np.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": gauss,
    "Gauss2": gauss,
    "Gauss3": gauss,
    "Hahn1": cubic_ratio,
    "Kirby2": lambda b, x: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    "Lanczos1": lanczos,
    "Lanczos2": lanczos,
    "Lanczos3": lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * np.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * np.exp(-x * b[3]) + b[2] * np.exp(-x * b[4]),
    "Misra1a": saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * np.exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + np.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + np.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - np.arctan(b[2] / (x - b[3])) / np.pi,
    "Thurber": cubic_ratio,
}
compiled = cache(njit)


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("recorder", ["eager", "native"])
@pytest.mark.parametrize("name", MODELS)
def test_certified_values(name, recorder, start):
    text = Path(os.environ["NIST_STRD"], f"{name}.dat").read_text()
    table = np.loadtxt(re.findall(r"^ +b\d+ += (.*)", text, re.M))
    certified, deviations = table[:, 2], table[:, 3]
    spread = float(re.search(r"Residual Standard Deviation: +(\S+)", text)[1])
    y, *predictors = np.loadtxt(text.splitlines()[60:], unpack=True).copy()
    x, y = (np.array(predictors), np.log(y)) if name == "Nelson" else (predictors[0], y)
    model = MODELS[name] if recorder == "eager" else compiled(MODELS[name])
    jacobian = ft.jacobian(model)

    fit = least_squares(
        lambda b: model(b, x) - y,
        table[:, start],
        lambda b: jacobian(b, x),
        ftol=1e-15,
        xtol=1e-15,
        gtol=1e-15,
        max_nfev=10_000,
    )
    close(fit.x, certified, rtol=1e-6)

    # The deviations are certified at the certified parameters.
    inverse_r = np.linalg.inv(np.linalg.qr(jacobian(certified, x), mode="r"))
    close(spread * np.linalg.norm(inverse_r, axis=1), deviations, rtol=1e-8)
