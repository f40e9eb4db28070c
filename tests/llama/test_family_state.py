"""The bytes of each kind of state, and the strategies that each family accepts."""

import pytest
import torch

from cache.capacity import compute_formula_bytes
from cache.common.errors import UserError
from cache.strategies import LatentKV, LatentWindow, RecurrentState
from cache.testing import check_strategy
from llama.cache_config import build_alternative_configs, build_cache_config
from llama.models import count_active_parameters, count_parameters, parse_config, read_config
from llama.options import ModelOptions
from tests.llama.parity import assert_matches_transformers
from tests.utils.checkpoint import FAMILY_NAMES, compute_hf_logprobs, save_checkpoint
from tests.utils.engine import create_engine, iter_checked_steps, make_prompt, make_request, run_requests

#: The shapes of published models, where they differ from the family's defaults.
SHAPE_KEYS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
SHAPES = {
    "Qwen3-30B-A3B": (("qwen3_moe", 151936, 2048, 6144, 48, 32), {"head_dim": 128}),
    "Qwen3.5-27B": (("qwen3_5_text", 248320, 5120, 17408, 64, 24), {"linear_num_value_heads": 48}),
    "Gemma 4 26B-A4B": (
        ("gemma4_text", 262144, 2816, 2112, 30, 16),
        {"num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True, "sliding_window": 1024},
    ),
    "Nemotron-3-Nano-30B": (
        ("nemotron_h", 131072, 2688, 1856, 52, 32),
        {"hybrid_override_pattern": "ME" * 23 + "*" * 6, "num_key_value_heads": 2, "mamba_num_heads": 64},
    ),
    "DeepSeek-V3": (("deepseek_v3", 129280, 7168, 18432, 61, 128), {}),
}


def parse_shape(name):
    values, overrides = SHAPES[name]
    return parse_config(dict(zip(SHAPE_KEYS, values, strict=True)) | overrides)


@pytest.mark.parametrize(
    ("name", "token_bytes", "fixed_bytes"),
    [
        ("Qwen3-30B-A3B", 98_304, 0),
        ("Qwen3.5-27B", 65_536, 156_893_184),
        ("Gemma 4 26B-A4B", 20_480, 209_715_200),
        ("Nemotron-3-Nano-30B", 6_144, 49_930_240),
        ("DeepSeek-V3", 70_272, 0),
    ],
)
def test_published_shape_has_the_expected_bytes(name, token_bytes, fixed_bytes):
    strategies = build_cache_config(parse_shape(name), ModelOptions()).layout.strategies
    for num_tokens in (1024, 3001):
        assert compute_formula_bytes(strategies, num_tokens) == num_tokens * token_bytes + fixed_bytes


def test_parameter_counts_equal_those_of_the_model_card():
    config = parse_shape("DeepSeek-V3")
    assert (count_parameters(config) // 10**9, count_active_parameters(config) // 10**9) == (671, 37)


def test_mha_alternative_of_latent_attention_has_the_expanded_heads():
    strategies = build_alternative_configs(parse_shape("DeepSeek-V3"), ModelOptions())["mha"].layout.strategies
    assert compute_formula_bytes(strategies, 1) == 61 * 128 * (192 + 128) * 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3_5", {"kv": 40 * 2 * 2 * 32 * 2, "ssm": 3 * 4 * 16 * 32 * 4, "conv": 3 * (64 + 128) * 3 * 4}),
        ("lfm2", {"kv": 40 * 2 * 2 * 16 * 2, "conv": 2 * 64 * 2 * 4}),
        ("deepseek-v3", {"kv": 40 * 3 * (32 + 8) * 2}),
        ("gemma4", {"kv": 40 * 2 * 2 * 32 * 2 + 20 * 2 * 2 * 2 * 16 * 2}),  # three more layers share these
    ],
)
def test_running_sequence_holds_the_bytes_of_its_formula(checkpoint, name, expected):
    engine = create_engine(checkpoint(name), backend="reference", drafts=False)
    engine.submit(make_request(make_prompt(39), 5))
    usages = (engine.get_stats().cache_usage for _ in iter_checked_steps(engine, {}))
    usage = next(usage for usage in usages if usage.sequence_lengths == [40])
    live_bytes = {kind: active - usage.padding_bytes[kind] for kind, active in usage.active_bytes.items() if active}
    assert live_bytes == expected


@pytest.mark.parametrize(
    "strategy",
    [
        LatentKV(num_layers=3, block_size=4, dtype="float16", num_kv_heads=1, head_dim=10),
        LatentWindow(num_layers=2, block_size=4, dtype="float16", num_kv_heads=1, head_dim=10, window=7, sinks=2),
        RecurrentState(
            num_layers=2,
            block_size=4,
            dtype="float32",
            num_channels=0,
            state_size=0,
            num_conv_channels=21,
            conv_state_size=2,
        ),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_strategy_keeps_the_accounting_identities(strategy):
    check_strategy(strategy, max_examples=15)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_every_alternative_runs_on_random_weights(checkpoint, name):
    config = read_config(checkpoint(name))
    alternatives = build_alternative_configs(config, ModelOptions())
    assert build_cache_config(config, ModelOptions()).name in alternatives
    for cache in alternatives.keys() - {"hybrid"}:
        engine = create_engine(checkpoint(name), backend="reference", cache=cache, random_weights=True)
        (output,) = run_requests(engine, make_request(make_prompt(3), 2))
        assert len(output.token_ids) == 2


@pytest.mark.parametrize("options", [{"cache": "gqa", "kv_heads": 2}, {"cache": "mha", "kv_dtype": "int8"}], ids=str)
def test_alternatives_exist_for_options_that_latent_attention_rejects(options):
    alternatives = build_alternative_configs(parse_shape("DeepSeek-V3"), ModelOptions(**options))
    assert options["cache"] in alternatives


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("DeepSeek-V3", {"cache": "gqa"}, "use --cache auto, latent or window"),
        ("DeepSeek-V3", {"cache": "ssm"}, "use --cache auto, latent or window"),
        ("DeepSeek-V3", {"kv_heads": 2}, "leave out --kv-heads"),
        ("DeepSeek-V3", {"kv_dtype": "int8"}, "use auto, float16"),
        ("Qwen3.5-27B", {"cache": "latent"}, "use --cache auto, mha, gqa or window"),
        ("Qwen3.5-27B", {"cache": "ssm"}, "use --cache auto, mha, gqa or window"),
    ],
    ids=str,
)
def test_unsupported_strategy_error_names_a_supported_one(name, options, message):
    with pytest.raises(UserError, match=message):
        build_cache_config(parse_shape(name), ModelOptions(**options))


@pytest.mark.parametrize(("cache", "expected"), [("auto", 0), ("window", 5000 - 2000 - 4)])
def test_token_is_dropped_only_if_no_layer_retains_it(cache, expected):
    cache_config = build_cache_config(parse_shape("Gemma 4 26B-A4B"), ModelOptions(cache=cache, window=2000))
    assert cache_config.count_dropped_tokens(5000) == expected


def test_pooling_notice_names_only_the_layers_that_lose_heads():
    (notice,) = build_cache_config(parse_shape("Gemma 4 26B-A4B"), ModelOptions(kv_heads=4)).notices
    assert "8 KV heads into 4" in notice


@pytest.mark.parametrize("name", ["qwen3_5-odd", "gemma4", "gemma4-moe", "phi3"])
def test_mha_matches_transformers(checkpoint, name):
    assert_matches_transformers(checkpoint(name), make_prompt(30), backend="reference", cache="mha")


def test_latent_window_keeps_the_sinks_and_the_last_tokens(tmp_path):
    """With one layer, a latent depends on its token alone, so the kept tokens can be given as a prompt of their own."""
    directory = save_checkpoint("deepseek-v3", tmp_path, num_hidden_layers=1)
    tokens = make_prompt(300)
    engine = create_engine(directory, cache="window", window=20, sinks=4, kv_dtype="float32")
    (output,) = run_requests(engine, make_request(tokens, 1, logprobs=5))
    expected = compute_hf_logprobs(directory, tokens[:4] + tokens[-20:])[-1].topk(5).values
    torch.testing.assert_close(torch.tensor(output.logprobs[0].top)[:, 1], expected, atol=2e-4, rtol=0)


def test_max_context_selects_the_long_rotary_frequencies(tmp_path):
    directory = save_checkpoint("phi3", tmp_path, original_max_position_embeddings=32)
    default = build_cache_config(read_config(directory), ModelOptions())
    assert default.max_context == 32 and "--max-context, up to 2048" in default.notices[0]
    assert_matches_transformers(directory, make_prompt(40), backend="reference", max_context=100)
