"""Records a step as a list of kernels and their arguments, so that replaying it takes one call and no Python."""

import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numba
import torch
from numba.core import types
from torch import Tensor

from cache.common.math import ceil_div
from llama.backends.cpu.allocator import BumpAllocator, get_data_address
from llama.backends.cpu.codegen.compiler import compile_kernel
from llama.backends.cpu.codegen.pointers import Address, PointerType
from llama.backends.cpu.codegen.scratch import ScratchLayout
from llama.backends.cpu.codegen.simd import LANES
from llama.backends.cpu.kernels.batch_metadata import BATCH_PROTOTYPE, BatchMetadata, MatrixView
from llama.backends.cpu.thread_pool import (
    ExecutionPlan,
    KernelGroupArgs,
    ThreadPool,
    count_control_words,
    run_kernel_group,
    run_thread,
)

SCRATCH_ALIGNMENT_FLOATS = 1024  # threads don't share a memory page


class _BufferHandle:
    """A buffer is reused once no activations refer to its handle."""


@dataclass(frozen=True, kw_only=True)
class CpuActivations:
    values: Tensor  # float32 [max_num_rows, width]
    is_logit_rows: bool = False  # whether the rows are the batch's logit rows rather than its tokens
    has_stale_rows: bool = False  # whether only the tokens that have a logit row are valid
    handle: _BufferHandle | None = None

    def __getitem__(self, index: tuple[slice, slice]) -> Self:
        return replace(self, values=self.values[index])

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def view(self) -> MatrixView:
        return MatrixView(data=get_data_address(self.values), stride=self.values.stride(0))


class KernelGraph:
    """The kernel calls of a step, in order. It owns the weights and the workspace that their arguments point to."""

    def __init__(self, max_num_rows: int, num_threads: int) -> None:
        self.max_num_rows = max_num_rows
        self.num_threads = num_threads
        self.weights = BumpAllocator()
        self.workspace = BumpAllocator()
        self._arguments = BumpAllocator(huge_pages=False)
        self._operations: list[tuple[int, int]] = []
        self._scratch_floats = 0
        self._free_buffers: dict[int, list[Tensor]] = defaultdict(list)  # by row stride
        self._batch_words = self._arguments.allocate(len(BATCH_PROTOTYPE), torch.int64).numpy()

    def allocate_activations(self, width: int, is_logit_rows: bool = False) -> CpuActivations:
        # Kernels write whole panels. An odd number of cache lines keeps the rows out of each other's cache sets.
        stride = (2 * ceil_div(width, 2 * LANES) + 1) * LANES
        free_buffers = self._free_buffers[stride]
        if free_buffers:
            buffer = free_buffers.pop()
        else:
            buffer = self.workspace.allocate(self.max_num_rows * stride).view(self.max_num_rows, stride)
        handle = _BufferHandle()
        weakref.finalize(handle, free_buffers.append, buffer)
        return CpuActivations(values=buffer[:, :width], is_logit_rows=is_logit_rows, handle=handle)

    def add_kernel(
        self, kernel: Callable[..., int], args: tuple[Any, ...], scratch_layout: ScratchLayout | None = None
    ) -> None:
        """Compile `kernel` for the types of `args`, and append a call of it.

        `kernel(args_pointer, batch_pointer, task, scratch)` runs one of its independent tasks. Each thread first calls
        it with `task` = COUNT_TASKS, for which it returns their number. For batch invariance, every output must be
        summed in a fixed order, whichever rows share its step, tile or thread.

        `args` is a tuple of ints, floats, addresses and such tuples. `scratch` is the thread's own float32 buffer,
        which is uninitialized and at least as large as `scratch_layout`.
        """
        signature = types.int64(
            _get_pointer_type(args), _get_pointer_type(BATCH_PROTOTYPE), types.int64, PointerType("float32")
        )
        self._operations.append((compile_kernel(kernel, signature).address, self._store_record(args)))
        if scratch_layout:
            self._scratch_floats = max(self._scratch_floats, scratch_layout.num_floats)

    @contextmanager
    def group_kernels(self) -> Iterator[None]:
        """Make the kernels that are added in this context the tasks of one operation. They must be independent.

        Many small kernels then take one barrier, and each runs on one thread.
        """
        start = len(self._operations)
        yield
        operations = self._operations[start:]
        del self._operations[start:]
        address = self._arguments.copy_tensor(torch.tensor(operations), torch.int64)
        self.add_kernel(run_kernel_group, KernelGroupArgs(operations=address, num_operations=len(operations)))

    def create_thread_pool(self, memory: object) -> ThreadPool:
        """Return the threads that replay the graph. They keep it alive, and `memory`, which holds any other buffers."""
        scratch_stride = ceil_div(self._scratch_floats, SCRATCH_ALIGNMENT_FLOATS) * SCRATCH_ALIGNMENT_FLOATS
        plan = ExecutionPlan(
            operations=self._arguments.copy_tensor(torch.tensor(self._operations), torch.int64),
            num_operations=len(self._operations),
            batch=get_data_address(self._batch_words),
            control=get_data_address(self._arguments.allocate(count_control_words(self.num_threads), torch.int64)),
            num_threads=self.num_threads,
            scratch=get_data_address(self.workspace.allocate(self.num_threads * scratch_stride)),
            scratch_stride=scratch_stride,
        )
        entry_point = compile_kernel(run_thread, types.void(_get_pointer_type(plan), types.int64))
        return ThreadPool(entry_point.address, self._store_record(plan), self.num_threads, (self, memory))

    def set_batch(self, batch: BatchMetadata) -> None:
        """Set the input of the next replay. The caller keeps the arrays of `batch` alive."""
        self._batch_words[:] = batch

    def _store_record(self, record: tuple[Any, ...]) -> int:
        return self._arguments.copy_tensor(torch.tensor(list(_iter_words(record))), torch.int64).value


def _get_pointer_type(record: tuple[Any, ...]) -> Any:
    return types.CPointer(numba.typeof(record))


def _iter_words(value: Any) -> Iterator[int]:
    """Flatten `value` to one 64-bit word for each field, which is LLVM's layout of the same tuple."""
    if isinstance(value, tuple):
        for field in value:
            yield from _iter_words(field)
    elif isinstance(value, float):
        yield struct.unpack("q", struct.pack("d", value))[0]
    elif isinstance(value, Address):
        yield value.value
    else:
        yield value
