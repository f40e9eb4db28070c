"""Compares the engine's log-probabilities with those of transformers."""

import pytest
import torch

from tests.utils.checkpoint import compute_hf_logprobs
from tests.utils.engine import create_engine, make_request, run_requests

parametrize_backends = pytest.mark.parametrize("backend", ["reference", "auto"])


def assert_matches_transformers(directory, prompt, tolerance=2e-4, hf_directory=None, **options):
    """Check every prompt token, 24 decoded tokens, and the top three alternatives of each decoded token."""
    engine = create_engine(directory, **{"kv_dtype": "float32"} | options)
    (output,) = run_requests(engine, make_request(prompt, 24, logprobs=3, prompt_logprobs=0))
    token_ids = prompt + output.token_ids
    expected = compute_hf_logprobs(hf_directory or directory, token_ids[:-1])
    actual = torch.tensor([entry.logprob for entry in output.prompt_logprobs + output.logprobs])
    torch.testing.assert_close(actual, expected[range(len(actual)), token_ids[1:]], atol=tolerance, rtol=0)
    actual_top = torch.tensor([[logprob for _, logprob in entry.top] for entry in output.logprobs])
    torch.testing.assert_close(actual_top, expected[len(prompt) - 1 :].topk(3).values, atol=tolerance, rtol=0)
