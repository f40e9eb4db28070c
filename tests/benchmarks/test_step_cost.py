import pytest

from benchmarks.cpu.checkpoints import RANDOM_MODELS
from benchmarks.cpu.step_cost import StepCostCounter
from llama.cache_config import build_cache_config
from llama.models import count_parameters, parse_config
from llama.options import ModelOptions

MIXTRAL = {
    "model_type": "mixtral",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
EXPERT_WEIGHTS = 3 * 64 * 32


def count_step(config_values, *batch):
    """Each weight takes one byte."""
    config = parse_config(config_values)
    counter = StepCostCounter(build_cache_config(config, ModelOptions()), count_parameters(config))
    return counter.count_step(batch, prefix_length=0)


@pytest.mark.parametrize(
    ("name", "num_parameters"),
    [("Qwen3.5-0.8B", 752_393_024), ("LFM2-350M", 354_483_968), ("Gemma-3-270M", 268_098_176)],
)
def test_random_model_has_the_published_size(name, num_parameters):
    assert count_parameters(parse_config(RANDOM_MODELS[name])) == num_parameters


@pytest.mark.parametrize(("num_tokens", "num_unread_experts"), [(1, 6), (2, 4.5), (500, 0)])
def test_step_reads_only_the_selected_experts(num_tokens, num_unread_experts):
    expected = count_parameters(parse_config(MIXTRAL)) - num_unread_experts * EXPERT_WEIGHTS
    assert count_step(MIXTRAL, range(num_tokens)).weight_bytes == pytest.approx(expected)


def test_token_multiplies_only_the_selected_experts():
    with_three_experts = count_step(MIXTRAL | {"num_experts_per_tok": 3}, range(5)).gemm_multiply_adds
    assert with_three_experts - count_step(MIXTRAL, range(5)).gemm_multiply_adds == 5 * EXPERT_WEIGHTS


@pytest.mark.parametrize("positions", [range(3), range(500, 530), range(900, 901)])
def test_windowed_layers_attend_to_their_window(positions):
    num_keys = sum(3 * (position + 1) + 15 * min(position + 1, 512) for position in positions)
    assert count_step(RANDOM_MODELS["Gemma-3-270M"], positions).attention_multiply_adds == num_keys * 4 * 2 * 256


def test_delta_rule_cost_is_proportional_to_its_state():
    cost = count_step(RANDOM_MODELS["Qwen3.5-0.8B"], range(7), range(90, 91))
    assert cost.delta_rule_multiply_adds == 8 * 18 * 16 * 128 * 128 * 3
