"""`--cache window --full-attention-layers`."""

import pytest

from cache.common.errors import UserError
from llama.cache_config import build_cache_config
from llama.full_attention_layers import list_marked_layers, select_full_attention_layers
from llama.models import read_config
from llama.options import ModelOptions
from server.cli.parsing import parse_layer_selection
from server.tools.study.quality import compute_kl_divergence, compute_log_distributions
from tests.utils.checkpoint import compute_hf_logprobs, save_checkpoint
from tests.utils.engine import create_engine, make_prompt


@pytest.mark.parametrize(("text", "expected"), [("6", 6), ("3, 9,20", (3, 9, 20)), ("3,", (3,)), (None, None)])
def test_selection_is_a_count_or_a_list(text, expected):
    assert parse_layer_selection(text) == expected


@pytest.mark.parametrize("text", ["", "-1", "3,,4", "half", "1.5"])
def test_malformed_selection_is_rejected(text):
    with pytest.raises(UserError, match="a count, or layer indices"):
        parse_layer_selection(text)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gqa", {"cache": "auto", "full_attention_layers": 1}, "needs --cache window"),
        ("gqa", {"full_attention_layers": 3}, "from 0 to 2"),
        ("gqa", {"full_attention_layers": 1, "max_context": 5000}, "beyond the trained context of 2048$"),
        ("hybrid", {"full_attention_layers": (0,)}, "lists layer 0, .* are 1$"),
        ("deepseek-v2", {"full_attention_layers": 1}, "latent attention"),
    ],
)
def test_selection_that_does_not_suit_the_model_is_rejected(checkpoint, name, options, message):
    with pytest.raises(UserError, match=message):
        create_engine(checkpoint(name), **{"cache": "window", "backend": "reference"} | options)


def test_count_selects_the_highest_scores(checkpoint):
    config = read_config(checkpoint("gqa"))
    assert select_full_attention_layers(config, 1, {0: 0.7, 1: 0.2}) == (0,)
    assert select_full_attention_layers(config, 1, {0: 0.1, 1: 0.2}) == (1,)


def test_formula_has_a_term_for_each_kind_of_layer(checkpoint):
    options = ModelOptions(cache="window", window=20, full_attention_layers=(1,), kv_dtype="int4")
    strategies = build_cache_config(read_config(checkpoint("gqa")), options).layout.strategies
    formulas = [strategy.format_formula() for strategy in strategies]
    assert formulas == ["min(n, 4 + 20) · 1 · 2 · 2 · (16 · 0.5 + 4)", "n · 1 · 2 · 2 · (16 · 0.5 + 4)"]


@pytest.mark.parametrize("layers", [(0, 2), 1])
def test_logits_match_transformers_with_the_same_layer_types(tmp_path, layers):
    directory = save_checkpoint("qwen3", tmp_path / "full", num_hidden_layers=3)
    options = {"cache": "window", "window": 20, "sinks": 0, "kv_dtype": "float32", "backend": "reference"}
    model = create_engine(directory, full_attention_layers=layers, **options).model
    marked = list_marked_layers(model.cache_config.model_config)
    assert len(marked) == 1 if layers == 1 else marked == [0, 2]

    layer_types = ["full_attention" if index in marked else "sliding_attention" for index in range(3)]
    window = {"layer_types": layer_types, "sliding_window": 20, "use_sliding_window": True}
    tokens = make_prompt(70)
    expected = compute_hf_logprobs(
        save_checkpoint("qwen3", tmp_path / "mixed", num_hidden_layers=3, **window), tokens[:-1]
    )
    assert compute_kl_divergence(expected, compute_log_distributions(model, tokens)) < 1e-7
