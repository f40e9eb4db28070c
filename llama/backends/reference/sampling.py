"""Sampling by sorting the vocabulary, which is slow and easy to verify."""

import numpy as np
import torch
from torch import Tensor

from llama.backends.batch import SAMPLE_DTYPE, Batch


def sample_tokens(logits: Tensor, batch: Batch) -> np.ndarray:
    """Return SAMPLE_DTYPE [num_logit_rows] for `logits` [num_logit_rows, vocab_size], which it adjusts in place."""
    samples = np.zeros(len(batch.sampling_params), SAMPLE_DTYPE)
    for row, params, sample in zip(logits, batch.sampling_params, samples, strict=True):
        logprobs = row.log_softmax(0)
        token_id = params["target"]
        if token_id < 0:
            generator = torch.Generator(row.device).manual_seed(int(params["seed"]))
            token_id = int(torch.multinomial(compute_probabilities(row, params, batch), 1, generator=generator))
        top = logprobs[: params["vocab_size"]].sort(descending=True, stable=True)
        num_logprobs = min(max(0, params["num_logprobs"]), params["vocab_size"])
        sample["token"] = token_id
        sample["logprob"] = logprobs[token_id].item()
        sample["top_ids"][:num_logprobs] = top.indices[:num_logprobs].cpu()
        sample["top_logprobs"][:num_logprobs] = top.values[:num_logprobs].cpu()
    return samples


def compute_probabilities(row: Tensor, params: np.void, batch: Batch) -> Tensor:
    """Return the distribution that `params` samples from. The logit adjustments are applied to `row` in place."""
    adjustments = batch.logit_adjustments[params["first_adjustment"] :][: params["num_adjustments"]]
    for token_id, penalty, bias in adjustments.tolist():
        row[token_id] = (row[token_id] / penalty if row[token_id] > 0 else row[token_id] * penalty) + bias
    logits = row[: params["vocab_size"]].double().nan_to_num(-1e38, 1e38, -1e38)
    if params["mask_index"] >= 0:
        mask = batch.token_masks[params["mask_index"]]
        is_allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(logits)]
        logits[torch.from_numpy(is_allowed == 0)] = -torch.inf
    if params["temperature"] == 0:
        return torch.zeros_like(logits).index_fill_(0, logits.argmax(), 1)
    if 0 < params["top_k"] < len(logits):
        logits[logits < logits.topk(int(params["top_k"])).values[-1]] = -torch.inf
    weights = ((logits - logits.max()) / float(params["temperature"])).exp()
    sorted_weights = weights.sort(descending=True).values
    is_below_top_p = sorted_weights.cumsum(0) < float(params["top_p"]) * sorted_weights.sum()
    last_index = int(is_below_top_p.sum().clamp_max(len(weights) - 1))
    weights[weights < max(float(sorted_weights[last_index]), float(params["min_p"]))] = 0
    return weights / weights.sum()
