"""Lets dispatch and the rules tell `debug_nans` which of the user's calls they are running."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import NamedTuple

nan_checkers: set[int] = set()  # the tags of the live recordings that listen, in any thread
_UNHEARD = nullcontext()


class Announcement(NamedTuple):
    """A running call, described as the user knows it."""

    callee: object  # its name, or a key of the table of rules
    arguments: Sequence[object]


announcements: dict[FrameType, Announcement] = {}  # by the frame that is running the call


class _Announcing:
    """Keeps an announcement for as long as its `with` statement runs."""

    def __init__(self, frame: FrameType, announcement: Announcement) -> None:
        self._frame, self._announcement = frame, announcement

    def __enter__(self) -> None:
        announcements[self._frame] = self._announcement

    def __exit__(self, *error: object) -> None:
        del announcements[self._frame]


def announcing(callee: object, arguments: Sequence[object]) -> AbstractContextManager[None]:
    """Return a context in which a NaN is blamed on this call, unless a row of it is to blame."""
    if not nan_checkers:
        return _UNHEARD
    return _Announcing(sys._getframe(1), Announcement(callee, arguments))
