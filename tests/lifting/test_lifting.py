"""Lifted code behaves as it does unlifted, wherever it comes from, and leaves no trace."""

import bdb
import builtins
import collections
import dataclasses
import dis
import fractions
import logging
import math
import numbers
import opcode
import statistics
import subprocess
import sys
import threading
import traceback
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from math import exp as renamed_exp

import numpy as np
import pytest
import scipy.stats
from numba import njit

import flattape as ft
from flattape.eager.values.borrowed import loans
from flattape.lifting.bytecode import opcodes, rewrite
from tests.support.checks import by_differences, check_function, close

X = np.array([0.7, -1.3, 2.1])


@pytest.fixture(autouse=True)
def nothing_stays_borrowed():
    yield
    assert not loans


MATH = [
    lambda x: renamed_exp(x[0]) + getattr(math, "cos")(x[1]),  # noqa: B009
    lambda x: math.log(x[0], x[2]) + math.log(10**400, x[2]) + math.log(x[2], 2),
    lambda x: math.hypot(*x) + math.hypot(x[1]) + math.hypot(3, x[0]) + math.dist(x, (1, 2, x[0])),
    lambda x: math.fsum([1e9, x[0], -1e9]) + math.prod(x, start=x[0]),
    lambda x: (
        math.pow(2, x[0]) + math.atan2(1.0, x[1]) + math.copysign(x[0], -1) + math.fmod(5, x[2])
    ),
    lambda x: (
        math.ldexp(x[0], 3) + math.frexp(x[2])[0] * math.frexp(x[2])[1] + math.prod(math.modf(x[1]))
    ),
    lambda x: x[0] * (math.floor(x[1]) + math.ceil(x[1]) + math.trunc(x[1]) + round(x[2])),
    lambda x: x[0] * (math.isfinite(x[0]) + math.isnan(x[1]) + math.isclose(x[0], 1, rel_tol=0.5)),
    lambda x: math.sqrt(x[:1].reshape(())) + math.sin(fractions.Fraction(1, 3)),
    lambda x: sum(map(math.sin, x)) + float(x[0]) + np.float64(x[1]) + sum(map(float, x)),
]
NUMPY = [
    lambda x: np.sum([x[0], x[1]]) + np.exp([x[0], 1]).sum() + np.dot([1, x[0]], (x[1], 2)),
    lambda x: np.ones(2) * [x[0], x[1]] @ (x[2], 1) + np.max([[x[0]], [x[1]]]),
    lambda x: np.array([x, [1, x[0], True]], ndmin=3, order="F").ravel("K"),
    lambda x: np.array(object=[x[0]]) + np.asarray(a=x, dtype="d"),
    lambda x: np.exp(np.array([x[0], 2.0], dtype=object).astype(float)),
    lambda x: np.array([x[0], None])[0] * x.astype(object)[1] * np.array([x, x[:1]], object)[0][2],
    lambda x: np.array(collections.deque(x)) * np.asarray(x, bool),
    lambda x: np.vectorize(lambda v, k: math.exp(v) if v > k else v)(x, 1),
    lambda x: np.frompyfunc(lambda v: math.sin(v), 1, 1)(x).astype(float),
    lambda x: (
        np.ones(np.broadcast(x, x[:, None]).shape) * sum(a * b for a, b in np.broadcast(x, 2))
    ),
    lambda x: np.random.default_rng(0).permutation(x) * np.random.default_rng(0).laplace(x[0]),
    lambda x: np.arange(x[0], 3, None) * x.__array__()[0],
    lambda x: statistics.mean(x) * statistics.stdev(v * v for v in x),
    lambda x: np.arange(3).dot(x) + np.arange(3.0).clip(x[0], x[2]),
    lambda x: np.random.default_rng(0).normal(x, x[2], (2, 3)),
    lambda x: np.random.RandomState(0).uniform(low=x[1], high=x[0], size=2),
    lambda x: np.random.default_rng(0).lognormal(x[0]) * np.random.default_rng(0).exponential(x[2]),
    lambda x: np.random.default_rng(0).shuffle(m := np.outer(x, x)) or m,
]


@pytest.mark.parametrize("f", MATH + NUMPY)
def test_functions_that_convert_their_arguments(f):
    if f is MATH[3]:  # differences cannot resolve it
        assert ft.vjp(f, X)[0] == f(X)
        close(ft.grad(f)(X), np.eye(3)[0] + by_differences(lambda x: x[0] * np.prod(x), X), 1e-9)
    else:
        check_function(f, X)


def test_math_keeps_its_own_errors():
    for f in (math.sqrt, math.log, lambda v: math.log(v, 2), lambda v: math.pow(v, 0.5)):
        with pytest.raises(ValueError) as caught:
            ft.grad(f)(-1.0)
        assert not isinstance(caught.value, ft.FlattapeError)
    with pytest.raises(OverflowError):
        ft.grad(math.exp)(1e3)
    with pytest.raises(ZeroDivisionError):
        ft.grad(lambda x: 1 / float(x[0] - x[0]))(X)


QUESTIONS = [
    type,
    np.isscalar,
    np.ndim,
    np.iterable,
    callable,
    lambda v: [isinstance(v, t) for t in (float, np.floating, np.ndarray, numbers.Real, list)],
    lambda v: type(v) in (float, np.ndarray),
    lambda v: np.asarray(v) is v,
    lambda v: type(np.array(v)),
    lambda v: type(np.float64(v)),
    lambda v: hasattr(v, "__len__"),
    lambda v: [hasattr(v, name) for name in ("__iter__", "shape", "__getitem__")],
    lambda v: str(v) + f"{v!r} {[v]}",
]


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize(
    "make", [lambda x: x, lambda x: x[0], lambda x: float(x[0]), lambda x: math.exp(x[0])]
)
def test_traced_values_answer_as_plain_ones(question, make):
    answers = []
    ft.grad(lambda x: answers.append(question(make(x))) or x[0])(X)
    assert answers == [question(make(X))]


@dataclasses.dataclass(frozen=True)
class Vector:
    x: float
    y: float

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, factor):
        return Vector(float(factor) * self.x, factor * self.y)

    @property
    def length(self):
        return math.hypot(self.x, self.y)

    @classmethod
    def polar(cls, angle):
        return cls(math.cos(angle), cls.sine(angle))

    @staticmethod
    def sine(angle, *, scale=1.0):
        return scale * math.sin(angle)


class Base:
    def __init__(self, a):
        self.__sums = [0.0]
        self.__sums[0] += sum(math.exp(v) for v in [a])

    def total(self):
        return self.__sums[0]


class Derived(Base):
    def __init__(self, a):
        super().__init__(math.sin(a))

    def total(self):
        return math.log1p(super().total())


def classes(x):
    path = sum((2 * Vector.polar(v) for v in x), Vector(0.0, 1.0))
    return (float(x[0]) * path).length + Derived(x[1]).total()


def control_flow(x):
    def walk(values):
        sent = yield math.exp(values[0])
        if len(values) > 1:
            yield from walk(values[1:] * (sent or 1))

    total, scale = 0.0, {k: math.cos(v) for k, v in zip("abc", x, strict=True)}
    for i, value in enumerate(walk(x)):
        try:
            total += math.log(x[i]) if 0 < i < 9 and not value > 99 else value
        except ValueError:
            total -= scale["b"]
            continue
        finally:
            total *= 0.9
    else:
        match [total, scale]:
            case [float(first), {"a": second}] if first > second:
                total += first * second
    return total + (lambda *a, **k: math.sin(a[0]) + k["c"])(*x, **scale)


def recursion(x, depth=200):
    return math.sin(x[0]) if depth == 0 else math.sin(recursion(x, depth - 1))


def frames(x):
    y = math.exp(x[0])
    assert set(locals()) - {n for n in locals() if n.startswith("@")} == {"x", "y"}
    return y * (sys._getframe().f_code.co_name == "frames")


def inner_compiled_function(x):
    @njit
    def triple(v):
        return 3.0 * v

    return x[0] * triple(2.0)


@pytest.mark.parametrize("f", [classes, control_flow, recursion, frames])
def test_the_language(f):
    check_function(f, X)


def test_inner_functions_keep_their_own_bytecode():
    close(ft.grad(inner_compiled_function)(X), [6, 0, 0])


def test_a_workspace_holds_numbers_after_a_return_and_after_an_exception():
    work = np.zeros((2, 3))
    cache = {}

    def f(x, fails):
        cache["row"] = work[1]
        cache["row"][:] = np.exp(x)
        work[0, 0] = x[0] * 2.0  # still staged when the exception comes
        return 1 / (not fails) * work.sum()

    for fails in (True, False):
        work[:] = 0.0
        if fails:
            with pytest.raises(ZeroDivisionError):
                ft.grad(f)(X, fails)
        else:
            close(ft.grad(f)(X, fails), np.exp(X) + np.array([2, 0, 0]))
        close(work, [[1.4, 0, 0], np.exp(X)])
        assert type(cache["row"]) is np.ndarray


def test_a_workspace_holds_numbers_after_the_tape_ran_out_of_room():
    work = np.zeros(5000)

    def f(x):
        for i in range(len(work)):
            work[i] = x * i
        return x

    with pytest.raises(ft.TapeMemoryError), ft.config(max_bytes=50_000):
        ft.grad(f)(2.0)
    assert np.isfinite(work).all() and work[100] == 200.0


@pytest.mark.parametrize("make", [np.empty_like, np.ones_like, lambda x: np.full_like(x, 2.0)])
def test_a_workspace_that_is_made_in_the_first_call(make):
    cache = {}

    def f(x):
        work = cache.setdefault("work", make(x))
        work[:] = x * x
        return work.sum()

    for _ in range(2):
        close(ft.grad(f)(X), 2 * X)
    close(cache["work"], X * X)


def test_nested_derivatives_share_a_workspace():
    work = np.zeros(2)

    def outer(x):
        work[0] = x

        def inner(y):
            work[1] = y * y * work[0]
            return work.prod()

        return ft.grad(inner)(x) + work[1]  # 3 x**3

    close(ft.grad(outer)(2.0), 36.0)
    close(work, [2.0, 8.0])


@pytest.mark.parametrize(
    "store",
    [
        lambda a, x: a.__setitem__(0, x[0]),
        lambda a, x: a.fill(x[0]),
        lambda a, x: np.copyto(a, x, casting="unsafe"),
        lambda a, x: np.add(x, 1, out=a, casting="unsafe"),
        lambda a, x: np.array(list(x), dtype=a.dtype),
        lambda a, x: np.full_like(a, x[0]),
        lambda a, x: np.insert(a, 1, x[0]),
        lambda a, x: np.pad(a, 1, constant_values=x[0]),
        lambda a, x: np.sum(a, initial=x[0]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int64, complex])
def test_storage_that_cannot_hold_a_derivative(store, dtype):
    with pytest.raises(
        ft.LostDerivativeError, match=rf"(?s){np.dtype(dtype)}.*{__file__}.*float64"
    ):
        ft.grad(lambda x: store(np.zeros(3, dtype), x) is None and x[0])(X)


def test_tracebacks_and_warnings_name_the_users_line():
    def helper(v):
        return v + {}["missing"]

    def f(x):
        warnings.warn("careful", stacklevel=1)
        return np.log(np.zeros(1))[0] + helper(x)

    with pytest.raises(KeyError) as caught, pytest.warns() as warned:
        ft.grad(f)(1.0)
    calling, failing = traceback.extract_tb(caught.tb)[-2:]
    assert (calling.name, failing.name) == ("f", "helper")
    assert failing.line == 'return v + {}["missing"]' and failing.colno == 19
    first = f.__code__.co_firstlineno
    assert [(w.filename, w.lineno - first) for w in warned] == [(__file__, 1), (__file__, 2)]


def test_logging_shows_values_and_the_users_line(caplog):
    def f(x):
        logging.getLogger("fit").warning("%.1f %s", x[0], x)
        return x[0]

    ft.grad(f)(X)
    assert [(r.getMessage(), r.funcName) for r in caplog.records] == [(f"0.7 {X}", "f")]


def test_a_debugger_steps_through_the_same_lines():
    class Stepper(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code.co_name == "stepped":
                lines.append((frame.f_lineno, sorted(frame.f_locals)))

    def stepped(x):
        total = 0.0
        for i in range(2):
            total += math.sin(x * i + x * x)
        return total

    lines = []
    Stepper().runcall(stepped, 1.0)
    plain, lines = lines, []
    Stepper().runcall(ft.grad(stepped), 1.0)
    assert lines == plain and len(plain) == 7


SCRIPT = """
import math, numpy as np, flattape as ft
def f(x):
    out = np.zeros(1)
    out[0] = math.exp(x)
    return float(out.sum())

assert ft.grad(f)(0.0) == 1.0
print("lifted")
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["file", "-c", "stdin", "-i", "ipython"])
def test_wherever_the_code_comes_from(how, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    arguments = {
        "file": ["script.py"],
        "-c": ["-c", SCRIPT],
        "stdin": ["-"],
        "-i": ["-i"],
        "ipython": ["-m", "IPython", f"--ipython-dir={tmp_path}", "-c", SCRIPT],
    }[how]
    options = {"input": SCRIPT, "text": True, "capture_output": True, "cwd": tmp_path}
    done = subprocess.run([sys.executable, *arguments], **options)
    assert "lifted" in done.stdout and "Error" not in done.stdout + done.stderr


def test_no_module_and_no_function_is_changed():
    modules = (math, np, builtins, sys.modules[__name__])
    before, code = [dict(vars(module)) for module in modules], classes.__code__

    def unchanged():
        pairs = zip(modules, before, strict=True)
        return all(vars(m)[k] is v for m, names in pairs for k, v in names.items())

    def f(x):
        assert unchanged()
        return classes(x)

    ft.grad(f)(X)
    assert unchanged() and classes.__code__ is code


def test_a_function_or_class_that_changes_between_gradients():
    class Model:
        scale = 2.0

    def f(x, k=1.0):
        model = Model()
        model.x = x
        return k * model.scale * x

    assert ft.grad(f)(0.0) == 2.0
    f.__defaults__, Model.scale = (3.0,), property(lambda self: math.exp(self.x))
    assert ft.grad(f)(0.0) == 3.0


def test_many_threads_at_once():
    barrier = threading.Barrier(8, timeout=60)
    source = "def f(x, k, a):\n for i in range(3): a[i] = math.exp(k * x[i])\n return np.nansum(a)"
    names = {"math": math, "np": np}
    exec(source, names)  # so that the threads also race to lift it

    def work(k):
        barrier.wait()
        for _ in range(200):
            a = np.zeros(3)
            close(ft.grad(names["f"])(X, k, a), k * np.exp(k * X))
            close(a, np.exp(k * X))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


def test_an_unknown_instruction_stops_the_rewrite_and_the_error_says_so(monkeypatch):
    monkeypatch.setattr(opcodes, "INERT", opcodes.INERT - {"BUILD_SET"})

    def needs_no_lifting(x):
        return np.exp(x) * len({id(x), 1})

    def needs_lifting(x):
        return math.exp(x) * len({id(x), 1})

    assert ft.grad(needs_no_lifting)(0.0) == 2.0
    with pytest.raises(ft.LostDerivativeError, match=r"needs_lifting .*not lifted.*BUILD_SET"):
        ft.grad(needs_lifting)(0.0)


def test_a_tape_block_is_not_lifted_but_numpys_python_is():
    with ft.Tape() as tape:
        x = tape.var(X)
        slopes = np.gradient(np.nan_to_num(x))
        tape.backward(np.nansum(slopes))
        with pytest.raises(ft.LostDerivativeError, match=r"not lifted.*Tape block"):
            math.exp(x[0])
    close(tape.adjoint(x), [-1.5, 0.0, 1.5])
    close(tape.adjoint(slopes), np.ones(3))
    out = np.zeros(())
    with pytest.raises(ft.LostDerivativeError, match="unlifted"), ft.Tape() as tape:
        np.nansum(tape.var(X), out=out)
    close(out, X.sum())


def test_every_instruction_of_this_python_is_known():
    real = {name for name, number in opcode.opmap.items() if number < 256}
    known = opcodes.INERT | set(rewrite.RULES)
    asynchronous = {name for name in real if "ASYNC" in name or name.startswith("GET_A")}
    internal = {"CACHE", "EXTENDED_ARG", "RESERVED", "INTERPRETER_EXIT", "ENTER_EXECUTOR"}
    internal |= {"EXIT_INIT_CHECK", "TRACE_RECORD", "IMPORT_STAR", "PRINT_EXPR"}
    assert not {x for x in real - known - asynchronous - internal if "INSTRUMENTED" not in x}


def test_the_rewrite_takes_a_large_body_of_code():
    def codes(code):
        nested = [c for c in code.co_consts if isinstance(c, types.CodeType)]
        return nested + [inner for c in nested for inner in codes(c)]

    found = []
    for module in (dataclasses, fractions, scipy.stats._distn_infrastructure):
        found += codes(module.__loader__.get_code(module.__name__))
    assert len(found) > 200
    for code in found:
        lines = {line for _, line in dis.findlinestarts(code)}
        assert {line for _, line in dis.findlinestarts(rewrite.rewritten(code))} | {None} == (
            lines | {None}
        )
