"""Memory for the kernels. It is anonymously mapped, so a page becomes resident only when it is first written."""

import mmap
from contextlib import suppress

import numpy as np
import psutil
import torch
from torch import Tensor

from cache.common.math import ceil_div
from llama.backends.cpu.codegen.pointers import Address

PADDING_BYTES = 4096  # vector loads may read past the end of a buffer
REGION_BYTES = 64 << 20
ALIGNMENT_BYTES = 128


def map_memory(num_bytes: int, huge_pages: bool = True) -> Tensor:
    """Return zeroed uint8 [num_bytes]."""
    mapping = mmap.mmap(-1, num_bytes + PADDING_BYTES, flags=mmap.MAP_PRIVATE)
    if huge_pages and psutil.LINUX:
        with suppress(OSError):  # Linux may be built without transparent huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=torch.uint8)[:num_bytes]


def get_element_type(dtype: torch.dtype | np.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def get_data_address(data: Tensor | np.ndarray) -> Address:
    start = data.data_ptr() if isinstance(data, Tensor) else data.ctypes.data
    return Address(start, get_element_type(data.dtype))


class BumpAllocator:
    """Allocates consecutive addresses, so buffers that are read in order are adjacent. They live as long as it does."""

    def __init__(self, huge_pages: bool = True) -> None:
        self.num_bytes = 0
        self._huge_pages = huge_pages
        self._regions: list[Tensor] = []
        self._unallocated = torch.empty(0, dtype=torch.uint8)

    def allocate(self, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return `count` zeros."""
        num_bytes = ceil_div(count * dtype.itemsize, ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        if num_bytes > len(self._unallocated):
            self._unallocated = map_memory(max(num_bytes, REGION_BYTES), self._huge_pages)
            self._regions.append(self._unallocated)
        buffer = self._unallocated[:num_bytes]
        self._unallocated = self._unallocated[num_bytes:]
        self.num_bytes += num_bytes
        return buffer.view(dtype)[:count]

    def copy_tensor(self, values: Tensor | None, dtype: torch.dtype = torch.float32) -> Address:
        """Return the address of a contiguous copy of `values`, or a null address for None."""
        if values is None:
            return Address(0, get_element_type(dtype))
        return get_data_address(self.allocate(values.numel(), dtype).copy_(values.flatten()))
