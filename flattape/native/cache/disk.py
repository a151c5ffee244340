"""Keeps machine code on disk, in a file for each key.

Whatever goes wrong here, the caller just compiles. The least recently used files go when the folder
is too large.
"""

import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.cloudpickle import cloudpickle
from numba.core import config, serialize

from flattape.errors import ArgumentError, describe
from flattape_kernels import cache_files

DEFAULT_BYTES = 256 << 20
_PREFIX = "flattape-"


def folder() -> Path:
    """Return the cache's folder: `FLATTAPE_CACHE_DIR`, or one in Numba's or the user's cache."""
    if chosen := os.environ.get("FLATTAPE_CACHE_DIR"):
        return Path(chosen).expanduser()
    if config.CACHE_DIR:
        return Path(config.CACHE_DIR, "flattape")
    return cache_files.user_folder("flattape")


def most_bytes() -> int:
    """Return the limit on the cache's size. A limit of 0 turns the cache off."""
    text = os.environ.get("FLATTAPE_CACHE_BYTES") or str(DEFAULT_BYTES)
    if not text.isdecimal():
        fix = "Set it to a whole number of bytes, or to 0 to turn the cache off."
        raise ArgumentError(describe(f"FLATTAPE_CACHE_BYTES cannot be {text!r}.", fix))
    return int(text)


def read(key: str | None, classes: Sequence[type]) -> Any:
    """Return the value that `write` stored under `key`, or None if there is no usable one."""
    if key is None or not most_bytes():
        return None
    try:
        path = folder() / (_PREFIX + key)
        if (payload := cache_files.read(path, key)) is None:
            return None
        identities, pickled = pickle.loads(payload)
        if not all(map(_stands_for, identities, classes)):
            return None
        with suppress(OSError):
            os.utime(path)
        return pickle.loads(pickled)
    except Exception:
        return None


def write(key: str | None, classes: Sequence[type], value: object) -> None:
    """Store `value` under `key`, if possible. `classes` are the user's that it may refer to."""
    if key is None or not (limit := most_bytes()):
        return
    with suppress(Exception):
        identities = [cloudpickle._get_or_create_tracker_id(cls) for cls in classes]
        payload = pickle.dumps((identities, serialize.dumps(value)))
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        cache_files.write(folder() / (_PREFIX + key), key, payload)
        _shrink_to(limit)


def _stands_for(identity: str, cls: type) -> bool:
    """Have the class pickled as `identity` come back as `cls`, and say whether it will.

    Numba pickles a script's classes by value, so they would otherwise come back as copies.
    """
    return cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.setdefault(identity, cls) is cls


def _shrink_to(limit: int) -> None:
    """Delete the least recently used files that do not fit in `limit` bytes."""
    files = []
    for path in folder().glob(_PREFIX + "*"):
        with suppress(OSError):  # another process may be doing the same
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        if size <= limit:
            limit -= size
        else:
            with suppress(OSError):
                path.unlink()
