"""AWQ, GPTQ, compressed-tensors and FP8 checkpoints.

The fixture has a 64 × 64 module for each format, packed by AutoAWQ 0.2.9, AutoGPTQ 0.7.1 or compressed-tensors 0.21,
and the weight that the same library dequantizes it to. "gptq-v2" is "gptq" after GPTQModel's addition to `qzeros`.
"""

import json
import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cache.common.errors import UserError
from llama.backends.op_specs import LinearSpec
from llama.backends.quantized_weights import Int4Weight, dequantize
from llama.checkpoint.weights import CheckpointWeights
from llama.layers.builder import map_outputs
from llama.models import read_config
from tests.llama.parity import assert_matches_transformers, parametrize_backends
from tests.utils.checkpoint import save_checkpoint
from tests.utils.engine import create_engine, make_prompt

FIXTURE = Path(__file__).parents[1] / "fixtures" / "quantized-modules.safetensors"
MODULE = "model.layers.0.self_attn.q_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def describe_compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


INT4_FORMATS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
    "gptq": GPTQ,
    "gptq-v2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "packed-asymmetric": describe_compressed("pack-quantized", num_bits=4, strategy="group", group_size=32),
    "packed-channel": describe_compressed("pack-quantized", num_bits=4, strategy="channel"),
}
FORMATS = INT4_FORMATS | {
    "gptq-act-order": GPTQ | {"desc_act": True},
    "gptq-8": GPTQ | {"bits": 8},
    "int8-channel": describe_compressed("int-quantized", num_bits=8, strategy="channel"),
    "float8-tensor": describe_compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "float8-block": {"quant_method": "fp8", "weight_block_size": [48, 32]},
}


def load_module(name):
    """Return the module's stored tensors and its dequantized weight."""
    tensors = {key.partition("/")[2]: value for key, value in load_file(FIXTURE).items() if key.startswith(f"{name}/")}
    if FORMATS[name]["quant_method"] == "fp8":
        tensors["weight_scale_inv"] = tensors.pop("weight_scale")
        tensors["input_scale"] = torch.ones(1)
    return tensors, tensors.pop("expected").float()


def save_quantized(directory, name, model="mha", changes=(), **settings):
    """Save a model whose 64 × 64 projections are all the module `name`. Return it, and its dequantized equivalent."""
    overrides = {"num_key_value_heads": 4, "moe_intermediate_size": 64, "intermediate_size": 64}
    dense_directory = save_checkpoint(model, directory / "dense", **overrides)
    dense = load_file(dense_directory / "model.safetensors")
    parameters, expected = load_module(name)
    parameters = {key: value for key, value in (parameters | dict(changes)).items() if value is not None}
    quantized = {}
    for key, tensor in dense.items():
        if key.endswith("_proj.weight"):
            dense[key] = expected.clone()
            quantized |= {key.removesuffix("weight") + leaf: value.clone() for leaf, value in parameters.items()}
        else:
            quantized[key] = tensor
    save_file(quantized, directory / "model.safetensors")
    save_file({key: tensor.clone() for key, tensor in dense.items()}, dense_directory / "model.safetensors")
    config = json.loads((dense_directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"quantization_config": FORMATS[name] | settings}))
    return directory, dense_directory


def read_module(directory):
    weights = CheckpointWeights(read_config(directory), torch.device("cpu"), directory)
    weights.check_unused_tensors()
    return weights.read_weight(f"{MODULE}.weight")


@pytest.mark.parametrize("name", FORMATS)
def test_module_has_the_weight_that_its_library_dequantizes(tmp_path, caplog, name):
    with caplog.at_level(logging.INFO):
        weight = read_module(save_quantized(tmp_path, name)[0])
    assert torch.equal(dequantize(weight), load_module(name)[1])
    assert isinstance(weight, Int4Weight) == (name in INT4_FORMATS)
    assert ("Widening" in caplog.text) == (name not in INT4_FORMATS)


@parametrize_backends
@pytest.mark.parametrize(("name", "model"), [("awq", "mha"), ("gptq", "qwen3-moe"), ("float8-block", "mha")])
def test_quantized_model_matches_transformers(tmp_path, name, model, backend):
    directory, dense_directory = save_quantized(tmp_path, name, model)
    tolerance = 0.15 if backend == "auto" and name in INT4_FORMATS else 5e-4  # the 4-bit kernel rounds its inputs
    assert_matches_transformers(directory, make_prompt(40), tolerance, dense_directory, backend=backend)


def test_equalization_keeps_4_bit_weights_exact(tmp_path):
    scales = load_module("gptq")[0]["scales"]
    factors = 2.0 ** (torch.arange(64) % 4 - 3)
    directory, dense_directory = save_quantized(tmp_path, "gptq")
    module = "model.layers.0.self_attn.k_proj"
    for path, key, tensor in (
        (directory, f"{module}.scales", scales * factors),
        (dense_directory, f"{module}.weight", load_module("gptq")[1] * factors[:, None]),
    ):
        tensors = {name: stored.clone() for name, stored in load_file(path / "model.safetensors").items()}
        save_file(tensors | {key: tensor}, path / "model.safetensors")
    assert_matches_transformers(directory, make_prompt(40), 0.15, dense_directory, backend="reference", kv_dtype="int8")


@pytest.mark.parametrize(
    ("function", "stays_4_bit"),
    [
        (lambda rows: rows.flip(0), True),
        (lambda rows: rows.repeat_interleave(2, 0), True),
        (lambda rows: (rows[:32] + rows[32:]) / 2, False),
        (lambda rows: rows * 1.0001, False),
    ],
)
def test_mapped_outputs_stay_4_bit_only_if_rows_are_selected(tmp_path, function, stays_4_bit):
    weight = read_module(save_quantized(tmp_path, "awq")[0])
    mapped = map_outputs(LinearSpec(weight=weight), function).weight
    assert torch.equal(dequantize(mapped), function(dequantize(weight)))
    assert isinstance(mapped, Int4Weight) == stays_4_bit


@pytest.mark.parametrize(
    ("name", "changes", "settings", "message"),
    [
        ("awq", {}, {"version": "gemv"}, "version is 'gemv'"),
        ("awq", {"qzeros": None}, {}, "q_proj .* qzeros is missing"),
        ("gptq", {}, {"bits": 3}, "bits 3 is not supported"),
        ("gptq", {}, {"bits": 8}, "qzeros has 16 words"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ("gptq", {"g_idx": torch.arange(64)}, {}, "g_idx must give"),
        ("gptq", {"scales": torch.full((2, 64), torch.nan)}, {}, "contains NaN"),
        ("gptq", {"scales": None}, {}, "q_proj.weight, which is missing"),
        ("packed-channel", {}, {"format": "nvfp4-pack-quantized"}, "'nvfp4-pack-quantized' is not supported"),
        ("packed-channel", {}, {"transform_config": {"config_groups": {}}}, "transform_config is not supported"),
        ("float8-tensor", {"weight_scale": None}, {}, "is torch.float8_e4m3fn"),
    ],
    ids=str,
)
def test_invalid_quantized_checkpoint_is_rejected_with_its_cause(tmp_path, name, changes, settings, message):
    directory, _ = save_quantized(tmp_path, name, changes=changes, **settings)
    with pytest.raises(UserError, match=message):
        create_engine(directory, backend="reference")
