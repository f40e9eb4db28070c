"""Strategies that transformers lacks, against the reference back end and against first principles."""

import pytest
import torch
import transformers as hf

from cache.common.errors import UserError
from llama.backends.reference.functional import scan_by_convolution, scan_by_recurrence
from tests.utils.checkpoint import compute_hf_logprobs, save_checkpoint
from tests.utils.engine import DEVICE, create_engine, make_prompt, make_request, run_requests

TOKENS = make_prompt(600)
BFLOAT16_STATE_TOLERANCE = 3e-2 if DEVICE == "cpu" else 0.1  # a GPU rounds after each step, not after each token


def score_tokens(directory, tokens=TOKENS, **options):
    """Return the log-probabilities of `tokens` and of 12 decoded tokens, and the sequence's cache bytes."""
    engine = create_engine(directory, **{"kv_dtype": "float32"} | options)
    (output,) = run_requests(engine, make_request(tokens, 12, prompt_logprobs=0, logit_bias={5: 100.0}))
    logprobs = torch.tensor([entry.logprob for entry in output.prompt_logprobs + output.logprobs])
    return logprobs, output.finish.cache_bytes


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("gqa", {"cache": "window", "window": 20, "sinks": 4}, 2e-4),
        ("yarn", {"cache": "window", "window": 280, "sinks": 19}, 2e-4),
        ("odd", {"cache": "window", "window": 1, "sinks": 70, "block_size": 2}, 2e-4),
        ("hybrid", {"cache": "window", "window": 33, "sinks": 0}, 2e-4),
        ("gqa", {"cache": "ssm", "random_weights": True, "state_size": 5}, 2e-4),
        ("odd", {"cache": "ssm", "random_weights": True, "ssm": "s4"}, 1e-4),
        ("hybrid", {"cache": "ssm", "random_weights": True}, 2e-4),
        # A value that lies between two roundings may go either way.
        ("gqa", {"kv_dtype": "float16"}, 5e-3),
        ("odd", {"kv_dtype": "bfloat16"}, 3e-2),
        ("wide-heads", {"kv_dtype": "int8"}, 3e-2),
        ("mamba", {"state_dtype": "bfloat16"}, BFLOAT16_STATE_TOLERANCE),
        ("mamba2-odd", {"state_dtype": "bfloat16"}, BFLOAT16_STATE_TOLERANCE),
    ],
    ids=str,
)
def test_strategy_matches_reference_backend(checkpoint, name, options, tolerance):
    fast, reference = (
        score_tokens(checkpoint(name), backend=backend, **options)[0] for backend in ("auto", "reference")
    )
    torch.testing.assert_close(fast, reference, atol=tolerance, rtol=0)


def test_sinks_have_the_distances_of_a_contiguous_text(tmp_path):
    """With one layer, a key depends on its token alone, so the kept tokens can be given as a prompt of their own."""
    directory = save_checkpoint("gqa", tmp_path, num_hidden_layers=1)
    tokens = make_prompt(30_000)
    (output,) = run_requests(
        create_engine(directory, cache="window", window=20, sinks=4, kv_dtype="float32"),
        make_request(tokens, 1, logprobs=5),
    )
    expected = compute_hf_logprobs(directory, tokens[:4] + tokens[-20:])[-1].topk(5).values
    assert [logprob for _, logprob in output.logprobs[0].top] == pytest.approx(expected.tolist(), abs=2e-4)


def test_mha_gives_the_same_output_for_more_bytes(checkpoint):
    gqa, gqa_bytes = score_tokens(checkpoint("qwen2"), cache="gqa")
    mha, mha_bytes = score_tokens(checkpoint("qwen2"), cache="mha")
    torch.testing.assert_close(mha, gqa, atol=1e-4, rtol=0)
    assert mha_bytes == 2 * gqa_bytes


def test_kv_heads_are_mean_pooled(checkpoint, tmp_path):
    weights = hf.AutoModelForCausalLM.from_pretrained(checkpoint("mha")).state_dict()
    for name in weights:
        if "k_proj" in name or "v_proj" in name:
            weights[name] = weights[name].unflatten(0, (2, 2, 16)).mean(1).flatten(0, 1)
    pooled = hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.from_pretrained(checkpoint("mha"), num_key_value_heads=2)
    )
    pooled.load_state_dict(weights)
    pooled.save_pretrained(tmp_path)
    torch.testing.assert_close(score_tokens(checkpoint("mha"), kv_heads=2), score_tokens(tmp_path), atol=1e-4, rtol=0)
    assert "lossy" in create_engine(checkpoint("mha"), kv_heads=2).model.cache_config.notices[0]


def test_int8_weights_stay_close(checkpoint):
    exact, quantized = (score_tokens(checkpoint("mha"), weights=weights)[0] for weights in ("auto", "int8"))
    assert 1e-4 < (exact - quantized).abs().mean() < 0.05


@pytest.mark.parametrize("chunk_size", [1, 37, 200])
def test_s4_recurrence_equals_its_convolution_across_chunks(chunk_size):
    torch.manual_seed(0)
    x = torch.randn(200, 6)
    delta = torch.rand(6) / 10
    A = -torch.rand(6, 8)
    B = torch.randn(8)
    C = torch.randn(8)
    h = torch.zeros(6, 8)
    outputs = []
    expected = scan_by_recurrence(h, x, delta.expand(200, 6), A, B.expand(200, 1, 8), C.expand(200, 1, 8))
    for chunk in x.split(chunk_size):
        y, h = scan_by_convolution(h, chunk, delta, A, B, C)
        outputs.append(y)
    torch.testing.assert_close((torch.cat(outputs), h), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gqa", {"cache": "ssm"}, "--random-weights"),
        ("mamba", {"cache": "window"}, "use --cache ssm"),
        ("gqa", {"kv_heads": 3}, "one of 1, 2, 4"),
        ("gqa", {"max_context": 5000}, "trained context of 2048"),
        ("gqa", {"cache_budget": 4095}, "one block takes 4,096 bytes"),
        ("gqa", {"cache_budget": 1 << 60}, "--cache-budget needs"),
        ("gqa", {"block_size": 12}, "power of two"),
        ("gqa", {"window": 0}, "--window must be from 1"),
    ],
    ids=str,
)
def test_invalid_option_error_names_a_valid_one(checkpoint, name, options, message):
    with pytest.raises(UserError, match=message):
        create_engine(checkpoint(name), **options)
