"""The `@njit` sources run as Python on other number types: the closure tape, and a counter."""

import math
import types
from functools import partial

import numpy as np
from numba.extending import is_jitted

from closure_tapes import Wengert
from rivals.problems import block_columns, reproject

SLOPES = {
    "exp": lambda x, y: y,
    "log": lambda x, y: 1.0 / x,
    "sqrt": lambda x, y: 0.5 / y,
    "sin": lambda x, y: math.cos(x),
    "cos": lambda x, y: -math.sin(x),
    "tanh": lambda x, y: 1.0 - y * y,
}


def in_python(f, functions):
    """`f` and its helpers without `@njit`, with arrays of objects and `functions` for `math`."""
    arrays = types.SimpleNamespace(empty=partial(np.empty, dtype=object), arange=np.arange)
    names = {"math": functions, "np": arrays}
    for name, value in f.py_func.__globals__.items():
        if is_jitted(value):
            names[name] = types.FunctionType(value.py_func.__code__, names)
    return names[f.__name__]


def objects(args):
    """Python's floats are faster than NumPy's, and leave operators to the other operand."""
    return [a.astype(object) if isinstance(a, np.ndarray) else a for a in args]


def count_operations(problem):
    """The arithmetic operations and `math` calls that depend on x, in one plain evaluation."""
    count = 0

    def operate(number, other=None):
        nonlocal count
        count += 1
        return number

    operators = ["add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "neg"]
    # Only the usual side of a comparison is counted, which is all that these inputs reach.
    methods = {f"__{name}__": operate for name in operators} | {"__gt__": lambda *_: True}
    active = type("Active", (), methods)()

    def function(name):
        return lambda x: operate(x) if x is active else getattr(math, name)(x)

    f = in_python(problem.f, types.SimpleNamespace(**{name: function(name) for name in SLOPES}))
    f(np.full(problem.x.size, active), *objects(problem.args))
    return count


def of_nodes(name):
    plain, slope = getattr(math, name), SLOPES[name]

    def function(x):
        if type(x) is not Wengert:
            return plain(x)
        y = plain(x.value)
        return x._unary(y, slope(x.value, y))

    return function


def closure_tape(problem):
    # The four further problems need two more operators.
    Wengert.__neg__ = lambda x: x._unary(-x.value, -1.0)
    Wengert.__gt__ = lambda x, y: x.value > getattr(y, "value", y)
    functions = types.SimpleNamespace(**{name: of_nodes(name) for name in SLOPES})

    def swept(result, inputs):
        result.sweep()
        Wengert.tape.clear()
        return result.value, [node.adjoint for node in inputs]

    if problem.name != "bundle_adjustment":
        f, args = in_python(problem.f, functions), objects(problem.args)

        def gradient():
            inputs = list(map(Wengert, problem.x.tolist()))
            return swept(f(np.fromiter(inputs, object), *args), inputs)

        return gradient

    seen, features, cameras = problem.args
    f, columns = in_python(reproject, functions), block_columns(problem.x.size, seen, cameras)

    def blocks():
        values, jacobian = np.empty(features.shape), np.empty((len(seen), 2, 15))
        rows = zip(problem.x[columns].tolist(), features.tolist(), strict=True)
        for i, (row, feature) in enumerate(rows):
            for k in range(2):  # a list of closures cannot clear its adjoints for a second sweep
                inputs = list(map(Wengert, row))
                values[i, k], jacobian[i, k] = swept(f(inputs, feature)[k], inputs)
        return values, jacobian

    return blocks
