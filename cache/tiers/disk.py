"""The disk tier. Its threads move blocks between a `DiskStore` and a bounded set of buffers in host memory."""

import logging
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from cache.layout import BlockLayout, CacheLayout
from cache.tiers.base import BlockKey, BlockRead, BlockUse, Tier
from cache.tiers.disk_store import DiskStore
from cache.tiers.page_io import PageIO

logger = logging.getLogger(__name__)

MAX_BUFFERED_BYTES = 64 << 20  # for reads, and as much for writes
MIN_BUFFERS = 4  # even if they exceed that
NUM_READ_THREADS = 4
ERROR_LOG_INTERVAL_SECONDS = 10
SPEED_SMOOTHING = 0.05  # the weight of the latest read in `seconds_per_byte`

T = TypeVar("T")


class _Buffer(NamedTuple):
    pages: np.ndarray
    wait_until_idle: Callable[[], object]  # waits for the last copy from the buffer


class _BufferPool:
    """Buffers of one block each. They are allocated on demand, and the most recently used one is reused first."""

    def __init__(self, page_io: PageIO) -> None:
        self._page_io = page_io
        self._free: defaultdict[int, list[_Buffer]] = defaultdict(list)  # by their numbers of pages
        self._num_reserved_pages = 0
        self._num_reserved_buffers = 0
        self._lock = threading.Lock()

    def try_reserve(self, num_pages: int) -> bool:
        with self._lock:
            num_bytes = (self._num_reserved_pages + num_pages) * self._page_io.page_bytes
            if num_bytes > MAX_BUFFERED_BYTES and self._num_reserved_buffers >= MIN_BUFFERS:
                return False
            self._num_reserved_pages += num_pages
            self._num_reserved_buffers += 1
            return True

    def take_reserved(self, num_pages: int) -> np.ndarray:
        with self._lock:
            buffer = self._free[num_pages].pop() if self._free[num_pages] else None
        if buffer is None:
            return self._page_io.allocate_host_pages(num_pages)
        buffer.wait_until_idle()
        return buffer.pages

    def release(self, num_pages: int, buffer: _Buffer | None) -> None:
        """End a reservation. `buffer` is None if none was taken."""
        with self._lock:
            self._num_reserved_pages -= num_pages
            self._num_reserved_buffers -= 1
            if buffer:
                self._free[num_pages].append(buffer)


class DiskTier(Tier):
    name = "disk"
    is_slow = True

    def __init__(self, store: DiskStore, layout: CacheLayout, page_io: PageIO, fingerprint: bytes) -> None:
        """`fingerprint` identifies everything other than the tokens that a block's bytes depend on."""
        self._store = store
        self._page_io = page_io
        self._key_prefixes = {
            block: fingerprint + index.to_bytes(4, "little") for index, block in enumerate(layout.blocks)
        }
        self._read_buffers = _BufferPool(page_io)
        self._write_buffers = _BufferPool(page_io)
        self._readers = self._create_executor(NUM_READ_THREADS)
        self._writer = self._create_executor(1)
        self._pending_writes: dict[BlockKey, Future[None]] = {}
        self._last_error_time = -math.inf
        self._submit(store.start, on_error=None)

    @property
    def budget_bytes(self) -> int:
        return self._store.budget_bytes

    @property
    def used_bytes(self) -> int:
        return self._store.used_bytes

    def contains(self, key: BlockKey) -> bool:
        return key in self._pending_writes or os.access(self._get_path(key), os.F_OK)

    def touch(self, uses: list[BlockUse]) -> Future[list[bool]]:
        def touch_files() -> list[bool]:
            return [self._store.touch(self._get_path(use.key), use.timestamp) for use in uses]

        return self._submit(touch_files, on_error=[False] * len(uses))

    def store(self, use: BlockUse, pages: Sequence[int]) -> bool:
        if not self._write_buffers.try_reserve(len(pages)):
            return False
        buffer = self._write_buffers.take_reserved(len(pages))
        self._page_io.copy_to_host(pages, buffer, range(len(pages)))
        wait_for_copy = self._page_io.record_event()

        def write_file() -> None:
            wait_for_copy()
            _clear_slack(use.key.layout, buffer)
            self._store.write(self._get_path(use.key), buffer, use.timestamp)

        def finish_write(future: Future[None]) -> None:
            self._pending_writes.pop(use.key, None)
            self._write_buffers.release(len(buffer), _Buffer(pages=buffer, wait_until_idle=wait_for_copy))

        future = self._submit(write_file, on_error=None)
        self._pending_writes[use.key] = future
        future.add_done_callback(finish_write)
        return True

    def start_read(self, key: BlockKey) -> BlockRead | None:
        if not self._read_buffers.try_reserve(key.layout.num_pages):
            return None
        read = _DiskRead(self._page_io, self._read_buffers, key.layout.num_pages)
        read.done = self._readers.submit(self._read_file, key, read)
        return read

    def discard(self, keys: list[BlockKey]) -> None:
        self._submit(lambda: self._store.delete(map(self._get_path, keys)), on_error=None)

    def clear(self, tenant: bytes) -> Future[bool]:
        def delete_files() -> bool:
            self._store.clear(tenant)
            return True

        return self._submit(delete_files, on_error=False)

    def flush(self) -> Future[None]:
        return self._writer.submit(lambda: None)

    def _create_executor(self, num_threads: int) -> Executor:
        return ThreadPoolExecutor(num_threads, "disk-cache")

    def _get_path(self, key: BlockKey) -> str:
        return self._store.get_path(key.tenant, self._key_prefixes[key.layout] + key.block_hash)

    def _read_file(self, key: BlockKey, read: "_DiskRead") -> None:
        if pending_write := self._pending_writes.get(key):
            pending_write.result()
        read.buffer = self._read_buffers.take_reserved(key.layout.num_pages)
        start_time = time.perf_counter()
        try:
            with suppress(FileNotFoundError):  # it was evicted after the lookup
                self._store.read(self._get_path(key), read.buffer)
                read.is_valid = True
        except OSError as error:
            self._log_error(error)
            return
        seconds_per_byte = (time.perf_counter() - start_time) / read.buffer.nbytes / NUM_READ_THREADS
        self.seconds_per_byte += SPEED_SMOOTHING * (seconds_per_byte - self.seconds_per_byte)

    def _submit(self, function: Callable[[], T], on_error: T) -> Future[T]:
        """Run `function` in the writer's thread. An I/O error is logged, and the result is then `on_error`."""

        def run_function() -> T:
            try:
                return function()
            except OSError as error:
                self._log_error(error)
                return on_error

        return self._writer.submit(run_function)

    def _log_error(self, error: OSError) -> None:
        if time.monotonic() - self._last_error_time >= ERROR_LOG_INTERVAL_SECONDS:
            self._last_error_time = time.monotonic()
            logger.warning("The disk cache failed, so the affected prefixes will be recomputed: %s", error)


class _DiskRead(BlockRead):
    def __init__(self, page_io: PageIO, buffers: _BufferPool, num_pages: int) -> None:
        self.buffer: np.ndarray | None = None
        self.is_valid = False
        self._page_io = page_io
        self._buffers = buffers
        self._num_pages = num_pages

    def copy_to(self, pages: Sequence[int]) -> bool:
        if self.buffer is not None and self.is_valid:
            self._page_io.copy_from_host(self.buffer, range(self._num_pages), pages)
        return self.is_valid

    def close(self) -> None:
        wait_for_copy = self._page_io.record_event()

        def release_buffer(future: Future[None]) -> None:
            buffer = None if self.buffer is None else _Buffer(pages=self.buffer, wait_until_idle=wait_for_copy)
            self._buffers.release(self._num_pages, buffer)

        self.done.cancel()
        self.done.add_done_callback(release_buffer)


def _clear_slack(layout: BlockLayout, pages: np.ndarray) -> None:
    """The end of a page that the block doesn't use may still hold another tenant's state."""
    for page, num_used_bytes in zip(pages, layout.used_bytes_by_page, strict=True):
        page[num_used_bytes:] = 0
