"""Keeps borrowed arrays from other threads, whose code is not lifted and would read NaNs in them.

The other threads' work is searched when an array is borrowed, and again whenever lifted code
starts, signals or waits for a thread. The main thread, which hands out everyone's data, and work
that can reach a transform count only when lifted code waits, and could hear what they have read.
"""

import sys
import threading
from functools import partial
from itertools import product
from traceback import walk_stack
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, NoReturn
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from flattape.eager.values.borrowed import loans, root_of
from flattape.errors import LostDerivativeError, describe
from flattape.introspect.search import check_nothing_hidden, globals_read, holds_handles, reachable
from flattape.lifting.bytecode.tables import Arguments, Callee
from flattape.lifting.hooks.calls import BY_MODULE
from flattape.lifting.hooks.foreign import handle_checked
from flattape.lifting.hooks.views import is_plain_array
from flattape.lifting.substitutes.for_containers import for_holder_in_python
from flattape.origins import Origin, is_ours, module_of_frame, origin_of_module
from flattape.tape.recording import Recording, refused, running

if TYPE_CHECKING:
    from concurrent.futures import Future

__tracebackhide__ = True

# What lifted code has set going, and which may have no frame yet.
_started: WeakSet[threading.Thread] = WeakSet()
_submitted: "dict[Future[object], object]" = {}  # each with its function and arguments
_HANDED = 30  # objects of a library's job: further on, a notebook's threads reach every variable
_RUNNING = {("threading", "run"), ("concurrent.futures.thread", "run")}
_JOINING = {
    ("threading", "join"),
    *product(["concurrent.futures._base"], ["result", "exception", "wait", "as_completed"]),
    ("multiprocessing.pool", "wait"),
}
# The ways to wait for an answer. A barrier is left out: threads meet there between gradients.
_WAITING = {"Queue.get", "SimpleQueue.get", "Thread.join", "Future.result", "Semaphore.acquire"}
_WAITING |= {"Event.wait", "Condition.wait", "Condition.wait_for", "Queue.join", "wait"}


class _LastSearch(threading.local):
    """The arrays that other threads could reach, by id, and the recording for which that holds."""

    serial: int | None = None
    arrays: WeakValueDictionary[int, np.ndarray]


_last = _LastSearch()


def _held_by(top: FrameType) -> list[object]:
    """Return the variables on a stack, unless it waits for other threads or runs a transform.

    Lifted code raises if it touches another thread's loan.
    """
    found: list[object] = []
    for frame, _ in walk_stack(top):
        if is_ours(module := module_of_frame(frame)):
            return []
        if origin_of_module(module) is Origin.USER:
            found += [*frame.f_locals.values(), *globals_read(frame.f_code, frame.f_globals)]
        elif (module, frame.f_code.co_name) in _JOINING and not found:
            return []
        elif (module, frame.f_code.co_name) in _RUNNING:  # its job may be all a library's code
            job = frame.f_locals.get("self")
            given = [getattr(job, name, None) for name in ("_args", "_kwargs", "args", "kwargs")]
            found += filter(is_plain_array, reachable(given, _HANDED))
    return found


def _other_work(with_main: bool = False) -> list[object]:
    """Return what each thread and waiting job holds."""
    if threading.active_count() == 1:
        return []
    skipped = threading.get_ident(), None if with_main else threading.main_thread().ident
    frames = sys._current_frames()
    for ident in skipped:
        frames.pop(ident, None)  # type: ignore[arg-type]  # this frame would make a cycle
    work: list[object] = [held for held in map(_held_by, frames.values()) if held]
    work += [x for x in threading.enumerate() if x in _started and x.ident != skipped[0]]
    return work + [job for future, job in _submitted.copy().items() if not future.done()]


def within_other_threads() -> set[int]:
    """Return the ids of the objects that the other threads' work can reach, a short way."""
    return {id(item) for job in _other_work() for item in reachable([job], _HANDED)}


def _is_transform(item: object) -> bool:
    owner = item if type(item) in (FunctionType, type) else type(item)
    return str(owner.__module__).startswith("flattape.transforms")


def _arrays_within(work: list[object], with_transforms: bool = False) -> list[np.ndarray]:
    """Return the arrays that own the memory within reach of this work."""
    found: list[np.ndarray] = []
    for job in work:
        arrays = []
        for item in reachable([job]):
            if _is_transform(item) and not with_transforms:
                break
            if is_plain_array(item):
                arrays.append(root_of(item)[0])
        else:
            found += arrays
    return found


def check_new_loan(array: np.ndarray, recording: Recording) -> None:
    """Raise if another thread can reach an array that `recording` has just borrowed."""
    if threading.active_count() == 1:
        return
    if _last.serial != (serial := recording.levels()[-1].serial):
        _last.arrays = WeakValueDictionary({id(x): x for x in _arrays_within(_other_work())})
        _last.serial = serial
    if id(array) in _last.arrays:
        _fail()


def _fail() -> NoReturn:
    cause = "Another thread can read a plain array that holds traced values, and would see NaNs."
    fix = (
        "Store them in an array that no other thread has, and hand that thread a copy from "
        "stop_gradient(array). To share out traced work, use parallel_sum."
    )
    raise refused(LostDerivativeError(describe(cause, fix)))


def _meet_other_threads(name: str) -> bool:
    """Raise if other threads can reach handles now, and say whether they run the user's code."""
    _last.serial = None  # they may be given more
    is_waiting = name in _WAITING
    work = _other_work(is_waiting) if loans and running.get() else []
    if any(map(holds_handles, _arrays_within(work, is_waiting))):
        _fail()
    return bool(work)


def _start(function: Callee, thread: threading.Thread, /) -> None:
    handle_checked(function, (thread,))(thread)
    _started.add(thread)


def _submit(function: Callee, /, *args: object, **kwargs: object) -> "Future[object]":
    future = handle_checked(function, (*args, *kwargs.values()))(*args, **kwargs)
    _submitted[future] = args[1:], kwargs
    future.add_done_callback(_submitted.pop)
    return future


_QUESTIONS = "is_set", "is_alive", "current_thread", "main_thread", "done", "running"
_HANDING_OUT: dict[str, Callee] = {"Thread.start": _start, "ThreadPoolExecutor.submit": _submit}


def _for_threading(function: FunctionType, args: Arguments) -> Callee | None:
    if function.__name__ not in _QUESTIONS:
        _meet_other_threads(function.__qualname__)
    substitute = _HANDING_OUT.get(function.__qualname__)
    return substitute and partial(substitute, function)


def _for_queue(function: FunctionType, args: Arguments) -> Callee | None:
    """Treat a queue as any other container, but check new items if another thread may take them."""
    if _meet_other_threads(function.__qualname__):
        check_nothing_hidden(function, args[1:])
    return for_holder_in_python(function, args)


def for_simple_queue(method: Callee, args: Arguments) -> Callee:
    """Choose for a method of a `SimpleQueue`, which never looks inside its items."""
    if _meet_other_threads(method.__qualname__):
        check_nothing_hidden(method, args)
    return method


_MODULES = "threading concurrent.futures._base concurrent.futures.thread multiprocessing.pool"
BY_MODULE.enter(_MODULES.split(), _for_threading)
BY_MODULE["queue"] = _for_queue
