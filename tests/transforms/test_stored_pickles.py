"""Transforms that release 281bad3 pickled still load, and give the right numbers.

That release wrote `stored_pickles.json`, from `stored.to_store()`. It is never written again.
"""

import base64
import json
import operator
import pickle
from pathlib import Path

import numpy as np
import pytest

import flattape as ft
from tests.support import stored
from tests.support.checks import same

PICKLES = json.loads(Path(stored.__file__).with_name("stored_pickles.json").read_text())
X = np.array([1.0, 2.0])

# What to do with each, and what that gives.
CASES = {
    "grad": (lambda f: f(X, 2.0), (np.array([6.0, 24.0]), 9.0)),
    "value_and_grad": (lambda f: f(X), ((9.0, "aux"), np.array([3.0, 12.0]))),
    "jacobian": (lambda f: f(X).toarray(), np.diag([2.0, 4.0])),
    "hessian": (lambda f: f(X), np.diag([6.0, 12.0])),
    "hvp": (lambda f: f(X, np.array([1.0, -1.0])), np.array([6.0, -12.0])),
    "jit": (lambda f: f(X), np.array([3.0, 12.0])),
    "vmap": (lambda f: f(X, X), np.array([[3.0, 12.0], [6.0, 24.0]])),
    "checkpoint": (lambda f: f(X), np.array([3.0, 12.0])),
    "custom_vjp": (lambda f: ft.value_and_grad(f, 1)(2.0, 3.0), (6.0, 14.0)),
    "decorated": (lambda f: f(X), np.array([3.0, 12.0])),
    "density": (lambda f: f(3.0, 1.0, 2.0), -0.5),
}


def loaded(name):
    return pickle.loads(base64.b64decode(PICKLES[name]))


@pytest.mark.parametrize("name", sorted(PICKLES.keys() - {"names"}))
def test_a_stored_transform(name):
    use, expected = CASES[name]
    same(use(loaded(name)), expected)


def test_the_public_names_are_found_by_their_stored_paths():
    names = loaded("names")
    assert len(names) > 50
    for name, found in names.items():
        assert found is operator.attrgetter(name.removeprefix("flattape."))(ft)
