"""Runs a job in another process, and brings back its outcome in terms of the caller's classes."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flattape.transforms.parallel.shipping import Shipped, packed, unpacked

Report = tuple[str, int] | tuple[str]  # the arguments of a handler for `np.errstate`, or of a log


class WorkerError(Exception):
    """The traceback of an exception in another process. It carries that one's pickle back."""

    def __str__(self) -> str:
        return "\n" + self.args[0]


class _Reports(list[Report]):
    """Stands in for the caller's handler of floating-point errors, which stays in its process."""

    def __call__(self, kind: str, flags: int) -> None:
        self.append((kind, flags))

    def write(self, text: str) -> None:
        self.append((text,))


class Returned(NamedTuple):
    """The pickle of a job's result and of its reports."""

    pickled: bytes


def run_remotely(job: Callable[[], object], sent: Shipped[Any]) -> Returned:
    """Run a job on copies, of which `sent` came last. Raise a `WorkerError` if it fails."""
    reports = _Reports()
    try:
        with np.errstate(call=reports):
            result = job()
    except Exception as error:
        text = "".join(traceback.format_exception(error))
        try:
            pickled = packed((error, list(reports)), sent.carried)[0]
        except Exception:  # its traceback must do
            pickled = None
        failure = WorkerError(text, pickled)
    else:
        return Returned(packed((result, list(reports)), sent.carried)[0])
    raise failure  # out here it has no context, which a library might pickle in its own way


def brought_back(result: Callable[[], Any], sent: Shipped[Any]) -> Any:
    """Return or raise the outcome of a job, after giving its reports to the caller's handler."""
    try:
        found = result()
    except WorkerError as failure:
        if failure.args[1] is None:
            raise
        raise _opened(failure.args[1], sent) from failure
    return _opened(found.pickled, sent) if type(found) is Returned else found


def _opened(pickled: bytes, sent: Shipped[Any]) -> Any:
    (outcome, reports), _ = unpacked(pickled, sent.carried)
    handler: Any = np.geterrcall()
    for report in reports:
        (handler if len(report) == 2 else handler.write)(*report)
    return outcome
