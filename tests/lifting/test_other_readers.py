"""Raw addresses and other threads never read a borrowed array's handles as NaNs."""

import ctypes
import ctypes.util
import importlib
import itertools
import queue
import shutil
import subprocess
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import cffi
import numba
import numpy as np
import pytest

import flattape as ft
from flattape.transforms.parallel.shard_call import call_of
from flattape.transforms.parallel.turns import must_take_turns
from tests.support.checks import close

X = np.array([0.7, -1.3, 2.1])
POINTER = ctypes.POINTER(ctypes.c_double)
ffi = cffi.FFI()
ffi.cdef("int memcmp(void *, void *, size_t); double sqrt(double); struct pair { double a, b; };")
libc, libm = (ctypes.util.find_library(name) for name in "cm")
by_cffi, memcmp = ffi.dlopen(libc), ctypes.CDLL(libc).memcmp
memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
sqrt = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(("sqrt", ctypes.CDLL(libm)))
BYTES = X.tobytes()


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_double), ("b", ctypes.c_double))


class Slice(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int), ("data", POINTER))


def address(a):
    return a.ctypes.data


def c_array(a):
    return (ctypes.c_double * 3).from_address(address(a))


def described(a):
    return SimpleNamespace(__array_interface__=a.__array_interface__)


# How to take hold of an array's memory, and how to read a truth through that.
READERS = {
    "data_as": (lambda a: a.ctypes.data_as(POINTER), lambda p: p[0] > 0),
    "cast": (lambda a: ctypes.cast(address(a) + 16, POINTER), lambda p: p[0] > 0),
    "contents": (lambda a: ctypes.cast(address(a), POINTER), lambda p: p.contents.value > 0),
    "value": (lambda a: ctypes.c_double.from_address(address(a)), lambda x: x.value > 0),
    "from_buffer": (ctypes.c_double.from_buffer, lambda x: x.value > 0),
    "late_cast": (address, lambda n: ctypes.c_double.from_address(n + 16).value > 0),
    "loop": (c_array, lambda items: any(v > 0 for v in items)),
    "copy": (c_array, lambda items: np.array(items)[0] > 0),
    "field": (lambda a: Pair.from_address(address(a)), lambda pair: pair.a > 0),
    "struct": (lambda a: Slice(3, ctypes.cast(address(a), POINTER)), lambda s: s.data[0] > 0),
    "string_at": (address, lambda n: ctypes.string_at(n + 8, 8) == BYTES[8:16]),
    "integer": (address, lambda n: memcmp(n + 8, BYTES[8:], 8) == 0),
    "byref": (lambda a: ctypes.byref(c_array(a)), lambda p: memcmp(p, BYTES, 8) == 0),
    "parameter": (lambda a: a.ctypes, lambda p: memcmp(p, BYTES, 8) == 0),
    "interface": (described, lambda x: np.array(x)[0] > 0),
    "memoryview": (memoryview, lambda m: m.tolist()[0] > 0),
    "bytes": (lambda a: a.data.cast("B"), lambda m: bytes(m) == BYTES),
    "cffi": (lambda a: ffi.cast("double *", address(a)), lambda p: p[0] > 0),
    "cffi_late": (address, lambda n: ffi.cast("double *", n + 16)[0] > 0),
    "cffi_loop": (lambda a: ffi.from_buffer("double[]", a), lambda p: any(v > 0 for v in p)),
    "cffi_field": (lambda a: ffi.cast("struct pair *", address(a)), lambda p: p.a > 0),
    "cffi_call": (lambda a: ffi.from_buffer(a), lambda p: by_cffi.memcmp(p, BYTES, 8) == 0),
    "cffi_buffer": (
        lambda a: ffi.buffer(ffi.cast("void *", address(a)), 24),
        lambda b: b[:] == BYTES,
    ),
}


def branching(x, a, read, get_hold):
    hold = get_hold()
    a[:] = x
    return x[0] * (2.0 if read(hold) else 1.0)


def check_refused(read, get_hold, a):
    assert branching(X, a, read, get_hold) == 2 * X[0]
    a[:] = 0.0
    with pytest.raises(ft.LostDerivativeError, match=__file__):
        ft.grad(branching)(X, a, read, get_hold)
    assert not np.isnan(a).any()


@pytest.mark.parametrize("name", READERS)
def test_an_address_that_was_taken_before_the_store(name):
    (take, read), a = READERS[name], np.zeros(3)
    check_refused(read, lambda: take(a), a)
    hold = take(a)
    check_refused(read, lambda: hold, a)


@pytest.mark.parametrize("name", READERS)
def test_an_address_that_is_taken_after_the_store(name):
    (take, read), a = READERS[name], np.zeros(3)
    with pytest.raises(ft.FlattapeError):
        ft.grad(branching)(X, a, lambda _: read(take(a)), list)


@pytest.mark.parametrize("name", READERS)
def test_the_address_of_another_array_still_works(name):
    (take, read), other = READERS[name], X.copy()
    close(ft.grad(branching)(X, np.zeros(3), read, lambda: take(other)), [2, 0, 0])
    close(ft.grad(branching)(X, np.zeros(3), lambda _: read(take(other)), list), [2, 0, 0])


def test_a_c_function_of_passive_numbers_still_works():
    close(ft.grad(branching)(X, np.zeros(3), lambda _: sqrt(4.0) == 2, list), [2, 0, 0])


def test_a_pointer_that_c_code_keeps():
    a = np.zeros(3)
    where = address(a)
    first = numba.cfunc("float64(CPointer(float64))")(lambda p: p[0]).address
    first = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64)(first)
    for c_function, read in (
        (numba.cfunc("float64()")(lambda: first(where) > 0).ctypes, lambda f: f()),
        (numba.cfunc("float64()")(lambda: first(where)).ctypes, lambda f: f() > 0),
    ):
        check_refused(read, lambda f=c_function: f, a)
    check_refused(numba.njit(lambda n: first(n) > 0), lambda: where, a)


def test_a_pointer_that_compiled_code_keeps_or_copies_through():
    a, out = np.zeros(3), np.zeros(3)
    where = ~address(a)  # which no search can know for an address
    source = ctypes.CFUNCTYPE(POINTER, ctypes.c_int64)(numba.cfunc("i8(i8)")(lambda n: ~n).address)
    check_refused(numba.njit(lambda _: source(where)[0] > 0), int, a)

    @numba.njit
    def fetch(target):
        target[0] = source(where)[0]

    check_refused(lambda _: fetch(out) or out[0] > 0, int, a)
    close(ft.grad(branching)(X, np.zeros(3), lambda _: fetch(out) or out[0] > 0, int), [2, 0, 0])

    @numba.cfunc("void(CPointer(float64))")
    def copy(target):
        target[0] = source(where)[0]

    check_refused(lambda f: f(out.ctypes.data_as(POINTER)) or out[0] > 0, lambda: copy.ctypes, a)
    cell = ctypes.c_double()
    check_refused(lambda f: f(ctypes.byref(cell)) or cell.value > 0, lambda: copy.ctypes, a)


EXTENSION = """
#include <Python.h>
static double *kept;
static PyObject *keep(PyObject *self, PyObject *n) { kept = PyLong_AsVoidPtr(n); Py_RETURN_NONE; }
static PyObject *positive(PyObject *self, PyObject *_) { return PyBool_FromLong(*kept > 0); }
static PyObject *first(PyObject *self, void *_) { return PyFloat_FromDouble(*kept); }
static PyMethodDef methods[] = {{"keep", keep, METH_O}, {"positive", positive, METH_NOARGS}, {0}};
static PyGetSetDef fields[] = {{"first", first}, {0}};
static PyType_Slot slots[] = {
    {Py_tp_methods, methods}, {Py_tp_getset, fields}, {Py_mp_subscript, positive}, {0}};
static PyType_Spec spec = {"keeper.Keeper", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "keeper", NULL, -1, methods};
PyMODINIT_FUNC PyInit_keeper(void) {
    PyObject *made = PyModule_Create(&module);
    PyModule_AddObject(made, "Keeper", PyType_FromSpec(&spec));
    return made;
}
"""


@pytest.mark.slow
def test_a_pointer_that_an_extension_module_keeps(tmp_path, monkeypatch):
    headers = sysconfig.get_path("include")
    if not shutil.which("cc") or not Path(headers, "Python.h").exists():
        pytest.skip("There is no C compiler, or no Python.h.")
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", "-xc", "-", "-o", tmp_path / "keeper.so"]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    keeper, a, other = importlib.import_module("keeper"), np.zeros(3), np.ones(3)
    for read in (
        lambda _: keeper.positive(),
        lambda held: held.positive(),
        lambda held: held.first > 0,
        lambda held: held[0],
    ):
        keeper.keep(address(a))
        check_refused(read, keeper.Keeper, a)
        keeper.keep(address(other))
        close(ft.grad(branching)(X, a, read, keeper.Keeper), [2, 0, 0])
        assert must_take_turns(call_of(read, ()), [keeper.Keeper(), keeper.Keeper()])


@pytest.mark.slow
def test_a_tensor_with_the_arrays_memory():
    torch, a = pytest.importorskip("torch"), np.zeros(3)
    for read in (lambda t: t[0] > 0, lambda t: t.sum().item() > 0, lambda t: torch.max(t) > 0):
        check_refused(read, lambda: torch.from_numpy(a), a)
        close(ft.grad(branching)(X, a, read, lambda: torch.ones(3)), [2, 0, 0])


def test_memory_of_compiled_code_cannot_be_borrowed():
    """Like the array of a Fortran module, this one neither owns its memory nor names an owner."""
    memory = np.zeros(3)
    same = ctypes.CFUNCTYPE(POINTER, ctypes.c_int64)(numba.cfunc("i8(i8)")(lambda n: n).address)
    a = numba.njit(lambda n: numba.carray(same(n), 3))(address(memory))
    assert a.base is None and np.shares_memory(a, memory)
    with pytest.raises(ft.LostDerivativeError, match="belongs to compiled code"):
        ft.grad(branching)(X, a, bool, list)


@contextmanager
def serving(answer):
    """Run a thread that puts `answer(question)` in one queue for each question in another."""
    questions, answers = queue.Queue(), queue.Queue()

    def serve():
        while (question := questions.get()) is not None:
            answers.put(answer(question))

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        questions.put([0.0])
        answers.get(timeout=60)
        yield lambda question: questions.put(question) or answers.get(timeout=60)
    finally:
        questions.put(None)
        thread.join()


def test_a_thread_that_was_running_before():
    a, holder = np.zeros(3), SimpleNamespace(a=np.zeros(3))
    with serving(lambda _: a[0] > 0) as ask:
        check_refused(ask, list, a)
    with serving(lambda question: question[0] > 0) as ask:
        check_refused(ask, lambda: a, a)
        close(ft.grad(branching)(X, np.zeros(3), ask, lambda: [1.0]), [2, 0, 0])
    with serving(lambda _: holder.a[0] > 0) as ask:
        check_refused(lambda _: setattr(holder, "a", a) or ask([]), list, a)


@pytest.mark.parametrize("by_pool", [False, True])
def test_a_thread_that_the_function_starts_before_the_store(by_pool):
    a, ready, seen, threads = np.zeros(3), threading.Event(), [], []

    def read():
        ready.wait(60)
        seen.append(a[0] > 0)

    def begin():
        ready.clear()
        if by_pool:
            return pool.submit(read).result
        threads.append(threading.Thread(target=read))
        threads[-1].start()
        return threads[-1].join

    with ThreadPoolExecutor(1) as pool:
        try:
            check_refused(lambda wait: ready.set() or wait() or seen[-1], begin, a)
        finally:
            ready.set()
            for thread in threads:
                thread.join()


def test_a_thread_that_can_also_reach_a_transform():
    a = np.zeros(3)
    with serving(lambda _: ft.grad(np.sin)(0.0) and a[0] > 0) as ask:
        check_refused(ask, list, a)


def test_a_thread_that_runs_only_a_librarys_code():
    a, questions, answers = np.zeros(3), queue.SimpleQueue(), queue.SimpleQueue()
    signs = map(np.greater, map(a.item, iter(questions.get, None)), itertools.repeat(0))
    thread = threading.Thread(target=list, args=(map(answers.put, signs),))
    thread.start()
    try:
        check_refused(lambda _: questions.put(0) or answers.get(timeout=60), list, a)
    finally:
        questions.put(None)
        thread.join()


def test_the_main_thread_while_another_takes_the_derivative():
    a, questions, answers = np.zeros(3), queue.Queue(), queue.Queue()

    def ask(_):
        questions.put(0)
        return answers.get(timeout=60)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(ft.grad(branching), X, a, ask, list)
        future.add_done_callback(questions.put)
        while questions.get(timeout=60) is not future:
            answers.put(a[0] > 0)
        assert isinstance(future.exception(), ft.LostDerivativeError)


def test_a_job_that_has_finished_is_no_obstacle():
    a = np.ones(3)
    with ThreadPoolExecutor(1) as pool:
        gradient = ft.grad(branching)(X, a, bool, lambda: pool.submit(lambda: a.sum()).result())
    close(gradient, [2, 0, 0])


def test_threads_that_take_gradients_may_reach_each_others_arrays():
    arrays, barrier, found = [np.zeros(3), np.zeros(3)], threading.Barrier(2, timeout=60), []

    def work(i):
        found.append(ft.grad(branching)(X, arrays[i], lambda _: barrier.wait() < 2, list))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    close(found, [[2, 0, 0]] * 2)
