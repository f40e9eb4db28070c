"""Quality bounds on a trained model."""

from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer

from llama.checkpoint.download import fetch_checkpoint
from server.tools.study.quality import compute_kl_divergence, compute_log_distributions, compute_perplexity
from tests.utils.checkpoint import SMOLLM, compute_hf_logprobs
from tests.utils.engine import DEVICE, create_engine

pytestmark = [pytest.mark.hub, pytest.mark.skipif(DEVICE != "cpu", reason="these bounds are the CPU's")]


@pytest.fixture(scope="module")
def directory():
    return fetch_checkpoint(SMOLLM, weights=True, tokenizer=True)


@pytest.fixture(scope="module")
def tokens(directory):
    text = " ".join(topics["specialnames"].split())[:9000]
    return Tokenizer.from_file(str(directory / "tokenizer.json")).encode(text).ids[:1024]


@pytest.fixture(scope="module")
def expected_logprobs(directory, tokens):
    return compute_hf_logprobs(directory, tokens[:-1])


def compute_logprobs(directory, tokens, **options):
    return compute_log_distributions(create_engine(directory, cache_budget=64 << 20, **options).model, tokens)


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({}, 1e-4),
        ({"kv_dtype": "float32"}, 1e-8),
        ({"kv_dtype": "int8"}, 1e-3),
        ({"kv_dtype": "k8v4"}, 5.7e-3),
        ({"kv_dtype": "int4"}, 3e-2),
        ({"weights": "int8"}, 3.8e-3),
    ],
    ids=str,
)
def test_divergence_from_transformers_is_bounded(directory, tokens, expected_logprobs, options, bound):
    assert compute_kl_divergence(expected_logprobs, compute_logprobs(directory, tokens, **options)) <= bound


def test_window_with_sinks_keeps_its_perplexity(directory, tokens, expected_logprobs):
    windowed = compute_logprobs(directory, tokens, cache="window", window=256, sinks=4)
    assert compute_perplexity(windowed, tokens) <= 1.1 * compute_perplexity(expected_logprobs, tokens)


def test_cache_and_weights_have_expected_sizes(directory):
    model = create_engine(directory).model
    (strategy,) = model.cache_config.layout.strategies
    assert strategy.compute_theoretical_bytes(1) == {"kv": 23_040}
    assert model.ops.weights_bytes < 1.01 * (directory / "model.safetensors").stat().st_size
