"""Runs a whole comparison. Its result is the content of report.json."""

import asyncio
import logging
import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from cache.common.errors import UserError
from llama.checkpoint.download import fetch_checkpoint
from llama.device import choose_device
from llama.models import read_config
from llama.options import ModelOptions
from llama.system_resources import count_usable_cores
from server.processing.text.tokenizer import load_tokenizer
from server.tools.compare.measure import measure_server
from server.tools.compare.plan import MeasurementOptions, MeasurementPlan, build_measurement_plan
from server.tools.compare.recommendation import recommend_strategy
from server.tools.compare.retrieval import PasskeySample, build_passkey_samples
from server.tools.compare.serve_arguments import format_serve_command
from server.tools.compare.server_process import run_server
from server.tools.compare.variants import CacheVariant, build_variants, choose_budget
from server.tools.loadtest.client import CONNECTION_ERRORS, Client
from server.tools.reporting.tables import create_console, format_count
from server.tools.study.quality import QualityEvaluator, encode_evaluation_text

logger = logging.getLogger(__name__)

NUM_EVALUATION_TOKENS = 1024


def compare_strategies(
    options: ModelOptions, measurement_options: MeasurementOptions, tokenizer: str | None
) -> dict[str, Any]:
    """Serve and measure each variant of `options`. `tokenizer` is the value of --tokenizer."""
    directory = fetch_checkpoint(options.model, weights=not options.random_weights, tokenizer=True)
    config = read_config(directory)
    variants = build_variants(config, options)
    plan = build_measurement_plan(measurement_options, min(variant.cache_config.max_context for variant in variants))
    budget_bytes = choose_budget(options.cache_budget, variants, plan.max_length)
    tokenizer_directory = fetch_checkpoint(tokenizer, tokenizer=True) if tokenizer else directory
    text_tokenizer = None if options.random_weights else load_tokenizer(tokenizer_directory)
    token_ids = []
    passkey_samples = []
    if text_tokenizer:
        token_ids = encode_evaluation_text(text_tokenizer, config, max(NUM_EVALUATION_TOKENS, plan.max_length))
        passkey_samples = build_passkey_samples(
            text_tokenizer, token_ids, plan.passkey_lengths, measurement_options.num_passkey_depths
        )

    rows = []
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=create_console(stderr=True), transient=True, refresh_per_second=2) as progress:
        task = progress.add_task("")

        def show_progress(title: str, stage: str) -> None:
            progress.update(task, description=f"{title}: {stage}")

        for number, variant in enumerate(variants, 1):
            on_stage = partial(show_progress, f"{number}/{len(variants)} {variant.label}")
            rows.append(_measure_variant(variant, plan, passkey_samples, budget_bytes, tokenizer, on_stage))
            logger.info("Measured %s", variant.label)
        # This comes last, because this process would not release its GPU memory for the servers.
        progress.update(task, description="Evaluating quality")
        quality = (
            _evaluate_quality(directory, options, token_ids[:NUM_EVALUATION_TOKENS], variants, rows)
            if token_ids
            else None
        )

    return {
        "model": options.model,
        "machine": _describe_machine(options),
        "budget_bytes": budget_bytes,
        "prompt_tokens": plan.scenarios[0].prompt_tokens,
        "output_tokens": plan.scenarios[0].output_tokens,
        "quality": quality,
        "recommendation": recommend_strategy(rows),
        "strategies": rows,
    }


def _measure_variant(
    variant: CacheVariant,
    plan: MeasurementPlan,
    passkey_samples: Sequence[PasskeySample],
    budget_bytes: int,
    tokenizer: str | None,
    on_stage: Callable[[str], None],
) -> dict[str, Any]:
    """Return the variant's row of the report, with no quality yet."""
    on_stage("starting")
    # The speedup from speculative decoding depends on the generated text, which differs between strategies.
    server_options = replace(variant.options, cache_budget=budget_bytes, drafts=False)
    try:
        with run_server(server_options, tokenizer) as (url, api_key):
            measurements = asyncio.run(measure_server(Client(url, api_key), variant, plan, passkey_samples, on_stage))
    except (UserError, *CONNECTION_ERRORS) as error:
        raise UserError(f"{variant.label}: {error}") from None
    max_length = max(point["tokens"] for point in measurements["memory"])
    command = format_serve_command(variant.options, tokenizer)
    return variant.describe(max_length) | measurements | {"quality": None, "command": command}


def _evaluate_quality(
    directory: Path,
    options: ModelOptions,
    token_ids: list[int],
    variants: list[CacheVariant],
    rows: list[dict[str, Any]],
) -> dict[str, Any]:
    """Set "quality" in the `rows` that have trained weights, and return the description of the baseline."""
    evaluator = QualityEvaluator(directory, options, token_ids)
    for variant, row in zip(variants, rows, strict=True):
        if not row["random_weights"]:
            row["quality"] = asdict(evaluator.evaluate(variant.options))
    return {"tokens": len(token_ids), "baseline_perplexity": evaluator.baseline_perplexity}


def _describe_machine(options: ModelOptions) -> str:
    if choose_device(options.device).type == "cuda":
        return torch.cuda.get_device_name()
    return f"{format_count(count_usable_cores(), 'CPU core')} ({platform.machine()})"
