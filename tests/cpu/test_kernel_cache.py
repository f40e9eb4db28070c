"""The kernel cache under corrupt files, write errors and concurrent processes."""

import errno
import logging
import os
import pwd
import resource
import subprocess
import sys
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
from numba.core import types

from llama.backends.cpu.codegen import compiler, kernel_cache


def triple_integer(value):
    return 3 * value


def load_kernel():
    """Compile or load `triple_integer`, and check its result. Returns whether it was a cache hit, and the messages."""
    handler = BufferingHandler(capacity=100)
    kernel_cache.logger.setLevel(logging.INFO)
    kernel_cache.logger.addHandler(handler)
    signature = types.int64(types.int64)
    try:
        kernel = compiler.compile_kernel(triple_integer, signature)
    finally:
        kernel_cache.logger.removeHandler(handler)
        kernel_cache.logger.setLevel(logging.NOTSET)
    del compiler._compiled[triple_integer, signature]
    assert kernel.ctypes(14) == 42
    return kernel.cache_hits == 1, [record.getMessage() for record in handler.buffer]


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: bytes(len(content)),
        lambda content: content[:1000] + bytes([content[1000] ^ 1]) + content[1001:],
    ],
    ids=["empty", "truncated", "zeroed", "bit flip"],
)
def test_corrupt_file_is_recompiled_and_replaced(cache_home, corrupt_content):
    load_kernel()
    (path,) = list_files(cache_home)
    path.write_bytes(corrupt_content(path.read_bytes()))
    assert load_kernel() == (False, ["Compiling the triple_integer kernel for this CPU (first start only)"])
    assert load_kernel() == (True, [])


def test_failed_write_is_logged_and_leaves_no_file(cache_home):
    """A file size limit fails the write part of the way through, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        _, messages = load_kernel()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.strerror(errno.EFBIG) in messages[-1]
    assert list_files(cache_home) == []


def test_kernel_compiles_when_cache_directory_cannot_be_created(cache_home):
    (cache_home / "stateserve").touch()
    assert "was not cached" in load_kernel()[1][-1]


def test_kernel_compiles_without_home_directory(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert "home directory" in load_kernel()[1][-1]


def test_read_only_cache_is_read(cache_home, monkeypatch):
    """Permissions don't restrict root, so the calls that write or that test for write access fail too."""
    load_kernel()
    for path in cache_home.rglob("*"):
        path.chmod(0o555)

    def raise_read_only(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
        for name in ("open", "mkdir", "replace"):
            patch.setattr(os, name, raise_read_only)
        assert load_kernel() == (True, [])


def test_concurrent_processes_write_one_valid_file(cache_home):
    command = [sys.executable, "-c", f"from {__name__} import load_kernel; load_kernel()"]
    processes = [subprocess.Popen(command, cwd=Path(__file__).parents[2]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(list_files(cache_home)) == 1
    assert load_kernel() == (True, [])
