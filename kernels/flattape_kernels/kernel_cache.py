"""Adapts Numba's cache of compiled functions, so that it never changes what a kernel does."""

import pickle
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import llvmlite
import numba
import numpy as np
from numba.core import caching, serialize

from flattape_kernels import cache_files

# A kernel's machine code includes its callees' and their constants, from any of these files.
_SOURCES = cache_files.source_digest(files("flattape_kernels"))
_VERSIONS = [module.__version__ for module in (numba, llvmlite, np)]


class _Files:
    """Keeps one kernel's index, and a file of machine code for each key in it.

    Those are named by a hash of the key. Numba numbers them in turn, so two processes can take the
    same number for different argument types, and leave an index that points to the wrong code.
    """

    def __init__(self, folder: str, name: str, stamp: object) -> None:
        self._folder, self._stamp = Path(folder), repr((stamp, _SOURCES, _VERSIONS))
        self._name = f"{name}.{cache_files.user()}"  # users who share a folder share no file
        self._index_path = self._folder / f"{self._name}.nbi"

    def load(self, key: Hashable) -> object:
        name = self._index().get(key)
        return name and self._read(self._folder / name)

    def save(self, key: Hashable, data: object) -> None:
        name = f"{self._name}.{sha256(repr(key).encode()).hexdigest()[:16]}.nbc"
        self._write(self._folder / name, data)
        self._write(self._index_path, self._index() | {key: name})

    def flush(self) -> None:
        self._write(self._index_path, {})

    def _index(self) -> dict[Hashable, str]:
        index = self._read(self._index_path)
        return index if isinstance(index, dict) else {}

    def _read(self, path: Path) -> object:
        content = cache_files.read(path, self._stamp + path.name)
        return content and pickle.loads(content)

    def _write(self, path: Path, value: object) -> None:
        cache_files.write(path, self._stamp + path.name, serialize.dumps(value))


class _InUserFolder(caching.UserWideCacheLocator):
    """Numba's place for a read-only installation's files, but never below the working directory."""

    def get_cache_path(self) -> str:
        subpath = self.get_suitable_cache_subpath(self._py_file)
        return str(cache_files.user_folder("numba") / subpath)


class _Locating(caching.CompileResultCacheImpl):
    """Chooses a kernel's folder in Numba's order."""

    _locator_classes = tuple(
        _InUserFolder if locator is caching.UserWideCacheLocator else locator
        for locator in caching.CacheImpl._locator_classes
    )


class KernelCache(caching.FunctionCache):
    """A kernel's cache, which misses if a file is stale, damaged, or under another's control.

    Making one raises `RuntimeError` if there is no folder to write to.
    """

    _impl_class = _Locating

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, stamp)

    def _guard_against_spurious_io_errors(self) -> AbstractContextManager[None]:
        return suppress(OSError)  # such as a full disk
