"""Ctrl-C, which Python raises on entering any function, and after any call or round of a loop.

Work that puts the user's arrays right must not be cut short. So it is written to be repeatable, and
stands in a `try` whose handler repeats it. A `with` block would not do: `__exit__` is a function.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any


def despite_interrupts(clean_up: Callable[..., Any], *args: Any) -> None:
    """For a handler that will raise its own exception, so that further ones need not."""
    while True:
        with suppress(KeyboardInterrupt):
            clean_up(*args)
            return


def raise_interrupt_behind(error: BaseException | None) -> None:
    """Numba raises `SystemError` for a Ctrl-C that was pressed before it returns an array."""
    while isinstance(error, SystemError):
        error = error.__cause__
    if isinstance(error, KeyboardInterrupt):
        raise error from None
