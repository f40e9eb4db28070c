"""Converts a checkpoint to GGUF, for timing only: there is no tokenizer, and only the benchmark's models are covered.

A mixture of experts must compute the same function as the checkpoint, because its routing determines its speed.
"""

from pathlib import Path

import gguf
import numpy as np
import torch

from llama.checkpoint.weights import CheckpointWeights
from llama.config import AttentionConfig, DeltaNetConfig, ModelConfig, MoEConfig, ShortConvConfig, SSMConfig
from llama.models import read_config

GGML_TYPES = {"16-bit": "F16", "8-bit": "Q8_0", "4-bit": "Q4_0", "float32": "F32"}
Q8_BLOCK_SIZE = 32
FLOAT32_SUFFIXES = (".A_log", ".router.weight")  # of the matrices that llama.cpp's own converter keeps in float32
#: The architectures in which llama.cpp rotates adjacent elements of a head, not its two halves.
INTERLEAVED_ROPE_ARCHITECTURES = ("llama", "granitemoe", "granitehybrid")
MROPE_SECTIONS = [11, 11, 10, 0]  # Qwen3.5's. For text, all sections have the same position

#: Parts of the checkpoint's names, and their replacements that `gguf` can map. Two replacements split a tensor in half.
RENAMES = {
    "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
    "shared_mlp.output_linear": ("mlp.down_proj",),
    "block_sparse_moe.experts.gate_up_proj": ("mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight"),
    "block_sparse_moe.experts.down_proj": ("mlp.experts.down_proj.weight",),
    "block_sparse_moe.router": ("mlp.gate",),
    "dt_bias": ("dt_proj.bias",),
}


def write_gguf(checkpoint: Path, weight_precision: str, output_path: Path) -> None:
    config = read_config(checkpoint)
    architecture_name = _get_architecture_name(config)
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture_name)
    name_map = gguf.get_tensor_name_map(architecture, len(config.mixers))
    partial_path = output_path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial_path, architecture_name)
    _add_metadata(writer, config)
    weights = CheckpointWeights(config, torch.device("cpu"), checkpoint)
    for stored_name, spec in weights.specs.items():
        is_matrix = len(spec.shape) > 1 and 1 not in spec.shape and not stored_name.endswith(FLOAT32_SUFFIXES)
        values = weights[stored_name].float().squeeze().numpy()
        if spec.initializer == "norm":
            values = values + config.norm_offset
        for name, tensor in _rename_tensor(stored_name, _convert_values(config, stored_name, values)).items():
            type_name = GGML_TYPES[weight_precision] if is_matrix and tensor.shape[-1] % Q8_BLOCK_SIZE == 0 else "F32"
            dtype = gguf.GGMLQuantizationType[type_name]
            gguf_name = name_map.get_name(name, (".weight", ".bias"))
            assert gguf_name, name
            writer.add_tensor(gguf_name, gguf.quantize(tensor, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial_path.rename(output_path)


def _find_moe(config: ModelConfig) -> MoEConfig | None:
    return next((block.body for _, block in config.iter_blocks() if isinstance(block.body, MoEConfig)), None)


def _get_architecture_name(config: ModelConfig) -> str:
    match config.recurrent:
        case SSMConfig(kind=kind):
            return "granitehybrid" if config.attention else kind
        case DeltaNetConfig():
            return "qwen35"
        case ShortConvConfig():
            return "lfm2"
    if _find_moe(config):
        return "granitemoe"
    return "gemma3" if config.norm_offset else "llama"


def _convert_values(config: ModelConfig, name: str, values: np.ndarray) -> np.ndarray:
    """Return the checkpoint's tensor `name` in the form that llama.cpp expects."""
    if config.ssm and config.ssm.kind == "mamba2":
        if name.endswith((".A_log", ".D")):
            values = values.reshape(-1, 1)
        elif name.endswith((".mixer.norm.weight", ".mamba.norm.weight")):
            values = values.reshape(config.ssm.num_groups, -1)
    if name.endswith(".A_log"):
        return -np.exp(values)
    is_rotated = name.endswith((".q_proj.weight", ".k_proj.weight"))
    if config.attention and is_rotated and _get_architecture_name(config) in INTERLEAVED_ROPE_ARCHITECTURES:
        halves = values.reshape(-1, 2, config.attention.head_dim // 2, config.hidden_size)
        return halves.swapaxes(1, 2).reshape(values.shape)
    return values


def _rename_tensor(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    for pattern, replacements in RENAMES.items():
        if pattern in name:
            parts = np.split(values, len(replacements), axis=max(0, values.ndim - 2))
            return {name.replace(pattern, new): part for new, part in zip(replacements, parts, strict=True)}
    return {name: values}


def _add_metadata(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    moe = _find_moe(config)
    feed_forward = config.mlp or moe
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(len(config.mixers))
    writer.add_context_length(config.trained_context or 1 << 20)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(feed_forward.intermediate_size if feed_forward else 0)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_head_count(config.attention.num_heads if config.attention else 0)
    if config.attention:
        _add_attention_metadata(writer, config, config.attention)
    _add_recurrent_metadata(writer, config)
    if moe:
        writer.add_expert_count(moe.routing.num_experts)
        writer.add_expert_used_count(moe.routing.top_k)
    if config.attention and _get_architecture_name(config).startswith("granite"):
        writer.add_embedding_scale(config.embedding_scale)
        writer.add_attention_scale(config.attention.scale)
        writer.add_residual_scale(config.residual_scale)
        writer.add_logit_scale(1 / config.logit_scale)


def _add_attention_metadata(writer: gguf.GGUFWriter, config: ModelConfig, attention: AttentionConfig) -> None:
    kv_head_counts = [mixer.num_kv_heads if isinstance(mixer, AttentionConfig) else 0 for mixer in config.mixers]
    # llama.cpp finds Qwen3.5's attention layers from their interval, and other models' from their head counts.
    if isinstance(config.recurrent, DeltaNetConfig):
        writer.add_head_count_kv(attention.num_kv_heads)
        writer.add_full_attention_interval(config.mixers.index(attention) + 1)
        writer.add_rope_dimension_sections(MROPE_SECTIONS)
    else:
        writer.add_head_count_kv(kv_head_counts)
    writer.add_key_length(attention.head_dim)
    writer.add_value_length(attention.head_dim)
    writer.add_rope_dimension_count(int(attention.head_dim * (attention.rope.fraction if attention.rope else 1)))
    writer.add_rope_scaling_finetuned(attention.rope is not None)
    for mixer in set(config.kv_mixers):
        if mixer.window:
            writer.add_sliding_window(mixer.window)
        elif mixer.rope:
            writer.add_rope_freq_base(mixer.rope.theta)


def _add_recurrent_metadata(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    mixer = config.recurrent
    if isinstance(mixer, ShortConvConfig):
        writer.add_shortconv_l_cache(mixer.conv_kernel)
    elif mixer:
        writer.add_ssm_inner_size(mixer.num_channels)
        writer.add_ssm_state_size(mixer.state_size)
        writer.add_ssm_conv_kernel(mixer.conv_kernel)
        if isinstance(mixer, DeltaNetConfig):
            writer.add_ssm_time_step_rank(mixer.num_value_heads)
            writer.add_ssm_group_count(mixer.num_key_heads)
        else:
            writer.add_ssm_time_step_rank(mixer.dt_rank or mixer.num_heads)
            writer.add_ssm_group_count(mixer.num_groups)
