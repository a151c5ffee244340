"""Reads and writes the files of the kernels' cache and of the twins' cache.

They hold pickles and machine code, so one is read only if no other user can have written it. Each
begins with a checksum of its key and its content, and appears by renaming, so that other processes
see all of it or none.
"""

import hashlib
import os
import stat
import tempfile
from importlib.resources.abc import Traversable
from pathlib import Path

from numba.misc.appdirs import user_cache_dir

_CHECKSUM_BYTES = 32


def user() -> int | None:
    """Return the id of the user who owns this process's new files, or None on Windows."""
    return os.geteuid() if hasattr(os, "geteuid") else None


def user_folder(name: str) -> Path:
    """Return the folder of this name in the user's cache."""
    folder = Path(user_cache_dir(name, appauthor=False))
    # The XDG specification says to ignore an empty or a relative XDG_CACHE_HOME.
    return folder if folder.is_absolute() else Path.home() / ".cache" / name


def source_digest(folder: Traversable) -> str:
    """Return a hash of all the Python files in a folder and below it."""
    digest = hashlib.sha256()
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith(".py") and entry.is_file():
            digest.update(entry.read_bytes())
        elif entry.name != "__pycache__" and entry.is_dir():
            digest.update(source_digest(entry).encode())
    return digest.hexdigest()


def read(path: Path, key: str) -> bytes | None:
    """Return what `write` stored with this key, or None unless the file is whole and private."""
    try:
        named = path.lstat()
        if not stat.S_ISREG(named.st_mode):  # a link could lead to any file of this user's
            return None
        with open(path, "rb") as file:
            opened = os.fstat(file.fileno())
            if not (os.path.samestat(named, opened) and _is_private(opened)):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return content if checksum == _checksum(key, content) else None


def write(path: Path, key: str, content: bytes) -> None:
    """Replace the file at `path` by one that only this user can write, whatever the umask."""
    descriptor, draft = tempfile.mkstemp(".draft", path.name[:16], path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(_checksum(key, content) + content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """Say whether only this user can write a file. On Windows, a file's status cannot tell."""
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return user() is None or (status.st_uid == user() and not is_shared)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
