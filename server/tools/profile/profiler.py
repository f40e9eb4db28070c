"""Profiles a model: first an engine's steps, and then a real server's overhead."""

import asyncio
import gc
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec

from llama.cache_config import CacheConfig
from llama.checkpoint.download import fetch_checkpoint
from llama.loader import load_model
from llama.models import count_parameters
from llama.options import ModelOptions
from server.tools.compare.server_process import run_server
from server.tools.loadtest.client import Client
from server.tools.profile.fitting import compute_median_error, fit_step_times
from server.tools.profile.overhead import fit_overhead, measure_bursts
from server.tools.profile.steps import StepTimer
from server.tools.reporting.tables import format_number, print_table
from server.tools.simulate.latency_profile import LatencyProfile

logger = logging.getLogger(__name__)

STEP_TIME_SHARE = 0.8  # the rest is for the server


def profile_model(options: ModelOptions, seconds: float) -> LatencyProfile:
    """Measure for about `seconds`, beside the time to load the model twice."""
    options = replace(options, drafts=False)
    directory = fetch_checkpoint(options.model, weights=not options.random_weights)
    logger.info("Timing the engine's steps for %.0f s", STEP_TIME_SHARE * seconds)
    # The process's exit frees the model's memory and threads for the server.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        profile, cache_config = pool.submit(_profile_steps, directory, options, STEP_TIME_SHARE * seconds).result()

    server_seconds = (1 - STEP_TIME_SHARE) * seconds
    logger.info("Timing requests to a server for %.0f s", server_seconds)
    with run_server(options, tokenizer=None) as (url, api_key):
        vocab_size = cache_config.model_config.vocab_size
        latencies = asyncio.run(measure_bursts(Client(url, api_key), vocab_size, server_seconds))
    return msgspec.structs.replace(profile, server=fit_overhead(latencies, profile, cache_config))


def print_profile(profile: LatencyProfile) -> None:
    curve = profile.step.tokens
    logit_seconds = profile.step.logit_rows.evaluate(1)
    rows = [
        [
            f"{count:,}",
            format_number(seconds + logit_seconds, scale=1000),
            format_number(count / (seconds + logit_seconds)),
        ]
        for count, seconds in zip(curve.counts, curve.seconds, strict=True)
    ]
    print_table(
        "Steps of one sequence, without attention",
        ["Tokens", "ms", "Tokens/s"],
        rows,
        f"The fit's median error is {profile.median_step_error:.1%}. "
        f"The server adds {format_number(profile.server.request_seconds, scale=1000)} ms to a request.",
    )


def _profile_steps(directory: Path, options: ModelOptions, seconds: float) -> tuple[LatencyProfile, CacheConfig]:
    model = load_model(directory, options)
    timer = StepTimer(model)
    gc.freeze()  # as in the engine process
    steps = list(timer.measure_steps(seconds))
    step_times = fit_step_times(steps)
    profile = LatencyProfile(
        model=options.model,
        num_parameters=count_parameters(model.cache_config.trained_config),
        device=model.ops.device.type,
        limits=model.executor.limits,
        step=step_times,
        median_step_error=compute_median_error(step_times, steps),
    )
    return profile, model.cache_config
