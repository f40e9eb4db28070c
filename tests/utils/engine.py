"""Runs an engine in the test's process, and checks the accounting identities after every step."""

import itertools
import os
import random
from pathlib import Path

import pytest

from cache.testing import check_identities
from llama.loader import load_model
from llama.options import ModelOptions
from server.engine.core import Engine
from server.engine.messages import Request, RequestOutput, SamplingParams
from tests.utils.checkpoint import VOCAB

DEVICE = os.environ.get("STATESERVE_DEVICE", "cpu")
MAX_STEPS = 100_000

requires_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU back end is batch-invariant and uses drafts")
_request_ids = itertools.count()


def create_engine(directory, **options):
    """The cache is filled with NaN, so that reading a byte that was never written changes the output."""
    options = ModelOptions(**{"cache_budget": 8 << 20, "device": DEVICE} | options)
    model = load_model(Path(directory), options)
    model.executor.cache_pages.fill_(0xFF)
    return Engine(model, enable_prefix_caching=options.prefix_cache, enable_drafts=options.drafts)


def make_prompt(length, seed=0, vocabulary=VOCAB):
    return random.Random(seed).choices(range(3, vocabulary), k=length)


def make_request(token_ids, max_tokens=8, logprobs=0, prompt_logprobs=None, salt=b"", stop_token_ids=(), **sampling):
    return Request(
        id=next(_request_ids),
        prompt=token_ids,
        max_tokens=max_tokens,
        sampling=SamplingParams(**{"temperature": 0} | sampling),
        stop_token_ids=frozenset(stop_token_ids),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        salt=salt,
    )


def iter_checked_steps(engine, results):
    """Step until the engine is idle, and merge each step's outputs into `results` by request id."""
    for index, outputs in enumerate(engine.iter_steps()):
        assert index < MAX_STEPS, "the engine makes no progress"
        check_identities(engine.get_stats().cache_usage, engine.cache_manager.layout.strategies)
        for output in outputs:
            merged = results.setdefault(output.id, RequestOutput(id=output.id))
            merged.token_ids += output.token_ids
            merged.logprobs += output.logprobs
            merged.prompt_logprobs += output.prompt_logprobs
            merged.scheduled = merged.scheduled or output.scheduled
            merged.finish = merged.finish or output.finish
        yield


def run_step(engine, results):
    next(iter_checked_steps(engine, results), None)


def run_requests(engine, *requests):
    """Return each request's merged output."""
    for request in requests:
        engine.submit(request)
    results = {}
    for _ in iter_checked_steps(engine, results):
        pass
    return [results[request.id] for request in requests]


def run_with_preemptions(engine, requests, interval):
    """Like `run_requests`, but preempt the newest sequence after every `interval` steps."""
    for request in requests:
        engine.submit(request)
    results = {}
    for num_steps, _ in enumerate(iter_checked_steps(engine, results), 1):
        if num_steps % interval == 0 and engine.scheduler.running:
            engine.scheduler.preempt_newest()
    return [results[request.id] for request in requests]
