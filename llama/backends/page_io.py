"""Copies cache pages to and from host memory, for the cache's tiers."""

import mmap
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from cache.tiers.page_io import HostPageIO, PageIO

_CUDA_HOST_REGISTER_PORTABLE = 1


def create_page_io(cache_pages: Tensor) -> PageIO:
    """`cache_pages` is `Executor.cache_pages`."""
    return CudaPageIO(cache_pages) if cache_pages.is_cuda else HostPageIO(cache_pages.numpy())


class CudaPageIO:
    """Implements `PageIO` for a GPU. Copies use the steps' stream, which orders them, and don't block the host."""

    def __init__(self, cache_pages: Tensor) -> None:
        self.page_bytes = cache_pages.shape[1]
        self._cache_pages = cache_pages

    def allocate_host_pages(self, num_pages: int) -> np.ndarray:
        """The memory is pinned in place, since torch's pinned allocator would round its size up to a power of two."""
        memory = np.frombuffer(mmap.mmap(-1, num_pages * self.page_bytes, mmap.MAP_PRIVATE), np.uint8)
        runtime = torch.cuda.cudart()
        address = memory.ctypes.data
        with torch.cuda.device(self._cache_pages.device):
            torch.cuda.check_error(runtime.cudaHostRegister(address, memory.nbytes, _CUDA_HOST_REGISTER_PORTABLE))
        weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
        return memory.reshape(num_pages, self.page_bytes)

    def copy_to_host(self, pages: Sequence[int], buffer: np.ndarray, rows: Sequence[int]) -> None:
        for page, row in zip(pages, rows, strict=True):
            torch.from_numpy(buffer[row]).copy_(self._cache_pages[page], non_blocking=True)

    def copy_from_host(self, buffer: np.ndarray, rows: Sequence[int], pages: Sequence[int]) -> None:
        for page, row in zip(pages, rows, strict=True):
            self._cache_pages[page].copy_(torch.from_numpy(buffer[row]), non_blocking=True)

    def record_event(self) -> Callable[[], object]:
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._cache_pages.device))
        return event.synchronize
