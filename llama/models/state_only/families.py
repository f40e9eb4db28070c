"""One parser for each state-only family."""

from dataclasses import replace
from typing import Any

from cache.common.errors import UserError
from cache.common.math import ceil_div
from llama.checkpoint.config_reader import ConfigReader
from llama.config import AttentionConfig, DeltaNetConfig, MLPConfig, ModelConfig
from llama.models import deepseek_v2, deepseek_v3, llama
from llama.models.state_only import blocks


def parse_deepseek_v32(reader: ConfigReader) -> ModelConfig:
    """DeepSeek V3, with an indexer in each layer."""
    return _parse_indexed_latent_model(reader, [True] * reader.get_num_layers())


def parse_glm_moe_dsa(reader: ConfigReader) -> ModelConfig:
    """Like DeepSeek V3.2, but a "shared" layer reuses an earlier layer's selection, and so stores no indexer keys."""
    period = reader.get_int("index_topk_freq", 1)
    offset = reader.get_int("index_skip_topk_offset", 2, minimum=0)
    types: Any = [
        "shared" if max(index - offset + 1, 0) % period else "full" for index in range(reader.get_num_layers())
    ]
    if pattern := reader.values.get("index_topk_pattern"):
        types = (
            [{"F": "full", "S": "shared"}.get(letter) for letter in pattern] if isinstance(pattern, str) else pattern
        )
    return _parse_indexed_latent_model(
        reader, blocks.parse_layer_flags(reader, "indexer_types", "full", "shared", types)
    )


def _parse_indexed_latent_model(reader: ConfigReader, has_indexer: list[bool]) -> ModelConfig:
    return blocks.add_indexers(
        deepseek_v3.parse_config(reader),
        has_indexer,
        num_heads=reader.get_int("index_n_heads"),
        key_dim=reader.get_int("index_head_dim"),
        query_rank=reader.get_int("q_lora_rank"),
    )


def parse_gemma2(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_defaults({"tie_word_embeddings": True, "head_dim": 256})
    mixers = blocks.parse_windowed_attention(reader, llama.list_periodic_types(reader, 2, "sliding_attention"))
    mlp = MLPConfig(intermediate_size=reader.get_int("intermediate_size"))
    return blocks.build_model_config(reader, mixers, [mlp] * len(mixers))


def parse_glm4_moe(reader: ConfigReader) -> ModelConfig:
    shared_size = reader.get_int("n_shared_experts", minimum=0) * reader.get_int("moe_intermediate_size")
    moe = blocks.parse_moe(reader, "n_routed_experts", "moe_intermediate_size", shared_size)
    is_sparse = blocks.flag_layers_from(reader, reader.get_int("first_k_dense_replace", minimum=0))
    mixers = [blocks.parse_attention(reader)] * len(is_sparse)
    return blocks.build_model_config(reader, mixers, blocks.list_feed_forwards(reader, moe, is_sparse))


def parse_gpt_oss(reader: ConfigReader) -> ModelConfig:
    """Its attention sinks are learned logits, which take no state."""
    reader = reader.apply_defaults({"head_dim": 64})
    mixers = blocks.parse_windowed_attention(reader, llama.list_periodic_types(reader, 2, "sliding_attention"))
    moe = blocks.parse_moe(reader, "num_local_experts", "intermediate_size")
    return blocks.build_model_config(reader, mixers, [moe] * len(mixers))


def parse_kimi_linear(reader: ConfigReader) -> ModelConfig:
    """Latent attention between layers of Kimi Delta Attention, whose state has the shape of Gated DeltaNet's."""
    section = reader.get_section("linear_attn_config")
    num_heads = section.get_int("num_heads")
    head_dim = section.get_int("head_dim")
    delta_net = DeltaNetConfig(
        num_key_heads=num_heads,
        num_value_heads=num_heads,
        key_dim=head_dim,
        value_dim=head_dim,
        conv_kernel=section.get_int("short_conv_kernel_size", minimum=2),
    )
    attention = deepseek_v2.parse_attention(reader)
    layer_numbers = range(1, reader.get_num_layers() + 1)
    delta_net_numbers = section.get_int_list("kda_layers", [])
    if sorted(delta_net_numbers + section.get_int_list("full_attn_layers", [])) != list(layer_numbers):
        raise UserError(f"kda_layers and full_attn_layers must together list the layers from 1 to {len(layer_numbers)}")
    mixers = [delta_net if number in delta_net_numbers else attention for number in layer_numbers]

    shared_size = reader.get_int("num_shared_experts", minimum=0) * reader.get_int("moe_intermediate_size")
    moe = blocks.parse_moe(reader, "num_experts", "moe_intermediate_size", shared_size, "num_experts_per_token")
    moe = replace(moe, latent_size=reader.get_optional_int("routed_expert_hidden_size"))
    is_sparse = blocks.flag_layers_from(reader, reader.get_int("first_k_dense_replace", minimum=0))
    return blocks.build_model_config(
        reader, mixers, blocks.list_feed_forwards(reader, moe, is_sparse), "block_sparse_moe"
    )


def parse_llama4(reader: ConfigReader) -> ModelConfig:
    """Layers with rotary positions attend within chunks. One holds at most a chunk, as a window of that size does."""
    reader = reader.apply_defaults({"attention_chunk_size": 8192, "head_dim": 128})
    indices = range(reader.get_num_layers())
    attention = blocks.parse_attention(reader)
    chunked_attention = replace(attention, window=reader.get_optional_int("attention_chunk_size"))
    if reader.values.get("layer_types"):
        is_chunked = blocks.parse_layer_flags(reader, "layer_types", "chunked_attention", "full_attention")
    elif reader.values.get("no_rope_layers"):
        is_chunked = blocks.parse_layer_flags(reader, "no_rope_layers", 1, 0)
    else:
        is_chunked = [(index + 1) % reader.get_int("no_rope_layer_interval", 4) != 0 for index in indices]
    mixers = [chunked_attention if flag else attention for flag in is_chunked]

    step = reader.get_int("interleave_moe_layer_step", 1)
    sparse_indices = reader.get_int_list("moe_layers", list(indices[step - 1 :: step]))
    moe = blocks.parse_moe(reader, "num_local_experts", "intermediate_size", reader.get_int("intermediate_size"))
    is_sparse = [index in sparse_indices for index in indices]
    feed_forwards = blocks.list_feed_forwards(reader, moe, is_sparse, "intermediate_size_mlp")
    return blocks.build_model_config(reader, mixers, feed_forwards, "feed_forward")


def parse_mimo_v2(reader: ConfigReader) -> ModelConfig:
    """Its keys are wider than its values. Their mean width gives the same bytes and the same parameters."""
    mean_head_dim = ceil_div(reader.get_int("head_dim") + reader.get_int("v_head_dim"), 2)
    attention = replace(blocks.parse_attention(reader), head_dim=mean_head_dim)
    window = reader.get_int("sliding_window")
    if num_previous_tokens := reader.get_optional_int("sliding_window_size"):
        window = num_previous_tokens + 1
    num_window_kv_heads = reader.get_int("swa_num_key_value_heads", 2 * attention.num_kv_heads)
    windowed_attention = replace(attention, num_kv_heads=num_window_kv_heads, window=window)
    if reader.values.get("layer_types"):
        is_windowed = blocks.parse_layer_flags(reader, "layer_types", "sliding_attention", "full_attention")
    else:
        is_windowed = blocks.parse_layer_flags(reader, "hybrid_layer_pattern", 1, 0)
    mixers = [windowed_attention if flag else attention for flag in is_windowed]
    moe = blocks.parse_moe(reader, "n_routed_experts", "moe_intermediate_size")
    is_sparse = blocks.parse_layer_flags(reader, "moe_layer_freq", 1, 0, blocks.flag_layers_from(reader, 1))
    return blocks.build_model_config(reader, mixers, blocks.list_feed_forwards(reader, moe, is_sparse))


def parse_minimax_m2(reader: ConfigReader) -> ModelConfig:
    num_layers = reader.get_num_layers()
    attention = blocks.parse_attention(reader.apply_defaults({"head_dim": 128}))
    moe = blocks.parse_moe(reader, "num_local_experts", "intermediate_size")
    return blocks.build_model_config(reader, [attention] * num_layers, [moe] * num_layers, "block_sparse_moe")


def parse_minimax_m3(reader: ConfigReader) -> ModelConfig:
    """Grouped-query attention, which an indexer makes sparse after the first layers."""
    moe = blocks.parse_moe(reader, "num_local_experts", "intermediate_size", reader.get_int("shared_intermediate_size"))
    is_sparse = blocks.parse_layer_flags(reader, "moe_layer_freq", 1, 0)
    feed_forwards = blocks.list_feed_forwards(reader, moe, is_sparse, "dense_intermediate_size")
    mixers = [blocks.parse_attention(reader)] * len(is_sparse)
    section = reader.get_section("sparse_attention_config").apply_defaults({"num_hidden_layers": len(mixers)})
    has_indexer = blocks.parse_layer_flags(section, "sparse_attention_freq", 1, 0)
    if blocks.parse_layer_flags(section, "sparse_disable_index_value", 1, 0, has_indexer) != has_indexer:
        raise UserError("sparse_disable_index_value leaves an indexer with values, whose state has no formula here")
    return blocks.add_indexers(
        blocks.build_model_config(reader, mixers, feed_forwards, "block_sparse_moe"),
        has_indexer,
        num_heads=section.get_int("sparse_num_index_heads"),
        key_dim=section.get_int("sparse_index_dim"),
        query_rank=None,
    )


def parse_nemotron_nas(reader: ConfigReader) -> ModelConfig:
    """A Llama in which each layer has its own number of KV heads and its own MLP width, or lacks either block."""
    layer_values = reader.get_typed("block_configs", list, "a list")
    if len(layer_values) != reader.get_num_layers() or not all(isinstance(values, dict) for values in layer_values):
        raise UserError(f"block_configs must have an object for each of the {reader.get_num_layers()} layers")
    layers = list(map(ConfigReader, layer_values))
    mixers = [_parse_nas_attention(reader, layer.get_section("attention")) for layer in layers]
    feed_forwards = [_parse_nas_mlp(reader, layer.get_section("ffn")) for layer in layers]
    return blocks.build_model_config(reader, mixers, feed_forwards)


def _parse_nas_attention(reader: ConfigReader, section: ConfigReader) -> AttentionConfig | None:
    for key in ("window_length", "num_sink_tokens", "replace_with_linear"):
        if section.values.get(key):
            raise UserError(f"{key} in block_configs has no formula here")
    if section.get_bool("no_op"):
        return None
    num_kv_heads = reader.get_int("num_attention_heads") // section.get_int("n_heads_in_group")
    return blocks.parse_attention(ConfigReader(reader.values | {"num_key_value_heads": num_kv_heads}))


def _parse_nas_mlp(reader: ConfigReader, section: ConfigReader) -> MLPConfig | None:
    if section.get_bool("no_op"):
        return None
    size = int(2 * section.get_float("ffn_mult") * reader.get_int("hidden_size") / 3)
    return MLPConfig(intermediate_size=256 * ceil_div(size, 256))


def parse_step3(reader: ConfigReader) -> ModelConfig:
    reader = reader.apply_aliases(
        {
            "num_attention_groups": "num_key_value_heads",
            "moe_num_experts": "num_experts",
            "moe_top_k": "num_experts_per_tok",
        }
    )
    mixers = blocks.parse_windowed_attention(reader, ["full_attention"] * reader.get_num_layers())
    moe = blocks.parse_moe(reader, "num_experts", "moe_intermediate_size", reader.get_int("share_expert_dim"))
    is_sparse = blocks.flag_layers_from(reader, reader.get_int("first_k_dense_replace", 3, minimum=0))
    return blocks.build_model_config(reader, mixers, blocks.list_feed_forwards(reader, moe, is_sparse), "moe")
