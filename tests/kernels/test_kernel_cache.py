"""The kernels' cache on disk changes how long a call takes, and nothing else."""

import os
import sys
import tempfile

import numba
import pytest

from flattape_kernels import cache_files, kernel_cache
from flattape_kernels.cpu import kernel

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX owners and modes")


def double(x):
    return 2.0 * x


def is_loaded():
    """Whether a new kernel, as a later process would make it, comes from the cache."""
    compiled = kernel(double)
    assert compiled(1.5) == 3.0
    return bool(compiled.stats.cache_hits)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert not is_loaded()
    return tmp_path


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def link_to_a_copy(path):
    path.symlink_to(path.rename(path.with_suffix(".moved")))


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 1, -1)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize(
    "spoil",
    [
        os.unlink,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        flip_a_bit,
        pytest.param(lambda path: path.chmod(0o620), marks=posix_only),
        pytest.param(lambda path: path.chmod(0o602), marks=posix_only),
        pytest.param(link_to_a_copy, marks=posix_only),
        pytest.param(give_away, marks=posix_only),
    ],
)
def test_a_file_that_is_damaged_or_not_private_is_written_again(folder, pattern, spoil):
    (path,) = folder.rglob(pattern)
    spoil(path)
    assert [is_loaded(), is_loaded()] == [False, True]


def test_machine_code_from_other_sources_is_not_loaded(folder, monkeypatch):
    """Not even if a process of the old release writes it after the new one's index."""
    (path,) = folder.rglob("*.nbc")
    old = path.read_bytes()
    monkeypatch.setattr(kernel_cache, "_SOURCES", "upgraded")
    assert [is_loaded(), is_loaded()] == [False, True]
    path.write_bytes(old)
    assert not is_loaded()


def test_the_digest_covers_every_source_and_nothing_else(tmp_path):
    deep = tmp_path / "cpu" / "replay"
    deep.mkdir(parents=True)
    (deep / "callee.py").write_text("ONE = 1")
    before = cache_files.source_digest(tmp_path)
    (deep / "__pycache__").mkdir()
    (deep / "__pycache__" / "callee.nbi").touch()
    assert cache_files.source_digest(tmp_path) == before
    (deep / "callee.py").write_text("ONE = 2")
    assert cache_files.source_digest(tmp_path) != before


@posix_only
def test_a_generous_umask_does_not_turn_the_cache_off(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "new"))
    before = os.umask(0o002)
    try:
        assert [is_loaded(), is_loaded()] == [False, True]
    finally:
        os.umask(before)


@posix_only
def test_users_of_one_folder_leave_each_others_files_alone(folder, monkeypatch):
    other = os.geteuid() + 1
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: other)
        assert not is_loaded()
    assert is_loaded() and len(list(folder.rglob("*.nbc"))) == 2


def test_a_system_without_owners_has_a_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.delattr(os, "geteuid", raising=False)
    assert not is_loaded()
    for path in tmp_path.rglob("*.nb?"):
        path.chmod(0o666)  # as Windows reports them
    assert is_loaded()


def test_a_full_disk_costs_only_the_cache(tmp_path, monkeypatch):
    def full(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "replace", full)
    assert [is_loaded(), is_loaded()] == [False, False]
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs the XDG folders")
@pytest.mark.parametrize("value", ["", "relative"])
def test_a_read_only_installation_ignores_an_invalid_xdg_cache_home(tmp_path, monkeypatch, value):
    def only_at_home(dir, make=tempfile.TemporaryFile):
        if "__pycache__" in dir:
            raise PermissionError
        return make(dir=dir)

    monkeypatch.setattr(tempfile, "TemporaryFile", only_at_home)  # modes mean nothing to root
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    monkeypatch.chdir(tmp_path)
    assert [is_loaded(), is_loaded()] == [False, True]
    assert os.listdir(tmp_path) == ["home"]
    assert os.listdir(tmp_path / "home" / ".cache") == ["numba"]
