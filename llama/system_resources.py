"""The cores and the memory that this process may use, within its cgroup and resource limits."""

import ctypes
import errno
import math
import mmap
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from cache.common.errors import UserError
from cache.common.units import format_size

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
M_ARENA_MAX = -8  # from malloc.h
ULIMIT_COMMANDS = {"RLIMIT_AS": "ulimit -v", "RLIMIT_DATA": "ulimit -d"}
#: Resource limits count mappings, resident or not. The JIT compiler, thread stacks and malloc arenas come after the
#: cache budget is chosen, and need this much.
RLIMIT_HEADROOM_BYTES = 512 << 20
#: No model fits below these, and importing torch or LLVM may fail.
MIN_RLIMIT_BYTES = {"RLIMIT_AS": 1280 << 20, "RLIMIT_DATA": 640 << 20}


def _read_cgroup_files(controller: str, *names: str) -> Iterator[list[str]]:
    """Yield the whitespace-separated fields of the files `names`, for each enclosing cgroup that has them all."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own_group = Path(path.lstrip("/"))
        for group in (own_group, *own_group.parents):
            files = [CGROUP_ROOT / controllers / group / name for name in names]
            if all(file.exists() for file in files):
                yield [field for file in files for field in file.read_text().split()]


def count_usable_cores() -> int:
    """Return the number of physical cores within the affinity mask and the CPU quota."""
    num_logical = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    num_cores = min(num_logical, psutil.cpu_count(logical=False) or num_logical)
    v2_quotas = _read_cgroup_files("cpu", "cpu.max")
    v1_quotas = _read_cgroup_files("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    for quota, period in (*v2_quotas, *v1_quotas):
        if quota not in ("max", "-1"):
            num_cores = min(num_cores, math.floor(int(quota) / int(period)))
    return max(1, num_cores)


def release_library_pages() -> None:
    """Drop the clean resident pages of shared libraries.

    Most of the code that torch and LLVM ran at start is never needed again, and the rest is paged back in on use.
    """
    if not psutil.LINUX:
        return
    for region in psutil.Process().memory_maps(grouped=False):
        if ".so" in region.path and region.perms in ("r-xp", "r--p") and not (region.anonymous or region.swap):
            start = ctypes.c_void_p(int(region.addr.partition("-")[0], 16))
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(region.size), mmap.MADV_DONTNEED)


def get_available_memory() -> int:
    """Return the bytes that this process may still allocate."""
    available = get_available_host_memory()
    usage = psutil.Process().memory_info()
    for name, limit in get_process_memory_limits().items():
        used = usage.vms if name == "RLIMIT_AS" else usage.data
        available = min(available, limit - used - RLIMIT_HEADROOM_BYTES)
    return max(0, available)


def get_available_host_memory() -> int:
    """Return the bytes that all processes of this machine or container may still allocate together."""
    available: int = psutil.virtual_memory().available
    for limit_file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        for limit, *stat_fields in _read_cgroup_files("memory", limit_file, "memory.stat"):
            if limit == "max":
                continue
            stat = dict(zip(stat_fields[::2], map(int, stat_fields[1::2]), strict=True))
            # The page cache is reclaimable, except for shared memory. In cgroup v1, only total_* include child groups.
            used = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("anon", "rss", "shmem"))
            available = min(available, int(limit) - used, stat.get("hierarchical_memory_limit", int(limit)) - used)
    return max(0, available)


def get_process_memory_limits() -> dict[str, int]:
    """Return the soft limits of `ulimit -v` (RLIMIT_AS) and `ulimit -d` (RLIMIT_DATA) that are set, in bytes."""
    names = ("RLIMIT_AS", "RLIMIT_DATA") if psutil.LINUX else ()
    limits = {name: resource.getrlimit(getattr(resource, name))[0] for name in names}
    return {name: limit for name, limit in limits.items() if limit != resource.RLIM_INFINITY}


def check_process_memory_limits() -> None:
    """Raise UserError if a resource limit is too low for the engine process, which inherits it, to start."""
    for name, limit in get_process_memory_limits().items():
        if limit < MIN_RLIMIT_BYTES[name]:
            raise UserError(
                f"out of memory: {name} ({ULIMIT_COMMANDS[name]}) is {format_size(limit)}, and the engine needs "
                f"{format_size(MIN_RLIMIT_BYTES[name])} plus the weights and the cache"
            )


def limit_malloc_arenas() -> None:
    """Under RLIMIT_AS, stop glibc from reserving 64 MiB of address space for each thread that allocates."""
    if "RLIMIT_AS" in get_process_memory_limits():
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def describe_process_memory_limits() -> str:
    """Return a suffix for an out-of-memory message, which is empty if no limit is set."""
    limits = get_process_memory_limits().items()
    return "".join(f"; {name} ({ULIMIT_COMMANDS[name]}) is {format_size(limit)}" for name, limit in limits)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. torch, safetensors, threading and dlopen say so only in the message."""
    messages = (os.strerror(errno.ENOMEM), "can't allocate memory", "can't start new thread", "failed to map segment")
    return isinstance(error, MemoryError) or any(message in str(error) for message in messages)
