"""A model's blocks and layers, and the modules around them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from llama.config.feed_forward import FeedForwardConfig, MLPConfig
from llama.config.mixers import (
    AttentionConfig,
    KVMixerConfig,
    LatentAttentionConfig,
    MixerConfig,
    RecurrentConfig,
    SSMConfig,
)
from llama.config.quantization import QuantizationConfig
from llama.config.tensors import TensorSpec, TensorSpecs, describe_linear, describe_norm, describe_submodule

KV_MODULES = ("k_proj", "v_proj", "k_norm")  # those that a layer lacks if it reads another's KV


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    """x + residual_scale · output_norm(body(input_norm(x))). The names are the checkpoint's, relative to the layer."""

    name: str  # of the body's module, such as "self_attn", or "" if its submodules are the layer's
    body: MixerConfig | FeedForwardConfig
    input_norm: str | None = None
    output_norm: str | None = None
    #: The checkpoint's names for those tensors and submodules in `body.list_tensors` that it names differently.
    renames: Mapping[str, str] = field(default_factory=dict, hash=False)
    #: The index of an earlier layer with an equal body, whose KV this block reads instead of keeping any state.
    kv_source_layer: int | None = None
    output_scale: str | None = None  # a tensor of one element that multiplies the block's result, x included

    @property
    def keeps_state(self) -> bool:
        return isinstance(self.body, MixerConfig) and self.kv_source_layer is None

    def get_kv_layer(self, layer_index: int) -> int:
        """Return the index of the layer that stores this block's KV, given the index of the block's own layer."""
        return layer_index if self.kv_source_layer is None else self.kv_source_layer

    def get_tensor_name(self, name: str) -> str:
        """Return the name within the layer of the body's tensor or submodule `name`."""
        for prefix, replacement in self.renames.items():
            if f"{name}.".startswith(f"{prefix}."):
                name = replacement + name.removeprefix(prefix)
                break
        return f"{self.name}.{name}" if self.name else name

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        specs: TensorSpecs = {}
        for norm in (self.input_norm, self.output_norm):
            if norm:
                specs |= describe_norm(norm, hidden_size)
        if self.output_scale:
            specs[self.output_scale] = TensorSpec((1,), "ones")
        for name, spec in self.body.list_tensors(hidden_size).items():
            if self.kv_source_layer is None or not name.startswith(KV_MODULES):
                specs[self.get_tensor_name(name)] = spec
        return specs


LayerConfig = tuple[BlockConfig, ...]


@dataclass(frozen=True, kw_only=True)
class ModuleNames:
    """The checkpoint's names for the modules outside the layers. The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    position_embedding: str | None = None  # a learned one, with `trained_context` rows
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    #: Other spellings, as a regular expression and its replacement. They are applied in order to each stored name.
    aliases: tuple[tuple[str, str], ...] = ()
    #: Regular expressions for the start of a name, after `aliases`. Such a tensor doesn't affect the text's logits.
    ignored: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbeddingConfig:
    """A further input of `width` elements for each layer: a token's own row, plus a projection of its embedding."""

    vocab_size: int
    num_layers: int
    width: int

    embedding: str = "model.embed_tokens_per_layer"
    projection: str = "model.per_layer_model_projection"
    projection_norm: str = "model.per_layer_projection_norm"

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        specs = describe_linear(self.embedding, self.vocab_size, self.num_layers * self.width)
        specs |= describe_linear(self.projection, self.num_layers * self.width, hidden_size)
        return specs | describe_norm(self.projection_norm, self.width)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]  # at least one block is a mixer
    module_names: ModuleNames = ModuleNames()
    norm_eps: float
    norm_eps_outside: bool = False  # see `NormSpec.eps_outside`
    norm_offset: float = 0.0  # added to the stored weight of each norm
    tie_word_embeddings: bool
    trained_context: int | None
    dtype: str  # as config.json states it; loaded weights keep their own
    eos_token_ids: tuple[int, ...] = ()
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None  # see `Ops.compute_logits`
    per_layer_embedding: PerLayerEmbeddingConfig | None = None
    quantization: QuantizationConfig | None = None
    has_interleaved_qk: bool = False  # a GGUF file stores each rotary pair of q_proj and k_proj in adjacent rows
    #: Why the stored weights can't be served, if a config key that leaves the shape unchanged is not implemented.
    unsupported_reason: str | None = None

    def iter_blocks(self) -> Iterator[tuple[str, BlockConfig]]:
        """Yield each block in order, after the name of its layer in the checkpoint."""
        for index, layer in enumerate(self.layers):
            for block in layer:
                yield f"{self.module_names.layers}.{index}", block

    @property
    def mixers(self) -> tuple[MixerConfig, ...]:
        """The bodies of the blocks that keep state, in order."""
        return tuple(
            block.body for _, block in self.iter_blocks() if isinstance(block.body, MixerConfig) and block.keeps_state
        )

    @property
    def kv_mixers(self) -> tuple[KVMixerConfig, ...]:
        """The mixers whose state grows with the sequence, in order."""
        return tuple(mixer for mixer in self.mixers if isinstance(mixer, KVMixerConfig))

    @property
    def attention(self) -> AttentionConfig | None:
        """The first attention mixer that is not latent. The others may differ in everything but `num_heads`."""
        return next((mixer for mixer in self.mixers if isinstance(mixer, AttentionConfig)), None)

    @property
    def latent_attention(self) -> LatentAttentionConfig | None:
        """The first latent attention mixer."""
        return next((mixer for mixer in self.mixers if isinstance(mixer, LatentAttentionConfig)), None)

    @property
    def recurrent(self) -> RecurrentConfig | None:
        """The first mixer whose state has a fixed size."""
        return next((mixer for mixer in self.mixers if isinstance(mixer, RecurrentConfig)), None)

    @property
    def ssm(self) -> SSMConfig | None:
        """The first SSM mixer."""
        return next((block.body for _, block in self.iter_blocks() if isinstance(block.body, SSMConfig)), None)

    @property
    def mlp(self) -> MLPConfig | None:
        """The first MLP."""
        return next((block.body for _, block in self.iter_blocks() if isinstance(block.body, MLPConfig)), None)

    @property
    def has_learned_positions(self) -> bool:
        return self.module_names.position_embedding is not None

    def replace_mixers(self, replacements: Mapping[MixerConfig, MixerConfig]) -> Self:
        """Return a copy in which each mixer is replaced by its value in `replacements`."""

        def replace_mixer(block: BlockConfig) -> BlockConfig:
            if not isinstance(block.body, MixerConfig):
                return block
            body = replacements[block.body]
            source = block.kv_source_layer if isinstance(body, KVMixerConfig) else None
            return replace(block, body=body, kv_source_layer=source)

        return replace(self, layers=tuple(tuple(map(replace_mixer, layer)) for layer in self.layers))

    def list_tensors(self) -> TensorSpecs:
        """Return every tensor that the model reads, by its name in the checkpoint."""
        names = self.module_names
        specs = describe_linear(names.embedding, self.vocab_size, self.hidden_size)
        if names.position_embedding:
            assert self.trained_context
            specs |= describe_linear(names.position_embedding, self.trained_context, self.hidden_size)
        specs |= describe_norm(names.final_norm, self.hidden_size)
        if not self.tie_word_embeddings:
            specs |= describe_linear(names.head, self.vocab_size, self.hidden_size)
        if self.per_layer_embedding:
            specs |= self.per_layer_embedding.list_tensors(self.hidden_size)
        for layer_name, block in self.iter_blocks():
            specs |= describe_submodule(layer_name, block.list_tensors(self.hidden_size))
        return specs
