"""Keeps Ctrl-C from cutting short the work that puts the user's arrays right.

Python raises it on entering any function, and after any call or round of a loop. So such work is
written to be repeatable, and stands in a `try` whose handler repeats it. A `with` statement would
not do: `__exit__` is a function.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVarTuple

Arguments = TypeVarTuple("Arguments")


def despite_interrupts(clean_up: Callable[[*Arguments], object], *args: *Arguments) -> None:
    """Call `clean_up` again and again, until it ends without a Ctrl-C.

    The interrupts are dropped, so call this from a handler that will raise its own exception.
    """
    while True:
        with suppress(KeyboardInterrupt):
            clean_up(*args)
            return


def raise_interrupt_behind(error: BaseException | None) -> None:
    """Raise the `KeyboardInterrupt` that `error` is or hides, if there is one.

    Numba raises `SystemError` for a Ctrl-C that was pressed before it returns an array.
    """
    while isinstance(error, SystemError):
        error = error.__cause__
    if isinstance(error, KeyboardInterrupt):
        raise error from None
