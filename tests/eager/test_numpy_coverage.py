"""Every function that NumPy lets us override is checked, passive, or refused with a reason.

Run this file to write docs/numpy.md.
"""

import io
from pathlib import Path

import numpy as np
import optree
import pytest
from numpy.testing.overrides import get_overridable_numpy_array_functions

import flattape as ft
from flattape.eager.rules.refusals import FILES, REFUSED
from flattape.ops.table import BY_FUNCTION
from tests.support import numpy_cases as cases
from tests.support.checks import by_differences, check_function, close
from tests.support.numpy_cases import MASK, X, changed

PAGE = Path(__file__).parents[2] / "docs" / "numpy.md"


def name(function):
    """As users write it. NumPy's versions differ on `__module__`."""
    for module in (np, np.linalg, np.fft, np.emath, np.lib.stride_tricks, cases.polynomial):
        if getattr(module, function.__name__, None) is function:
            prefix = module.__name__.replace("lib.scimath", "emath")
            return f"{prefix}.{function.__name__}".removeprefix("numpy.")
    return function.__name__


def flat(result):
    return np.concatenate([np.ravel(leaf) * 1.0 for leaf in optree.tree_leaves(result)])


def parametrize(table):
    return pytest.mark.parametrize(("f", "call"), table, ids=[name(f) for f, _ in table])


def test_no_function_is_left_out():
    known = {name(f) for f, _ in cases.WITH_DERIVATIVE + cases.WITHOUT_DERIVATIVE + cases.MAKERS}
    known |= {name(f) for f, _ in cases.ONLY_IN_NEWER_NUMPY}
    known.add("in1d")  # NumPy has since removed it
    known |= cases.NOT_FOR_FLOATS | set(map(name, REFUSED))
    functions = get_overridable_numpy_array_functions()
    assert len(functions) > 250
    wanted = [f for f in functions if not f.__module__.endswith(cases.MODULES_NOT_FOR_FLOATS)]
    assert not set(map(name, wanted)) - known


@parametrize(cases.WITH_DERIVATIVE + cases.MAKERS + cases.ONLY_IN_NEWER_NUMPY)
def test_derivatives_match_differences(f, call):
    def function(x):
        return flat(call(f, x))

    assert np.any(by_differences(function, X))
    check_function(function, X)


@parametrize(cases.WITH_DERIVATIVE)
def test_results_have_the_plain_form_when_the_argument_is_a_plain_array_of_traced_values(f, call):
    def form(result):
        return optree.tree_map(lambda x: (isinstance(x, np.ndarray), np.shape(x)), result)

    def function(x):
        plain = np.zeros(X.shape)
        plain[:] = x
        result = call(f, plain)
        assert form(result) == form(call(f, X))
        return flat(result)

    close(ft.jacobian(function)(X), ft.jacobian(lambda x: flat(call(f, x)))(X), atol=1e-13)


@parametrize(cases.WITHOUT_DERIVATIVE)
@pytest.mark.filterwarnings("ignore:numpy.fix is deprecated")
def test_passive_results_are_the_plain_ones(f, call):
    _, result = ft.grad(lambda x: (x[0, 0], call(f, x)), has_aux=True)(X)
    np.testing.assert_equal(result, call(f, X))


@pytest.mark.parametrize("f", REFUSED, ids=name)
def test_refusals_give_their_reason(f):
    def function(x):
        if REFUSED[f] is FILES:
            return f(io.BytesIO(), x)
        return f(x[0] if f is np.roots else x[:, :3])

    with pytest.raises(ft.NoRuleError) as caught:
        ft.jacobian(function)(X)
    assert REFUSED[f] in str(caught.value)


WITHOUT_ARGUMENTS = (
    "all any argmax argmin argsort conj conjugate copy cumprod cumsum diagonal flatten max mean "
    "min nonzero prod ravel round sort squeeze std sum tolist trace transpose var view"
)
METHODS = {
    **dict.fromkeys(WITHOUT_ARGUMENTS.split(), ()),
    **dict.fromkeys(["argpartition", "fill", "item", "partition", "repeat", "take"], (1,)),
    "astype": (float,),
    "clip": (-1.0, 1.0),
    "compress": ([False, True],),
    "dot": (X.T,),
    "put": ([1], [2.0]),
    "reshape": (2, 6),
    "setflags": (True,),
    "swapaxes": (0, 1),
    "to_device": ("cpu",),
}
ON_MEMORY = ["byteswap", "dump", "dumps", "getfield", "resize", "setfield", "tobytes", "tofile"]


def test_no_method_is_left_out():
    public = {x for x in dir(np.ndarray) if x[0] != "_" and callable(getattr(np.ndarray, x))}
    assert public - {"tostring", "choose", "searchsorted"} == {*METHODS, *ON_MEMORY}
    check_function(lambda x: np.array([0, 2, 1, 0]).choose(x), X)
    check_function(lambda x: x[1][np.sort(x[0]).searchsorted(x[2])], X)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("target", [np.copy, np.zeros_like])
def test_methods(method, target):
    def function(x):
        array = target(x)
        array[:] = x
        return flat([getattr(array, method)(*METHODS[method]), array])

    check_function(function, X, second_order=False)


@pytest.mark.parametrize("method", ON_MEMORY)
def test_methods_that_expose_memory_are_refused(method):
    with pytest.raises(ft.NoRuleError, match=method):
        ft.jacobian(lambda x: getattr(x, method)())(X)


UFUNC_METHODS = [
    lambda u, x: u.reduce(x),
    lambda u, x: u.reduce(x, 1, keepdims=True, initial=x[0, 0] + 0.1, where=MASK),
    lambda u, x: u.accumulate(x, 1),
    lambda u, x: u.outer(x[0], x[1]),
    lambda u, x: u.reduceat(x, [0, 3, 1], axis=1),
    lambda u, x: u.reduceat(x[0], [1, 3]),
    lambda u, x: changed(u.at, x, ([0, 2, 0], [1, 1, 1]), x[1, :3]),
    lambda u, x: changed(u.at, np.full(3, 0.65), [2, 2, 0, 2], x[0]),
]


@pytest.mark.parametrize("call", UFUNC_METHODS)
@pytest.mark.parametrize(
    "ufunc",
    [np.add, np.subtract, np.multiply, np.divide, np.maximum, np.fmin, np.logaddexp, np.hypot],
)
def test_methods_of_ufuncs(ufunc, call):
    check_function(lambda x: call(ufunc, x), X, second_order=False)


def test_at_of_one_operand_and_reduce_of_everything():
    check_function(lambda x: changed(np.sin.at, x, [0, 0, 2]), X)
    check_function(lambda x: np.logaddexp.reduce(x, None) * np.hypot.reduce(x[0, :0]), X)


def test_options_of_ufunc_methods_and_of_flat():
    def function(x):
        out, flat_ = np.zeros((4, 4)), x.copy()
        np.multiply.outer(x[0], x[1], where=X[0] > 0.5, out=out)
        flat_.flat[[0, 1, 2, 3]] = [x[1, 1], x[2, 2]]
        fortran = x.astype(float, order="F", copy=False)
        fortran[0] = 0.0
        parts = np.add.reduceat(x[0], np.array([3, 1], np.uint8)), np.add.reduce(array=x)
        return flat([out, flat_, x.clip(0, 1, dtype=float), *parts])

    check_function(function, X)


def page():
    def listed(names):
        return ", ".join(f"`{x}`" for x in sorted(set(names)))

    def names(table):
        return listed(name(f) for f, _ in table)

    ufuncs = [x for x, f in vars(np).items() if type(f) is np.ufunc and f in BY_FUNCTION]
    rows = [
        ("differentiated", names(cases.WITH_DERIVATIVE)),
        ("differentiated in lifted code", names(cases.MAKERS)),
        ("ufuncs, with their methods", listed(getattr(np, x).__name__ for x in ufuncs)),
        ("the result has no derivative", names(cases.WITHOUT_DERIVATIVE)),
        *(
            (f"refused. {reason}", listed(name(f) for f in REFUSED if REFUSED[f] == reason))
            for reason in dict.fromkeys(REFUSED.values())
        ),
        (
            "not for floats",
            listed([*cases.NOT_FOR_FLOATS, "char.*", "strings.*", "recfunctions.*"]),
        ),
        ("methods of arrays", listed([*METHODS, "choose", "searchsorted"])),
        ("refused methods. They expose memory.", listed(ON_MEMORY)),
    ]
    return (
        "# NumPy's functions\n\n"
        "A test walks NumPy's own list of functions and of array methods, and checks each against\n"
        "finite differences, against the plain result, or for its refusal. This page comes from\n"
        "`python -m tests.eager.test_numpy_coverage`. Comparisons, `matmul`, `divmod`,\n"
        "`modf` and `frexp` work too. For the options of `linalg`, see\n"
        "[linear algebra](linear-algebra.md).\n\n| support | functions |\n|---|---|\n"
        + "".join(f"| {support} | {functions} |\n" for support, functions in rows)
    )


def test_the_table_in_the_docs_is_current():
    assert PAGE.read_text() == page()


if __name__ == "__main__":
    PAGE.write_text(page())
