"""A derivative is that of the function that Numba has compiled, or the call raises."""

import os
import subprocess
import sys
import types

import numpy as np
import pytest
from numba import cfunc, guvectorize, njit, objmode, prange, stencil, vectorize
from numba.extending import overload, register_jitable

import flattape as ft
from tests.support.checks import close


@pytest.fixture
def settings():
    module = types.ModuleType("settings")
    module.a, module.b, module.adds = 2.0, 3.0, True
    return module


def refused(call, *args):
    with pytest.raises(ft.FrozenGlobalError, match="Pass that value as an argument"):
        call(*args)


@pytest.mark.parametrize("change", [{"a": 5.0}, {"a": 3.0, "b": 2.0}, {"adds": False}], ids=str)
def test_a_change_in_a_branch_that_is_not_taken(settings, change):
    @njit
    def f(x):
        if x > 1.0:
            return settings.a * x + settings.b if settings.adds else settings.a * x - settings.b
        return x

    f(0.5)
    vars(settings).update(change)
    refused(ft.grad(f), 0.5)
    f.recompile()
    assert ft.grad(f)(3.0) == settings.a


def test_an_unchanged_function_is_not_run_for_its_audit(settings, capsys):
    @njit
    def f(x):
        print(1)
        return settings.a * x

    f(1.0)
    assert (ft.grad(f)(1.0), capsys.readouterr().out) == (2.0, "1\n1\n")
    settings.a = 5.0
    assert ft.grad(f)(1.0) == f(1.0) == 2.0
    refused(ft.hvp(f), 1.0, 1.0)


def test_a_caller_that_was_not_compiled_again(settings):
    helper = njit(lambda x: settings.a * x)
    f = njit(lambda x: helper(x))
    f(1.0)
    settings.a = 5.0
    helper.recompile()
    refused(ft.grad(f), 1.0)


def test_a_change_that_is_undone_after_numba_has_frozen_it(settings):
    f = njit(lambda x: settings.a * x)
    g = ft.grad(f)
    assert g(1.0) == 2.0
    settings.a = 5.0
    assert f(1.0) == 5.0
    settings.a = 2.0
    refused(g, 1.0)


def in_an_overload(settings):
    def stub(x):
        pass

    @overload(stub)
    def _(x):
        factor = settings.a
        return lambda x: factor * x

    return lambda x: stub(x)


def in_a_jitable(settings):
    helper = register_jitable(lambda x: settings.a * x)
    return lambda x: helper(x)


def in_a_ufunc(settings):
    helper = vectorize(["f8(f8)"], fastmath=True)(lambda x: settings.a * x)
    return lambda x: helper(x)


def in_a_gufunc(settings):
    @guvectorize(["f8[:], f8[:]"], "(n)->(n)")
    def helper(x, out):
        out[0] = settings.a * x[0]

    def f(x):
        out = np.zeros(1)
        helper(np.full(1, x), out)
        return out[0]

    return f


def in_a_stencil(settings):
    helper = stencil(lambda x: settings.a * x[0])
    return lambda x: helper(np.full(3, x))[1]


def in_a_cfunc(settings):
    helper = cfunc("f8(f8)")(lambda x: settings.a * x)
    return lambda x: helper(x)


def in_a_function_value(settings):
    pair = njit("f8(f8)")(lambda x: settings.a * x), njit("f8(f8)")(lambda x: x)
    return lambda x: pair[int(x > 5)](x)


def in_a_generator(settings):
    @njit
    def terms(x):
        yield settings.a * x

    return lambda x: next(terms(x))


def in_a_recursion(settings):
    @njit
    def helper(x, n):
        return settings.a * x if n == 0 else helper(x, n - 1)

    return lambda x: helper(x, 2)


def in_a_mutual_recursion(settings):
    @njit
    def even(x, n):
        if n == 0:
            return x
        return odd(x, n - 1)

    @njit
    def odd(x, n):
        if n == 0:
            return settings.a * x
        return even(x, n - 1)

    return lambda x: even(x, 3)


def in_a_parallel_loop(settings):
    @njit(parallel=True)
    def helper(x):
        total = 0.0
        for _ in prange(2):
            total += 0.5 * settings.a * x
        return total

    return lambda x: helper(x)


def with_inherited_options(settings):
    helper = njit(lambda x: settings.a * x / 3.0 / x * 3.0 * x)
    caller = njit(fastmath=True, error_model="numpy")(lambda x: helper(x))
    return lambda x: caller(x)


def in_a_nested_function(settings):
    @njit
    def applied(g, x, n):
        return g(x) if n == 0 else applied(g, x, n - 1)

    source = "lambda x: applied(lambda y: settings.a * y, x, int(x))"
    return eval(source, {"applied": applied, "settings": settings})


def beside_object_mode(settings):
    def f(x):
        with objmode(one="float64"):
            one = 1.0
        return settings.a * x * one

    return f


def in_an_inner_gradient(settings):
    g = ft.grad(njit(lambda x: 0.5 * settings.a * x * x))
    return lambda x: g(x)


PLACES = [in_an_overload, in_a_cfunc, in_a_mutual_recursion]
SLOW_PLACES = [
    *(in_a_jitable, in_a_ufunc, in_a_gufunc, in_a_stencil, in_a_function_value, in_a_generator),
    *(in_a_recursion, in_a_parallel_loop, with_inherited_options, in_a_nested_function),
    *(beside_object_mode, in_an_inner_gradient),
]


@pytest.mark.filterwarnings("ignore:First-class function")
@pytest.mark.parametrize(
    "make", PLACES + [pytest.param(x, marks=pytest.mark.slow) for x in SLOW_PLACES]
)
def test_wherever_a_setting_is_read(make, settings):
    f = njit(make(settings))
    close(f(1.0), 2.0)
    settings.a = 5.0
    refused(ft.grad(f), 1.0)
    settings.a = 2.0
    if make is in_an_inner_gradient:  # whose first twin has been dropped
        f.recompile()
    close(ft.grad(f)(1.0), 2.0)


CACHED = """
import os, numpy as np, flattape as ft
from numba import njit
LATE = np.array([1.0, float(os.environ["SCALE"])])
@njit(cache=True)
def f(x):
    return 3 * x if x < 5 else LATE[1] * x
try:
    print(ft.grad(f)(1.0))
except ft.FrozenGlobalError:
    print("refused")
"""


@pytest.mark.slow
def test_code_from_numbas_cache(tmp_path):
    (tmp_path / "script.py").write_text(CACHED)

    def printed(scale, seed):
        variables = {"SCALE": scale, "PYTHONHASHSEED": seed, "FLATTAPE_CACHE_BYTES": "0"}
        command = [sys.executable, "-B", "script.py"]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables, text=True)

    assert (printed("2", "1") + printed("2", "2") + printed("5", "1")).split() == [
        *("3.0", "3.0", "refused")
    ]
