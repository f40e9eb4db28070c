"""Computes a model's full next-token distributions, and how much a cache strategy changes them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from cache.common.errors import UserError
from llama.cache_config import build_cache_config
from llama.config import ModelConfig
from llama.loader import LoadedModel, load_model
from llama.models import read_config
from llama.options import ModelOptions
from server.llm import LLM, SamplingParams
from server.processing.text.tokenizer import Tokenizer

KL_CHUNK_ROWS = 32  # bounds the size of the float64 copies


@dataclass(frozen=True, kw_only=True)
class Quality:
    """The field names are report keys."""

    kl: float  # the divergence from the baseline, in nats per token
    perplexity: float


def encode_evaluation_text(tokenizer: Tokenizer, config: ModelConfig, max_tokens: int) -> list[int]:
    """Return the first tokens of an English text that needs no download: chapters of Python's reference manual."""
    text = " ".join(" ".join(topics[name] for name in ("specialnames", "types", "compound")).split())
    return encode_text(tokenizer, config, text)[: min(max_tokens, config.trained_context or max_tokens)]


def encode_text(tokenizer: Tokenizer, config: ModelConfig, text: str) -> list[int]:
    token_ids = tokenizer.encode(text, add_special_tokens=True)
    if max(token_ids) >= config.vocab_size:
        raise UserError(f"the tokenizer gives the id {max(token_ids):,}, and the model has only {config.vocab_size:,}")
    return token_ids


def compute_prompt_logits(
    model: LoadedModel, token_ids: list[int], transform: Callable[[Tensor], Tensor] = lambda logits: logits
) -> Tensor:
    """Return the logits [len(token_ids) − 1, vocab_size] on the CPU. Row i predicts token i + 1.

    `transform` is applied to each step's rows, so that it needs no second copy of the whole result.
    """
    result = torch.empty(len(token_ids) - 1, model.cache_config.model_config.vocab_size)
    llm = LLM.from_model(model, prefix_cache=False)
    num_filled = 0

    def copy_step_logits() -> None:
        nonlocal num_filled
        running = llm.engine.scheduler.running  # the one sequence, until it has finished
        num_scored = running[0].next_scored_position if running else len(result)
        if num_scored > num_filled:
            result[num_filled:num_scored] = transform(model.executor.get_logits(num_scored - num_filled).cpu())
            num_filled = num_scored

    llm.generate([token_ids], SamplingParams(max_tokens=0, prompt_logprobs=0), on_step=copy_step_logits)
    return result


def compute_log_distributions(model: LoadedModel, token_ids: list[int]) -> Tensor:
    """Return the log-probabilities [len(token_ids) − 1, vocab_size]. Row i predicts token i + 1."""
    return compute_prompt_logits(model, token_ids, lambda logits: logits.log_softmax(-1))


def compute_kl_divergence(baseline: Tensor, other: Tensor) -> float:
    """Return the mean of KL(baseline ‖ other) over the rows of two results of `compute_log_distributions`.

    It renormalizes in float64, because float32's rounding error is as large as the effect of a 16-bit cache.
    """
    total = 0.0
    for baseline_rows, other_rows in zip(baseline.split(KL_CHUNK_ROWS), other.split(KL_CHUNK_ROWS), strict=True):
        log_p = baseline_rows.double().log_softmax(-1)
        log_q = other_rows.double().log_softmax(-1)
        total += float((log_p.exp() * (log_p - log_q)).sum())
    return total / len(baseline)


def compute_perplexity(log_distributions: Tensor, token_ids: list[int]) -> float:
    return math.exp(-log_distributions.gather(1, torch.tensor(token_ids[1:])[:, None]).double().mean())


class QualityEvaluator:
    """Scores one text under different cache options. The baseline is the model as trained, with a float32 cache."""

    def __init__(self, directory: Path, options: ModelOptions, token_ids: list[int]) -> None:
        self._directory = directory
        self._token_ids = token_ids
        self._baseline = self._compute_log_distributions(
            replace(
                options,
                cache="auto",
                cache_options={},
                kv_heads=None,
                full_attention_layers=None,
                kv_dtype="float32",
                state_dtype="float32",
            )
        )
        self.baseline_perplexity = compute_perplexity(self._baseline, token_ids)

    def evaluate(self, options: ModelOptions) -> Quality:
        log_distributions = self._compute_log_distributions(options)
        return Quality(
            kl=compute_kl_divergence(self._baseline, log_distributions),
            perplexity=compute_perplexity(log_distributions, self._token_ids),
        )

    def _compute_log_distributions(self, options: ModelOptions) -> Tensor:
        length = len(self._token_ids)
        layout = build_cache_config(read_config(self._directory), options).layout
        # With only its minimum budget, a window could not prefill in full steps.
        budget_bytes = 2 * layout.count_peak_pages(length) * layout.page_bytes
        model = load_model(self._directory, replace(options, cache_budget=budget_bytes, max_context=length))
        return compute_log_distributions(model, self._token_ids)
