"""Measures prefill attention in three forms: naive with all scores in memory, tiled, and tiled within a window."""

import ctypes
import gc
import platform
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cache.common.units import format_size
from llama.backends.reference.functional import compute_attention_output, compute_attention_scores
from llama.config import AttentionConfig
from llama.device import get_free_device_memory
from llama.options import ModelOptions
from server.tools.reporting import plots
from server.tools.reporting.tables import create_console, format_number
from server.tools.study.harness import SingleOpModel, create_attention_model
from server.tools.study.result import Column, StudyResult

DEFAULT_LENGTHS = [128, 256, 512, 1024, 2048, 4096, 8192]
NUM_HEADS = 4
HEAD_DIM = 64
CONFIG = AttentionConfig(
    num_heads=NUM_HEADS, num_kv_heads=NUM_HEADS, head_dim=HEAD_DIM, scale=HEAD_DIM**-0.5, rope=None
)
METHOD_COLORS = {"naive": plots.RED, "tiled": plots.BLUE, "window": plots.ORANGE}
MAX_SCORE_COPIES = 4  # an upper bound on the score matrices that naive attention holds at once
TIMING_SECONDS = 0.3
MAX_REPEATS = 20


def study_attention(options: ModelOptions, lengths: Sequence[int] | None) -> StudyResult:
    lengths = lengths or DEFAULT_LENGTHS
    # A back end's threads free its memory asynchronously, which would hide the growth in a later measurement.
    retained_models: list[SingleOpModel] = []
    with create_console(stderr=True).status("Measuring"):
        _measure_methods(min(lengths), options, retained_models)  # a warm-up: loading kernels takes memory too
        rows = [_measure_methods(length, options, retained_models) for length in lengths]
    is_gpu = rows[0]["device"] == "cuda"
    device_name = torch.cuda.get_device_name() if is_gpu else "the CPU"
    title = f"Causal attention on {device_name}: {NUM_HEADS} heads of {HEAD_DIM}, a window of {options.window}"
    columns = {"tokens": Column("Tokens", "{:,}".format)}
    for method in METHOD_COLORS:
        columns[f"{method}_seconds"] = Column(f"{method.capitalize()}\nms", partial(format_number, scale=1000))
    for method in METHOD_COLORS:
        columns[f"{method}_bytes"] = Column(f"{method.capitalize()}\npeak", format_size)
    columns["largest_difference"] = Column("Naive − tiled\nmax", "{:.1e}".format)
    return StudyResult(
        title=title,
        rows=rows,
        columns=columns,
        note="Naive is plain torch in float32. Tiled and window are the server's kernel, run by its engine, and their "
        f"peaks include the cache and the workspace.\nA time is the best of up to {MAX_REPEATS} runs. A peak is "
        f"the growth of {'the memory allocated on the GPU' if is_gpu else 'the resident size (Linux only)'}. "
        "Naive is skipped where its scores would not fit.",
        figure=_plot_results(rows, title),
    )


def _measure_methods(length: int, options: ModelOptions, retained_models: list[SingleOpModel]) -> dict[str, Any]:
    # Values rounded to bfloat16 are exact in float16 too, so the cache adds no rounding error to the difference.
    qkv = torch.randn(length, 3 * NUM_HEADS * HEAD_DIM, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    row: dict[str, Any] = {"tokens": length}
    models = {}
    for method, strategy in (("window", "window"), ("tiled", "auto")):
        model = create_attention_model(CONFIG, qkv, replace(options, cache=strategy))
        models[method] = model
        row[f"{method}_bytes"] = _measure_peak_bytes(model.device, model.allocate_memory, model.prefill)
        row[f"{method}_seconds"] = _measure_best_seconds(model.prefill)
    retained_models.extend(models.values())
    device = models["tiled"].device
    row |= {"device": device.type, "naive_bytes": None, "naive_seconds": None, "largest_difference": None}

    if MAX_SCORE_COPIES * NUM_HEADS * length**2 * qkv.element_size() < get_free_device_memory(device):
        attend = partial(_compute_naive_attention, qkv.to(device))
        row["naive_bytes"] = _measure_peak_bytes(device, attend)
        row["naive_seconds"] = _measure_best_seconds(lambda: attend()[-1, -1].item())  # item() synchronizes a GPU
        row["largest_difference"] = (attend().cpu() - models["tiled"].compute_outputs()).abs().max().item()
    return row


def _compute_naive_attention(qkv: Tensor) -> Tensor:
    q, k, v = qkv.unflatten(1, (3, NUM_HEADS, HEAD_DIM)).unbind(1)
    is_visible = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).tril_()
    return compute_attention_output(compute_attention_scores(q * CONFIG.scale, k), is_visible, v)


def _measure_best_seconds(function: Callable[[], object]) -> float:
    durations: list[float] = []
    while sum(durations) < TIMING_SECONDS and len(durations) < MAX_REPEATS:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def _measure_peak_bytes(device: torch.device, *functions: Callable[[], object]) -> int | None:
    """Call `functions` in order, and return the peak growth in memory, or None if the platform can't measure it."""
    gc.collect()
    read_peak_bytes: Callable[[], int]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        read_peak_bytes = torch.cuda.max_memory_allocated
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # otherwise freed pages would be reused without growing the resident size
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark to the current resident size
        read_peak_bytes = _read_peak_resident_bytes
    else:
        for function in functions:
            function()
        return None
    initial_bytes = read_peak_bytes()
    for function in functions:
        function()
    return max(0, read_peak_bytes() - initial_bytes)


def _read_peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def _plot_results(rows: list[dict[str, Any]], title: str) -> Figure:
    figure, (time_axes, memory_axes) = plots.create_panels(2, title=title)
    for axes, unit, scale in ((time_axes, "seconds", 1000), (memory_axes, "bytes", 1)):
        for method, color in METHOD_COLORS.items():
            points = [(row["tokens"], scale * row[f"{method}_{unit}"]) for row in rows if row[f"{method}_{unit}"]]
            if not points:
                continue
            lengths, values = zip(*points, strict=True)
            axes.plot(lengths, values, "o-", color=color, label=method.capitalize())
            if method == "naive":
                quadratic = [values[-1] * (length / lengths[-1]) ** 2 for length in lengths]
                axes.plot(lengths, quadratic, "--", color=plots.MUTED, linewidth=1, label="n²")
        plots.set_log2_x_axis(axes, [row["tokens"] for row in rows], "Tokens")
    time_axes.set_title("Time")
    time_axes.legend()
    plots.set_log_y_axis(time_axes, "ms")
    memory_axes.set_title("Peak memory, measured")
    plots.set_bytes_y_axis(memory_axes, logarithmic=True)
    return figure
