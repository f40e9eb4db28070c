"""Measures the error of a sliding window: in one real layer's attention output, and in the model's perplexity."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from cache.common.errors import UserError
from llama.checkpoint.download import fetch_checkpoint
from llama.config import AttentionConfig
from llama.models import read_config
from llama.options import ModelOptions
from server.processing.text.tokenizer import load_tokenizer
from server.tools.reporting import plots
from server.tools.reporting.tables import create_console
from server.tools.study.harness import ActivationRecorder, create_attention_model
from server.tools.study.quality import QualityEvaluator, encode_evaluation_text
from server.tools.study.result import Column, StudyResult

DEFAULT_WINDOWS = [64, 128, 256, 512]
DEFAULT_LENGTH = 1024


def study_window(options: ModelOptions, windows: Sequence[int] | None, length: int | None) -> StudyResult:
    directory = fetch_checkpoint(options.model, weights=True, tokenizer=True)
    config = read_config(directory)
    full_attention_indices = [
        index for index, mixer in enumerate(config.mixers) if isinstance(mixer, AttentionConfig) and not mixer.window
    ]
    if not full_attention_indices:
        raise UserError(f"study window needs a model with full attention, and {options.model} has none")
    tokenizer = load_tokenizer(directory)
    if not tokenizer:
        raise UserError(f"study window evaluates English text, and {options.model} has no tokenizer")
    token_ids = encode_evaluation_text(tokenizer, config, length or DEFAULT_LENGTH)
    mixer_index = full_attention_indices[len(full_attention_indices) // 2]
    num_causal_keys = torch.arange(1, len(token_ids) + 1)  # of each query

    rows: list[dict[str, Any]] = []
    with create_console(stderr=True).status("Full attention") as status:
        recorder = ActivationRecorder(config, mixer_index, token_ids, directory)
        full_output = _compute_attention_output(recorder, options)
        evaluator = QualityEvaluator(directory, options, token_ids)
        for window in windows or DEFAULT_WINDOWS:
            for num_sinks in sorted({0, options.sinks}):
                status.update(f"A window of {window} with {num_sinks} sinks")
                window_options = replace(options, cache="window", window=window, sinks=num_sinks)
                output = _compute_attention_output(recorder, window_options)
                quality = evaluator.evaluate(window_options)
                coverage = num_causal_keys.clamp_max(window + num_sinks).sum() / num_causal_keys.sum()
                rows.append(
                    {
                        "window": window,
                        "sinks": num_sinks,
                        "coverage": coverage.item(),
                        "mean_absolute_difference": (output - full_output).abs().mean().item(),
                        "cosine_similarity": F.cosine_similarity(output, full_output).mean().item(),
                        "kl": quality.kl,
                        "perplexity": quality.perplexity,
                        "full_perplexity": evaluator.baseline_perplexity,
                    }
                )
    title = f"Windows against full attention: {options.model}, {len(token_ids):,} tokens of text"
    return StudyResult(
        title=title,
        rows=rows,
        columns={
            "window": Column("Window", "{:,}".format),
            "sinks": Column("Sinks", str),
            "coverage": Column("Coverage", "{:.1%}".format),
            "mean_absolute_difference": Column("Mean absolute\ndifference", "{:.4f}".format),
            "cosine_similarity": Column("Cosine\nsimilarity", "{:.4f}".format),
            "kl": Column("KL", "{:.4f}".format),
            "perplexity": Column("Perplexity", "{:,.2f}".format),
        },
        note=f"With full attention, the perplexity is {evaluator.baseline_perplexity:,.2f}. Coverage is the fraction "
        f"of query-key pairs that remain.\nDifference and similarity are of layer {mixer_index}'s attention output on "
        "the same inputs. KL and perplexity have the window in every layer.",
        figure=_plot_results(rows, title, mixer_index),
    )


def _compute_attention_output(recorder: ActivationRecorder, options: ModelOptions) -> Tensor:
    """Run the recorded layer's attention on its recorded inputs, under the cache strategy of `options`."""
    spec = recorder.attention_spec
    model = create_attention_model(spec.config, recorder.inputs, options, template=spec)
    model.allocate_memory()
    return model.compute_outputs()


def _plot_results(rows: list[dict[str, Any]], title: str, layer_index: int) -> Figure:
    panel_titles = {
        "mean_absolute_difference": f"Mean absolute difference in layer {layer_index}",
        "cosine_similarity": f"Cosine similarity in layer {layer_index}",
        "coverage": "Coverage of query-key pairs",
        "perplexity": "Perplexity of the whole model",
    }
    windows = sorted({row["window"] for row in rows})
    figure, panels = plots.create_panels(2, 2, title)
    for axes, (key, panel_title) in zip(panels, panel_titles.items(), strict=True):
        for num_sinks in sorted({row["sinks"] for row in rows}):
            values = [row[key] for row in rows if row["sinks"] == num_sinks]
            color = plots.BLUE if num_sinks else plots.ORANGE
            axes.plot(windows, values, "o-", color=color, label=f"{num_sinks or 'No'} sinks")
        axes.set_title(panel_title)
        plots.set_log2_x_axis(axes, windows, "Window")
    difference_axes, _, coverage_axes, perplexity_axes = panels
    difference_axes.set_ylim(bottom=0)
    difference_axes.legend()
    coverage_axes.set_ylim(0, 1.02)
    plots.set_tick_format(coverage_axes.yaxis, "{:.0%}".format)
    perplexity_axes.axhline(rows[0]["full_perplexity"], linestyle="--", color=plots.MUTED, lw=1, label="Full attention")
    perplexity_axes.legend()
    plots.set_log_y_axis(perplexity_axes, "")
    return figure
