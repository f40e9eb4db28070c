"""Plots one sequence's bytes under each strategy, from the formulas that the server's metrics are checked against."""

from collections.abc import Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from cache.capacity import compute_formula_bytes
from llama.cache_config import build_alternative_configs
from llama.checkpoint.download import fetch_checkpoint
from llama.models import parse_config, read_config
from llama.options import ModelOptions
from server.tools.reporting import plots
from server.tools.study.result import Column, StudyResult

DEFAULT_LENGTHS = [1024 * 2**exponent for exponent in range(9)]
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LABELS = {"mha": "MHA", "gqa": "GQA", "window": "Window", "latent": "Latent", "ssm": "SSM", "hybrid": "Hybrid"}


def study_memory(model: str | None, options: ModelOptions, lengths: Sequence[int] | None) -> StudyResult:
    config = read_config(fetch_checkpoint(model)) if model else parse_config(LLAMA_3_8B)
    cache_configs = build_alternative_configs(config, replace(options, state_dtype="bfloat16"))
    strategies = {name: cache_config.layout.strategies for name, cache_config in cache_configs.items()}
    rows = [
        {"tokens": length} | {name: compute_formula_bytes(strategies[name], length) for name in strategies}
        for length in lengths or DEFAULT_LENGTHS
    ]
    subject = model or "Llama-3-8B's shape"
    columns = {"tokens": Column("Tokens", "{:,}".format)}
    columns |= {name: Column(LABELS[name], _format_megabytes) for name in strategies}
    formulas = [
        f"{LABELS[name]:<7}{' + '.join(strategy.format_formula() for strategy in strategies[name])}"
        for name in strategies
    ]
    return StudyResult(
        title=f"One sequence of {subject}, in MB of 10⁶ bytes, at 2 bytes per element",
        rows=rows,
        columns=columns,
        note="\n" + "\n".join(formulas),
        figure=_plot_results(rows, list(strategies), f"{subject}, 2 bytes per element"),
    )


def _format_megabytes(num_bytes: int) -> str:
    num_decimals = 1 if num_bytes >= 1e6 else 3
    return f"{num_bytes / 1e6:,.{num_decimals}f}"


def _plot_results(rows: list[dict[str, int]], names: list[str], title: str) -> Figure:
    lengths = [row["tokens"] for row in rows]
    figure, (linear_axes, log_axes) = plots.create_panels(2, title=title)
    for axes in (linear_axes, log_axes):
        for name in names:
            sizes = [row[name] for row in rows]
            axes.plot(lengths, sizes, "o-", color=plots.get_strategy_color(name), label=LABELS[name], clip_on=False)
        plots.set_bytes_y_axis(axes, logarithmic=axes is log_axes)
    linear_axes.set(title="Bytes of one sequence", xlabel="Tokens")
    linear_axes.legend()
    plots.set_tick_format(linear_axes.xaxis)
    log_axes.set_title("The same, on logarithmic axes")
    plots.set_log2_x_axis(log_axes, lengths, "Tokens")
    return figure
