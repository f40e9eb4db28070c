"""A work-stealing thread pool that replays a list of operations, each of which consists of independent tasks.

Task numbers increase across operations and steps. Each thread owns an equal range of an operation's tasks, which keeps
its reads sequential, and then steals from the other ranges. An operation ends when its tasks are done, whichever
threads ran them, so a thread that is asleep or descheduled delays only a task that it has claimed.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import types

from llama.backends.cpu.codegen import amx
from llama.backends.cpu.codegen.cpu_features import HOST
from llama.backends.cpu.codegen.pointers import (
    BYTE,
    I32,
    I64,
    Pointer,
    as_longs,
    define_intrinsic,
    emit_call,
    emit_pointer_cast,
    get_address,
    intrinsic,
    jit_function,
    jit_inline,
)
from llama.backends.cpu.kernels.batch_metadata import COUNT_TASKS

COUNTER_STRIDE = 16  # int64s in the pair of cache lines that processors fetch together
#: The counters in `ExecutionPlan.control`: the running step's first task number, or 0 between steps; the number of
#: completed tasks; and the next task number in each thread's range.
ACTIVE_STEP, NUM_COMPLETED, NEXT_TASKS = range(0, 3 * COUNTER_STRIDE, COUNTER_STRIDE)
SPINS_BEFORE_YIELDING = 200
SPINS_BEFORE_SLEEPING = 4000  # between steps, which takes 1 to 2 ms


class ExecutionPlan(NamedTuple):
    operations: Pointer  # [num_operations, 2]: the addresses of a kernel and of its arguments
    num_operations: int
    batch: Pointer
    control: Pointer
    num_threads: int
    scratch: Pointer  # [num_threads, scratch_stride]
    scratch_stride: int


def count_control_words(num_threads: int) -> int:
    return NEXT_TASKS + num_threads * COUNTER_STRIDE


@intrinsic
def _load_acquire(typing_context: Any, counter: Any) -> Any:
    def emit(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
        builder.fence("acquire")
        return builder.load_atomic(emit_pointer_cast(builder, counter, I64), "acquire", 8)

    return define_intrinsic(types.int64, (counter,), emit)


@intrinsic
def _add_atomically(typing_context: Any, counter: Any, amount: Any) -> Any:
    def emit(builder: ir.IRBuilder, counter: ir.Value, amount: ir.Value) -> None:
        builder.atomic_rmw("add", emit_pointer_cast(builder, counter, I64), amount, "acq_rel")

    return define_intrinsic(types.void, (counter, types.int64), emit)


@intrinsic
def _compare_and_swap(typing_context: Any, counter: Any, expected: Any, new: Any) -> Any:
    def emit(builder: ir.IRBuilder, counter: ir.Value, expected: ir.Value, new: ir.Value) -> ir.Value:
        result = builder.cmpxchg(emit_pointer_cast(builder, counter, I64), expected, new, "monotonic", "monotonic")
        return builder.extract_value(result, 1)

    return define_intrinsic(types.boolean, (counter, types.int64, types.int64), emit)


@intrinsic
def _pause_or_yield(typing_context: Any, num_spins: Any) -> Any:
    """After a short wait it yields, because the awaited thread may need this core."""

    def emit(builder: ir.IRBuilder, num_spins: ir.Value) -> None:
        should_yield = builder.icmp_signed(">", num_spins, I64(SPINS_BEFORE_YIELDING))
        with builder.if_else(should_yield) as (yield_branch, pause_branch):
            with yield_branch:
                emit_call(builder, "sched_yield", I32)
            with pause_branch:
                if HOST.has("sse2"):
                    emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return define_intrinsic(types.void, (types.int64,), emit)


@intrinsic
def _call_kernel(typing_context: Any, kernel: Any, args: Any, batch: Any, task: Any, scratch: Any) -> Any:
    def emit(builder: ir.IRBuilder, kernel: ir.Value, args: ir.Value, *other_arguments: ir.Value) -> ir.Value:
        pointer = BYTE.as_pointer()
        function = builder.inttoptr(kernel, ir.FunctionType(I64, [pointer, pointer, I64, pointer]).as_pointer())
        return builder.call(function, [builder.inttoptr(args, pointer), *other_arguments])

    return define_intrinsic(types.int64, (types.int64, types.int64, batch, types.int64, scratch), emit)


class KernelGroupArgs(NamedTuple):
    operations: Pointer  # as in `ExecutionPlan`
    num_operations: int


def run_kernel_group(args_pointer: Pointer, batch_pointer: Pointer, task: int, scratch: Pointer) -> int:
    """A kernel whose tasks are independent operations. Each runs all its own tasks on one thread."""
    group = args_pointer[0]
    if task == COUNT_TASKS:
        return int(group.num_operations)
    kernel = group.operations[2 * task]
    args = group.operations[2 * task + 1]
    batch = as_longs(get_address(batch_pointer))
    for inner_task in range(_call_kernel(kernel, args, batch, COUNT_TASKS, scratch)):
        _call_kernel(kernel, args, batch, inner_task, scratch)
    return 0


@jit_inline
def _claim_task(next_task: Pointer, start: int, stop: int) -> int:
    """Return an unclaimed task number in [start, stop), or −1 if there is none."""
    while True:
        observed = _load_acquire(next_task)
        task = max(observed, start)
        if task >= stop:
            return -1
        if _compare_and_swap(next_task, observed, task + 1):
            return int(task)


@jit_function
def _run_tasks(plan: ExecutionPlan, thread_index: int, step: int) -> None:
    """Run tasks until the step whose first task number is `step` has ended."""
    control = plan.control
    num_threads = plan.num_threads
    scratch = plan.scratch + thread_index * plan.scratch_stride
    first_task = step
    for index in range(plan.num_operations):
        kernel = plan.operations[2 * index]
        args = plan.operations[2 * index + 1]
        num_tasks = _call_kernel(kernel, args, plan.batch, COUNT_TASKS, scratch)
        if _load_acquire(control + ACTIVE_STEP) != step:
            return  # the step ended without this thread, and `num_tasks` may be another step's
        for offset in range(num_threads):
            owner = (thread_index + offset) % num_threads
            start = first_task + (num_tasks * owner + num_threads - 1) // num_threads
            stop = first_task + (num_tasks * (owner + 1) + num_threads - 1) // num_threads
            num_completed = 0
            while True:
                task = _claim_task(control + NEXT_TASKS + owner * COUNTER_STRIDE, start, stop)
                if task < 0:
                    break
                _call_kernel(kernel, args, plan.batch, task - first_task, scratch)
                num_completed += 1
            if num_completed:
                _add_atomically(control + NUM_COMPLETED, num_completed)
            if _load_acquire(control + NUM_COMPLETED) >= first_task + num_tasks:
                break
        first_task += num_tasks
        num_spins = 0
        while _load_acquire(control + NUM_COMPLETED) < first_task:
            num_spins += 1
            _pause_or_yield(num_spins)


def run_thread(plan_pointer: Pointer, thread_index: int) -> None:
    """Thread 0 starts one step and runs it to its end. The others join steps until they have been idle for too long."""
    control = plan_pointer[0].control
    amx.configure_tiles()
    if thread_index == 0:
        _add_atomically(control + NUM_COMPLETED, 1)  # so that every step's number is unique and nonzero
        step = _load_acquire(control + NUM_COMPLETED)
        _add_atomically(control + ACTIVE_STEP, step)
        _run_tasks(plan_pointer[0], thread_index, step)
        _add_atomically(control + ACTIVE_STEP, -step)
    else:
        previous_step = 0
        num_spins = 0
        while num_spins < SPINS_BEFORE_SLEEPING:
            step = _load_acquire(control + ACTIVE_STEP)
            num_spins += 1
            if step and step != previous_step:
                _run_tasks(plan_pointer[0], thread_index, step)
                previous_step = step
                num_spins = 0
            _pause_or_yield(num_spins)
    amx.release_tiles()


class ThreadPool:
    def __init__(self, entry_point: int, plan_address: int, num_threads: int, memory: object) -> None:
        """`entry_point` is the compiled `run_thread`. `memory` holds the plan's buffers, to outlive the threads."""
        function_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self._run_thread: Callable[[int, int], None] = function_type(entry_point)
        self._plan_address = plan_address
        self._memory = memory
        self._is_running = False
        self._is_shut_down = False
        self._wake_events = [threading.Event() for _ in range(1, num_threads)]
        self._workers = [
            threading.Thread(target=self._run_worker_loop, args=(thread_index, event), daemon=True)
            for thread_index, event in enumerate(self._wake_events, 1)
        ]
        for worker in self._workers:
            worker.start()

    def run(self) -> None:
        """Run one step, with the calling thread as thread 0."""
        self._is_running = True
        self._wake_workers()
        self._run_thread(self._plan_address, 0)
        self._is_running = False

    def shutdown(self) -> None:
        self._is_shut_down = True
        self._wake_workers()
        for worker in self._workers:  # a worker that freed tensors during interpreter shutdown would abort the process
            if worker is not threading.current_thread():
                worker.join()

    def _wake_workers(self) -> None:
        for event in self._wake_events:
            if not event.is_set():
                event.set()

    def _run_worker_loop(self, thread_index: int, wake_event: threading.Event) -> None:
        while True:
            wake_event.clear()
            if not (self._is_running or self._is_shut_down):
                wake_event.wait()
            if self._is_shut_down:
                return
            self._run_thread(self._plan_address, thread_index)
