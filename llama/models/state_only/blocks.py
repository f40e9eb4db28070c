"""The parts from which the state-only families are put together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.config import (
    AttentionConfig,
    BlockConfig,
    FeedForwardConfig,
    LatentAttentionConfig,
    LayerConfig,
    MixerConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
    RopeConfig,
    TensorSpecs,
)
from llama.config.tensors import describe_linear
from llama.models import experts, llama

ROPE = RopeConfig(kind="default", theta=10_000.0)  # the frequencies don't affect any size


@dataclass(frozen=True, kw_only=True)
class IndexerConfig(LatentAttentionConfig):
    """The indexer of sparse attention, which selects the tokens to attend to. It stores one key for each token."""

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        specs = describe_linear("q_proj", self.num_heads * self.rank, self.query_rank or hidden_size)
        return specs | describe_linear("k_proj", self.rank, hidden_size)


def add_indexers(
    config: ModelConfig, has_indexer: Sequence[bool], num_heads: int, key_dim: int, query_rank: int | None
) -> ModelConfig:
    """Return `config` with an indexer in each layer for which `has_indexer` is true."""
    indexer = IndexerConfig(
        num_heads=num_heads,
        rank=key_dim,
        query_rank=query_rank,
        nope_dim=key_dim,
        rope_dim=0,
        value_dim=0,
        scale=1.0,
        rope=ROPE,
    )
    block = BlockConfig(name="self_attn.indexer", body=indexer)
    layers = [
        (*layer, block) if is_indexed else layer for layer, is_indexed in zip(config.layers, has_indexer, strict=True)
    ]
    return replace(config, layers=tuple(layers))


def remove_indexers(config: ModelConfig) -> ModelConfig:
    """Return `config` with dense attention in place of any sparse attention."""
    layers = [tuple(block for block in layer if not isinstance(block.body, IndexerConfig)) for layer in config.layers]
    return replace(config, layers=tuple(layers))


def parse_attention(reader: ConfigReader) -> AttentionConfig:
    """`num_key_value_heads` is required, since its default differs between families."""
    reader.get_int("num_key_value_heads")
    return llama.parse_attention(reader, ROPE)


def parse_windowed_attention(reader: ConfigReader, default_types: list[str]) -> list[AttentionConfig]:
    """Return each layer's attention, according to `layer_types` and `sliding_window`."""
    attention = parse_attention(reader)
    is_windowed = parse_layer_flags(reader, "layer_types", "sliding_attention", "full_attention", default_types)
    return [replace(attention, window=reader.get_int("sliding_window")) if flag else attention for flag in is_windowed]


def parse_layer_flags(
    reader: ConfigReader, key: str, true_value: Any, false_value: Any, default: Any = None
) -> list[bool]:
    """Read a list with one of two values for each layer. Further entries describe multi-token prediction."""
    num_layers = reader.get_num_layers()
    values = reader.get_typed(key, list, "a list", default)[:num_layers]
    if len(values) < num_layers or any(value not in (true_value, false_value) for value in values):
        raise UserError(f"{key} must give each of the {num_layers} layers {true_value!r} or {false_value!r}")
    return [value == true_value for value in values]


def parse_moe(
    reader: ConfigReader,
    num_experts_key: str,
    size_key: str,
    shared_size: int | None = None,
    top_k_key: str = "num_experts_per_tok",
) -> MoEConfig:
    return MoEConfig(
        routing=experts.parse_routing(reader, num_experts_key, top_k_key),
        intermediate_size=reader.get_int(size_key),
        shared_expert=MLPConfig(intermediate_size=shared_size) if shared_size else None,
    )


def list_feed_forwards(
    reader: ConfigReader, moe: MoEConfig, is_sparse: Sequence[bool], dense_size_key: str = "intermediate_size"
) -> list[FeedForwardConfig]:
    return [moe if flag else MLPConfig(intermediate_size=reader.get_int(dense_size_key)) for flag in is_sparse]


def flag_layers_from(reader: ConfigReader, first_index: int) -> list[bool]:
    return [index >= first_index for index in range(reader.get_num_layers())]


def build_model_config(
    reader: ConfigReader,
    mixers: Sequence[MixerConfig | None],
    feed_forwards: Sequence[FeedForwardConfig | None],
    moe_name: str = "mlp",
) -> ModelConfig:
    """Each layer has one of `mixers` and one of `feed_forwards`. `moe_name` is the module of the experts."""
    layers: list[LayerConfig] = []
    for mixer, feed_forward in zip(mixers, feed_forwards, strict=True):
        blocks = []
        if mixer:
            blocks.append(BlockConfig(name="self_attn", body=mixer, input_norm="input_layernorm"))
        if feed_forward:
            blocks.append(
                BlockConfig(
                    name=moe_name if isinstance(feed_forward, MoEConfig) else "mlp",
                    body=feed_forward,
                    input_norm="post_attention_layernorm",
                    renames={"shared_expert": "shared_experts"},
                )
            )
        layers.append(tuple(blocks))
    if not any(mixers):
        raise UserError("no layer has attention or a recurrent state")
    return llama.build_model_config(reader.apply_defaults({"rms_norm_eps": 1e-6}), layers)
