"""Every model type against transformers in float32, through prefill and decode."""

import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save_file
from transformers.models.mamba2 import modeling_mamba2

from llama.backends.cpu.codegen.cpu_features import HOST
from tests.llama.parity import assert_matches_transformers, parametrize_backends
from tests.utils.checkpoint import CONFIGS, VOCAB, compute_hf_logprobs, save_checkpoint
from tests.utils.engine import DEVICE, create_engine, make_prompt, make_request, run_requests

LEARNED_POSITION_CHECKPOINT = Path(__file__).parents[1] / "fixtures" / "learned-position-llama"
requires_float32 = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU computes in the checkpoint's precision")
requires_cpu_formats = pytest.mark.skipif(DEVICE != "cpu", reason="tests the CPU back end's number formats")


@parametrize_backends
@pytest.mark.parametrize("name", CONFIGS)
def test_model_type_matches_transformers(checkpoint, name, backend):
    if name == "mamba2-odd" and not hasattr(modeling_mamba2, "Mamba2RMSNormGated"):
        pytest.skip("this release of transformers ignores n_groups in the gated norm")
    assert_matches_transformers(checkpoint(name), make_prompt(300), backend=backend)


@pytest.mark.parametrize("name", ["gqa", "mamba", "mamba2", "hybrid", "qwen3_5", "deepseek-v3", "gemma4"])
def test_checkpoint_output_depends_on_early_tokens(checkpoint, name):
    tokens = make_prompt(40)
    full, truncated = (compute_hf_logprobs(checkpoint(name), part)[-1] for part in (tokens, tokens[-16:]))
    assert (full - truncated).abs().max() > 0.05


@parametrize_backends
@pytest.mark.parametrize("length", [19, 20, 21, 65])
def test_window_boundary_matches_transformers(checkpoint, length, backend):
    assert_matches_transformers(checkpoint("mistral"), make_prompt(length), backend=backend)


@parametrize_backends
@pytest.mark.parametrize("block_size", [1, 4, 64])
@pytest.mark.parametrize("name", ["qwen2-mixed", "hybrid"])
def test_block_size_matches_transformers(checkpoint, name, block_size, backend):
    assert_matches_transformers(checkpoint(name), make_prompt(90), backend=backend, block_size=block_size)


@parametrize_backends
@pytest.mark.parametrize("is_pickled", [False, True])
def test_learned_positions_match_recorded_outputs(tmp_path, is_pickled, backend):
    directory = LEARNED_POSITION_CHECKPOINT
    if is_pickled:
        directory = tmp_path
        shutil.copy(LEARNED_POSITION_CHECKPOINT / "config.json", directory)
        torch.save(load_file(LEARNED_POSITION_CHECKPOINT / "model.safetensors"), directory / "pytorch_model.bin")
    engine = create_engine(directory, backend=backend, kv_dtype="float32")
    for case in json.loads((LEARNED_POSITION_CHECKPOINT / "expected.json").read_text()):
        (output,) = run_requests(engine, make_request(case["prompt"], len(case["greedy_ids"])))
        assert output.token_ids == case["greedy_ids"]
        assert [entry.logprob for entry in output.logprobs] == pytest.approx(case["logprobs"], abs=2e-5)


@requires_float32
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gqa", "odd", "mamba"])
def test_16_bit_checkpoint_matches_transformers(checkpoint, name, dtype):
    assert_matches_transformers(checkpoint(name, dtype), make_prompt(70))


@requires_float32
@pytest.mark.parametrize(
    ("name", "dtype", "kv_dtype"),
    [("gqa", torch.bfloat16, "float32"), ("mamba", torch.bfloat16, "auto"), ("gqa", torch.float32, "float32")],
)
def test_large_matrices_are_stored_losslessly(tmp_path, name, dtype, kv_dtype):
    """They are compressed where the host supports it. Tiny, huge and zero weights are outside the compressed range."""
    file = (
        save_checkpoint(name, tmp_path, dtype, hidden_size=384, vocab_size=256, intermediate_size=768)
        / "model.safetensors"
    )
    tensors = load(file.read_bytes())
    for tensor in (tensor for key, tensor in tensors.items() if "proj.weight" in key or "embed" in key):
        tensor.view(-1)[::1999] = 0
        tensor.view(-1)[5::4001] = 1e-12
        tensor.view(-1)[7::20011] = -3
    save_file(tensors, file, {"format": "pt"})
    assert_matches_transformers(tmp_path, make_prompt(70), 1e-3, kv_dtype=kv_dtype)
    if DEVICE == "cpu" and HOST.supports_compression(str(dtype).removeprefix("torch.")):
        assert create_engine(tmp_path).model.ops.weights_bytes < 0.95 * file.stat().st_size


@requires_cpu_formats
@pytest.mark.parametrize(("weights", "tolerance"), [("auto", 0.1), ("int8", 0.6)])
def test_rounded_inputs_stay_close(tmp_path, weights, tolerance):
    """The sizes are large enough for rounded inputs and several row blocks, and none is a multiple of a tile."""
    save_checkpoint("gqa", tmp_path, torch.bfloat16, hidden_size=392, intermediate_size=2100)
    assert_matches_transformers(tmp_path, make_prompt(403), tolerance, kv_dtype="auto", weights=weights)


@requires_cpu_formats
def test_int8_accumulators_do_not_overflow(tmp_path):
    """Worst case: each Hadamard-rotated embedding is constant where nonzero, and multiplies itself in the head."""
    file = save_checkpoint("gqa", tmp_path) / "model.safetensors"
    tensors = load(file.read_bytes())
    for key, tensor in tensors.items():
        if key.endswith(("o_proj.weight", "down_proj.weight", "model.norm.weight")):
            tensor.fill_(1 if "norm" in key else 0)
    rotated = (torch.rand(VOCAB, 32) < torch.rand(VOCAB, 1)).repeat_interleave(2, 1).float()
    rotated[:, :2] = 1
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6)
    tensors["model.embed_tokens.weight"] = torch.nn.functional.normalize(rotated @ hadamard)
    save_file(tensors, file, {"format": "pt"})
    assert_matches_transformers(tmp_path, make_prompt(200), 0.15, weights="int8")


@pytest.mark.parametrize("scale", [1e-6, 1e-2, 1e2, 1e6])
@pytest.mark.parametrize("channels", [slice(None), slice(None, None, 3)], ids=["all", "some"])
def test_weights_of_uneven_magnitude_keep_their_precision(tmp_path, channels, scale):
    """Scales float32 weights by `scale` and the next projection's by 1 / `scale`, so the logits are unchanged."""
    file = save_checkpoint("gqa", tmp_path) / "model.safetensors"
    tensors = load(file.read_bytes())
    for key, tensor in tensors.items():
        if "up_proj" in key or "input_layernorm" in key:
            tensor[channels] *= scale
        if any(f"{prefix}_proj" in key for prefix in ("down", "q", "k", "v")):
            tensor[:, channels] /= scale
    save_file(tensors, file, {"format": "pt"})
    assert_matches_transformers(tmp_path, make_prompt(40))


@requires_cpu_formats
@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_default_kv_dtype_keeps_its_precision_at_any_scale(tmp_path, scale):
    """float16 has no such range. The values point along one axis, which is where integer sums come nearest overflow."""
    file = save_checkpoint("gqa", tmp_path) / "model.safetensors"
    tensors = load(file.read_bytes())
    for key, tensor in tensors.items():
        if "k_proj" in key or "v_proj" in key:
            tensor *= scale
        elif "q_proj" in key or "o_proj" in key:
            tensor *= 1 / scale
    tensors["model.layers.0.self_attn.v_proj.weight"][1:16] = 0
    save_file(tensors, file, {"format": "pt"})
    assert_matches_transformers(tmp_path, make_prompt(300), 1e-2, kv_dtype="auto")
