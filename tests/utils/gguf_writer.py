"""Writes tiny GGUF files with the gguf package's writer, quantizers and table of tensor names."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.utils.checkpoint import build_hf_model, get_settings

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "gemma4_text": gguf.MODEL_ARCH.GEMMA4,
}


def write_gguf(path, architecture, metadata, tensors=(), **options):
    """`tensors` has a name, stored data and a ggml type for each tensor. A value of None omits its key."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key.format(arch=architecture), value, gguf.GGUFValueType.get_type(value))
    for name, data, ggml_type in tensors:
        writer.add_tensor(name, data, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_gguf(directory, name, type_name="Q4_0", metadata=(), split_max_tensors=0, **overrides):
    """Return the path of the model `name` as a GGUF file, and a directory with the same weights dequantized."""
    model = build_hf_model(name, **overrides)
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = []
    scalars = [(f"{key}.weight", buffer) for key, buffer in model.named_buffers() if key.endswith("layer_scalar")]
    for key, parameter in [*model.named_parameters(), *scalars]:
        rows = torch.arange(len(parameter))
        if config.model_type == "llama" and key.split(".")[-2] in ("q_proj", "k_proj"):
            rows = rows.view(-1, 2, config.head_dim // 2).mT.flatten()
        ggml_type = GGMLQuantizationType[type_name if parameter.ndim == 2 else "F32"]
        data = quants.quantize(parameter[rows].numpy(), ggml_type)
        parameter[rows] = torch.from_numpy(quants.dequantize(data, ggml_type))
        if config.model_type == "gemma3_text" and key.endswith("norm.weight"):
            data = data + 1
        tensors.append((names.get_name(key, try_suffixes=(".weight", ".bias")), data, ggml_type))
    if config.rope_parameters.get("rope_type") == "llama3":
        unscaled = config.rope_parameters["rope_theta"] ** -np.linspace(0, 1, config.head_dim // 2, endpoint=False)
        factors = unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
        tensors.append(("rope_freqs.weight", factors.astype(np.float32), GGMLQuantizationType.F32))
    if config.model_type == "gemma4_text":
        factors = np.array([1] * 4 + [1e30] * 12, np.float32)  # a quarter of the 16 pairs rotate
        tensors.append(("rope_freqs.weight", factors, GGMLQuantizationType.F32))
    model.save_pretrained(directory / "dense")
    path = directory / "model.gguf"
    metadata = _describe_config(config, get_settings(name, **overrides)) | dict(metadata)
    write_gguf(path, gguf.MODEL_ARCH_NAMES[architecture], metadata, tensors, split_max_tensors=split_max_tensors)
    return min(directory.glob("*.gguf")), directory / "dense"


def _describe_config(config, settings):
    keys = gguf.Keys
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    metadata = {
        keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        keys.Attention.HEAD_COUNT: config.num_attention_heads,
        keys.Attention.HEAD_COUNT_KV: settings["num_key_value_heads"],
        keys.Attention.KEY_LENGTH: settings.get("global_head_dim", settings.get("head_dim")),
        keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        keys.Rope.FREQ_BASE: rope["rope_theta"],
    }
    if rope["rope_type"] in ("linear", "yarn"):
        metadata[keys.Rope.SCALING_TYPE] = rope["rope_type"]
        metadata[keys.Rope.SCALING_FACTOR] = rope["factor"]
        metadata[keys.Rope.SCALING_ORIG_CTX_LEN] = rope.get("original_max_position_embeddings")
    if config.model_type == "gemma4_text":
        num_shared = config.num_kv_shared_layers
        size = config.intermediate_size
        metadata[keys.LLM.FEED_FORWARD_LENGTH] = [size] * (config.num_hidden_layers - num_shared) + [
            2 * size
        ] * num_shared
        metadata[keys.LLM.FINAL_LOGIT_SOFTCAPPING] = config.final_logit_softcapping
        metadata[keys.LLM.EMBD_LENGTH_PER_LAYER_INP] = config.hidden_size_per_layer_input
        metadata[keys.Attention.SHARED_KV_LAYERS] = num_shared
        metadata[keys.Attention.KEY_LENGTH_SWA] = settings["head_dim"]
    if config.model_type.startswith("gemma"):
        metadata[keys.Attention.SLIDING_WINDOW] = config.sliding_window
        metadata[keys.Attention.SLIDING_WINDOW_PATTERN] = [kind != "full_attention" for kind in config.layer_types]
        metadata[keys.Rope.FREQ_BASE_SWA] = config.rope_parameters["sliding_attention"]["rope_theta"]
    return metadata
