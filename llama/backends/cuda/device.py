"""The back end's only interface to the CUDA runtime. Without a GPU, the tests substitute Triton's interpreter."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor
from triton.compiler.compiler import max_shared_mem

from cache.common.errors import UserError
from llama.backends.batch import BatchLimits
from llama.backends.cuda.kernel_cache import KernelCacheManager
from llama.system_resources import count_usable_cores

TileConfig = TypeVar("TileConfig")
#: Identifies one compilation of a kernel: its name, `num_warps`, `num_stages`, and compile-time arguments and dtypes.
VariantKey = tuple[Any, ...]


class SharedMemoryError(UserError):
    """A compiled kernel needs more shared memory than the device allows for one thread block."""


def iter_pipeline_sizes(num_stages: int, step_size: int, min_step_size: int) -> Iterator[tuple[int, int]]:
    """Yield (num_stages, step_size) for a pipelined loop: the given pair, then pairs that use less shared memory.

    `step_size`, the elements loaded per iteration, is halved only at two stages. Pipelining is disabled last.
    """
    yield num_stages, step_size
    while num_stages > 2:
        num_stages -= 1
        yield num_stages, step_size
    while step_size > min_step_size:
        step_size //= 2
        yield num_stages, step_size
    if num_stages > 1:
        yield 1, step_size


class CudaDevice:
    """The current GPU, which `llama.device.choose_device` has found to be supported."""

    limits = BatchLimits(
        max_num_batched_tokens=2048, max_num_logit_rows=576, max_prefill_tokens=2048, overlaps_steps=True
    )
    #: While `compile_kernels` traces the steps, launches are collected here instead of being run.
    _traced_launches: dict[VariantKey, Callable[..., Any]] | None = None

    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.torch_device)
        if triton.knobs.cache.manager_class is None:  # TRITON_CACHE_MANAGER takes precedence
            triton.knobs.cache.manager_class = KernelCacheManager
        self.num_sms: int = properties.multi_processor_count
        self.is_hopper_or_newer: bool = properties.major >= 9
        self.max_shared_bytes: int = max_shared_mem(self.torch_device.index)
        self._shared_bytes: dict[VariantKey, int] = {}  # of each compiled variant
        self._total_bytes: int = properties.total_memory
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream()

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, num_warps: int = 4, num_stages: int = 1) -> None:
        """Launch `kernel` with `args`, followed by its last argument, USE_PDL.

        Raises `SharedMemoryError`, and launches nothing, if `compile_kernels` found that this variant doesn't fit.
        """
        signature = (
            value if parameter.is_constexpr else getattr(value, "dtype", None)
            for value, parameter in zip(args, kernel.params, strict=False)
        )
        key = (kernel.__name__, num_warps, num_stages, *signature)
        if self._shared_bytes.get(key, 0) > self.max_shared_bytes:
            raise SharedMemoryError(
                f"for this model's shape, the kernel {kernel.__name__} needs {self._shared_bytes[key]:,} bytes of "
                f"shared memory, and the GPU's limit is {self.max_shared_bytes:,}; use --device cpu"
            )
        use_pdl = self.is_hopper_or_newer
        run_kernel = partial(
            kernel.run, *args, use_pdl, grid=grid, num_warps=num_warps, num_stages=num_stages, launch_pdl=use_pdl
        )
        if self._traced_launches is None:
            run_kernel(warmup=False)
        else:
            self._traced_launches.setdefault(key, run_kernel)

    def launch_first_fit(self, launch: Callable[[TileConfig], None], tile_configs: Iterable[TileConfig]) -> None:
        """Call `launch`, which launches one kernel, with the first of `tile_configs` that fits in shared memory."""
        *preferred, smallest = tile_configs
        for tile_config in preferred:
            with suppress(SharedMemoryError):
                return launch(tile_config)
        launch(smallest)

    def run_cublas_gemm(
        self, x: Tensor, weight: Tensor, out: Tensor, scale: float = 1, accumulate: bool = False
    ) -> None:
        """Write scale · x · weightᵀ to `out`, or add it to `out` if `accumulate` is set."""
        if self._traced_launches is None:
            torch.addmm(out, x, weight.T, out_dtype=out.dtype, beta=int(accumulate), alpha=scale, out=out)

    def run_cublas_bmm(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """Write x[:, h] · weight[h] to out[:, h] for each head h. x: [n, num_heads, in]; out: [n, num_heads, out]."""
        if self._traced_launches is None:
            torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))

    def compile_kernels(self, steps: Sequence[Callable[[], None]]) -> list[Any]:
        """Trace `steps` without running any kernel, and compile the kernels that they launch, in parallel.

        Only the compiler knows a kernel's shared memory, which varies with the target and the version of Triton. So
        this repeats, with `launch_first_fit` moving to smaller tiles, until all fit. Returns the kernels that will run.
        """
        while True:
            kernels = self._compile_variants(steps)
            self._shared_bytes |= {key: kernel.metadata.shared for key, kernel in kernels.items()}
            if all(self._shared_bytes[key] <= self.max_shared_bytes for key in kernels):
                return list(kernels.values())

    def _compile_variants(self, steps: Sequence[Callable[[], None]]) -> dict[VariantKey, Any]:
        launches: dict[VariantKey, Callable[..., Any]] = {}
        self._traced_launches = launches
        for run_step in steps:
            run_step()
        self._traced_launches = None
        with ThreadPoolExecutor(count_usable_cores()) as pool, triton.AsyncCompileMode(pool):
            kernels = {key: run_kernel(warmup=True) for key, run_kernel in launches.items()}
        return {
            key: kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel
            for key, kernel in kernels.items()
        }

    def capture_graphs(self, steps: Sequence[Callable[[], None]]) -> list[Callable[[], None]]:
        """Return a function that replays each step. The graphs share a memory pool, so pass the largest step first."""
        graphs = [torch.cuda.CUDAGraph() for _ in steps]
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capture_stream):
            steps[0]()  # cuBLAS initializes itself on first use, which can't be captured
            torch.cuda.empty_cache()
            for graph, run_step in zip(graphs, steps, strict=True):
                graph.capture_begin(self._graph_pool, capture_error_mode="relaxed")
                try:
                    run_step()
                finally:
                    graph.capture_end()
                graph.replay()  # the first replay uploads the graph, which takes time and memory
        torch.cuda.synchronize()
        return [graph.replay for graph in graphs]

    def allocate_pinned(self, num_words: int) -> Tensor:
        """Return uninitialized int32 host memory that kernels can read and write by its address."""
        return torch.empty(num_words, dtype=torch.int32, pin_memory=True)

    def record_event(self) -> Callable[[], None]:
        """Return a function that waits for everything that has been launched so far."""
        event = torch.cuda.Event()
        event.record()
        return event.synchronize

    def get_free_memory(self) -> int:
        """Release the allocator's unused blocks, and return the device's free bytes."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.torch_device)[0]

    def get_memory_stats(self) -> dict[str, int]:
        stats = torch.cuda.memory_stats_as_nested_dict(self.torch_device)
        used_bytes = {name: stats[f"{name}_bytes"]["all"]["current"] for name in ("allocated", "reserved")}
        return used_bytes | {"total": self._total_bytes}
