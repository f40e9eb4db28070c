"""Triton compiles a kernel with a damaged, full or read-only cache."""

import errno
import os

import pytest

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget

from llama.backends.cuda.kernel_cache import KernelCacheManager

TRITON_IR = "module { tt.func public @empty_kernel() { tt.return } }"


@pytest.fixture
def compile_kernel(tmp_path, monkeypatch):
    """A function that compiles with the cache `tmp_path / "cache"`. It returns whether the cache was hit."""
    source = tmp_path / "empty_kernel.ttir"
    source.write_text(TRITON_IR)
    events = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))

    def compile_source():
        with triton.knobs.cache.scope(), triton.knobs.compilation.scope():
            triton.knobs.cache.manager_class = KernelCacheManager
            triton.knobs.compilation.listener = lambda **event: events.append(event)
            binary = triton.compile(str(source), GPUTarget("cuda", 80, 32)).asm["cubin"]
        assert binary.startswith(b"\x7fELF")
        return events.pop()["cache_hit"]

    return compile_source


def fail_cache_writes(monkeypatch, error_number):
    def raise_error(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("triton.runtime.cache.FileCacheManager.put", raise_error)


@pytest.mark.parametrize("pattern", ["*.cubin", "[!_]*.json", "__grp__*"])
def test_empty_file_is_recompiled_once(compile_kernel, tmp_path, pattern):
    compile_kernel()
    (path,) = (tmp_path / "cache").rglob(pattern)
    path.write_bytes(b"")
    assert [compile_kernel(), compile_kernel()] == [False, True]


def test_kernel_compiles_when_the_disk_is_full(compile_kernel, monkeypatch, caplog):
    fail_cache_writes(monkeypatch, errno.ENOSPC)
    assert [compile_kernel(), compile_kernel()] == [False, False]
    assert caplog.text.count(os.strerror(errno.ENOSPC)) == 1


def test_kernel_compiles_when_the_directory_cannot_be_created(compile_kernel, tmp_path):
    (tmp_path / "cache").touch()
    assert not compile_kernel()


def test_read_only_cache_is_read(compile_kernel, monkeypatch):
    compile_kernel()
    fail_cache_writes(monkeypatch, errno.EROFS)
    assert compile_kernel()
