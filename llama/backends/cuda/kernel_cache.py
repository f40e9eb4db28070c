"""Triton's file cache, changed so that an empty file, a full disk or a read-only directory does not prevent a start."""

import functools
import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from triton.runtime.cache import FileCacheManager

logger = logging.getLogger(__name__)


@functools.cache
def _get_fallback_directory(reason: str) -> tempfile.TemporaryDirectory[str]:
    """Return a directory that is removed when the process exits. Logs once for each `reason`."""
    logger.warning("Cannot write to TRITON_CACHE_DIR (%s); the next start will compile the GPU kernels again", reason)
    return tempfile.TemporaryDirectory(prefix="stateserve-kernels-")


class KernelCacheManager(FileCacheManager):
    """An empty file is a cache miss. A file that cannot be written goes to a temporary directory."""

    def __init__(self, key: str, **options: Any) -> None:
        self._is_complete = True  # whether every file of this entry was written to the cache
        with suppress(OSError):  # the directory cannot be created, which `put` handles
            super().__init__(key, **options)

    def has_file(self, filename: str) -> bool:
        return super().has_file(filename) and os.path.getsize(self._make_path(filename)) > 0

    def get_group(self, filename: str) -> dict[str, str] | None:
        paths = super().get_group(filename)
        if paths and all(os.path.getsize(path) > 0 for path in paths.values()):
            return paths
        return None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        try:
            return super().put(data, filename, binary)
        except OSError as error:
            self._is_complete = False
            path = Path(_get_fallback_directory(error.strerror).name, self.key, filename)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data if isinstance(data, bytes) else str(data).encode())
            return str(path)

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        if self._is_complete:  # otherwise `group` has temporary paths
            super().put_group(filename, group)
