"""The integer KV dtypes with outlier channels, against transformers in float32."""

import pytest
import torch

from llama.backends.op_specs import LinearSpec
from llama.config import AttentionConfig
from llama.layers.equalization import equalize_keys
from server.tools.study.quality import compute_log_distributions
from tests.utils.checkpoint import build_hf_model, compute_hf_logprobs
from tests.utils.engine import DEVICE, create_engine, make_prompt

TOKENS = make_prompt(200)
HEAD_DIM = 64
ROTARY_PAIR = [5, 5 + HEAD_DIM // 2]


def save_with_outliers(directory, factors, name="gqa", dtype=torch.float32, indices=ROTARY_PAIR, **overrides):
    """Multiply the channels at `indices` of every head by `factors`, which maps projection names to numbers."""
    model = build_hf_model(name, dtype, head_dim=HEAD_DIM, **overrides)
    for key, tensor in model.named_parameters():
        projection = key.split(".")[-2]
        if projection in factors and not key.endswith("o_proj.bias"):
            channels = tensor.T if projection == "o_proj" else tensor
            channels.unflatten(0, (-1, HEAD_DIM))[:, indices] *= factors[projection]
    model.to(dtype).save_pretrained(directory)


def measure_errors(directory, *kv_dtypes):
    """Return the mean absolute error of the log-probabilities, for each of `kv_dtypes`."""
    expected = compute_hf_logprobs(directory, TOKENS[:-1])
    models = (create_engine(directory, kv_dtype=kv_dtype).model for kv_dtype in kv_dtypes)
    return [float((compute_log_distributions(model, TOKENS) - expected).abs().mean()) for model in models]


@pytest.mark.skipif(DEVICE != "cpu", reason="int16 is the default only on the CPU")
@pytest.mark.parametrize(
    ("factors", "dtype"),
    [
        ({"k_proj": 256, "q_proj": 1 / 256}, torch.float32),
        ({"k_proj": 256, "q_proj": 1 / 256}, torch.float16),
        ({"k_proj": 256}, torch.float32),
        ({"k_proj": 256, "q_proj": 0}, torch.float32),
        ({"k_proj": 1 / 256, "q_proj": 256}, torch.float32),
        ({"v_proj": 256, "o_proj": 1 / 256}, torch.float32),
        ({"v_proj": 256}, torch.float32),
    ],
    ids=str,
)
def test_default_kv_error_is_within_twice_that_of_float16(tmp_path, factors, dtype):
    save_with_outliers(tmp_path, factors, dtype=dtype)
    default_error, float16_error = measure_errors(tmp_path, "auto", "float16")
    assert default_error <= 2 * float16_error


@pytest.mark.skipif(DEVICE != "cpu", reason="int16 is the default only on the CPU")
@pytest.mark.parametrize("factor", [16, 256, 1024])
def test_default_kv_error_with_outlier_in_half_of_a_rotary_pair(tmp_path, factor):
    """The last pair hardly rotates, so its two channels keep their different magnitudes."""
    rope = {"rope_type": "default", "rope_theta": 1e6}
    save_with_outliers(tmp_path, {"k_proj": factor, "q_proj": 1 / factor}, indices=[-1], rope_parameters=rope)
    default_error, float16_error = measure_errors(tmp_path, "auto", "float16")
    assert default_error <= 2 * float16_error


@pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU back end rounds projection inputs this way")
def test_projection_error_does_not_grow_with_outlier_activations(tmp_path):
    """The matrices are large enough for rounded inputs."""
    errors = []
    for factor in (1, 256):
        model = build_hf_model("gqa", torch.bfloat16, hidden_size=384, intermediate_size=768)
        for key, tensor in model.named_parameters():
            if "layernorm" in key:
                tensor[ROTARY_PAIR] *= factor
            elif any(f"{prefix}_proj" in key for prefix in ("q", "k", "v", "gate", "up")):
                tensor[:, ROTARY_PAIR] /= factor
        model.bfloat16().save_pretrained(tmp_path / str(factor))
        errors += measure_errors(tmp_path / str(factor), "auto")
    assert errors[1] <= 1.5 * errors[0]


@pytest.mark.parametrize("name", ["gqa", "mha"], ids=["no bias", "bias"])
def test_int8_kv_error_does_not_grow_with_outliers(tmp_path, name):
    save_with_outliers(tmp_path / "plain", {}, name)
    factors = {"k_proj": 256, "q_proj": 1 / 256, "v_proj": 256, "o_proj": 1 / 256}
    save_with_outliers(tmp_path / "outliers", factors, name)
    assert measure_errors(tmp_path / "outliers", "int8")[0] <= 1.5 * measure_errors(tmp_path / "plain", "int8")[0]


def test_float16_weights_do_not_overflow():
    config = AttentionConfig(num_heads=1, num_kv_heads=1, head_dim=4, scale=1.0, rope=None)
    weight = torch.full((12, 1), 60_000, dtype=torch.float16)
    weight[1:4] = 1
    equalized = equalize_keys(LinearSpec(weight=weight), config).weight.float()
    assert not torch.equal(equalized, weight.float())
    assert torch.equal(equalized[:4] * equalized[4:8], weight[:4].float() * weight[4:8].float())
