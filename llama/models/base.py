"""The decoder that runs every family's `ModelConfig`: an embedding, residual blocks, a norm and a head."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from llama.backends.base import Activations, Ops
from llama.backends.op_specs import KVTransform, LayerCacheRef, LinearSpec
from llama.cache_config import CacheConfig
from llama.checkpoint.weights import Weights
from llama.config import (
    AttentionConfig,
    DeltaNetConfig,
    LatentAttentionConfig,
    MixerConfig,
    MLPConfig,
    MoEConfig,
    ParallelMoEConfig,
    PerLayerGateConfig,
    ShortConvConfig,
    SSMConfig,
)
from llama.layers.attention import Attention
from llama.layers.builder import BlockBody, BlockBuilder, WeightReader
from llama.layers.delta_net import DeltaNet
from llama.layers.latent_attention import LatentAttention
from llama.layers.mamba import Mamba
from llama.layers.mamba2 import Mamba2
from llama.layers.mlp import MLP
from llama.layers.moe import MoE, ParallelMoE
from llama.layers.per_layer_embedding import PerLayerEmbedding, PerLayerGate
from llama.layers.s4 import S4
from llama.layers.short_conv import ShortConv

_SSM_CLASSES: dict[str, type[Mamba | Mamba2 | S4]] = {"mamba": Mamba, "mamba2": Mamba2, "s4": S4}


class Decoder:
    def __init__(
        self,
        ops: Ops,
        cache_config: CacheConfig,
        weights: Weights,
        kv_transforms: Mapping[int, KVTransform] | None = None,
    ) -> None:
        """`kv_transforms` are calibrated for a packed KV dtype, and are keyed by the index of the layer."""
        self.ops = ops
        self.config = cache_config.model_config
        reader = WeightReader(self.config, weights)
        names = self.config.module_names

        def read_embedding() -> LinearSpec:
            # Unlike other weights it may be non-finite, which affects only the sequences that contain those tokens.
            return LinearSpec(weight=weights.read_weight(f"{names.embedding}.weight"), is_embedding=True)

        is_tied = f"{names.head}.weight" not in weights
        self.head = ops.prepare_linear(
            replace(
                read_embedding() if is_tied else reader.read_linear(names.head),
                norm=reader.read_norm(names.final_norm),
                scale=self.config.logit_scale,
            )
        )
        self.embedding = self.head if is_tied else ops.prepare_linear(read_embedding())
        self.position_embedding = None
        if names.position_embedding:
            self.position_embedding = ops.prepare_linear(reader.read_linear(names.position_embedding, "exact"))

        self.per_layer_embedding = None
        if self.config.per_layer_embedding:
            self.per_layer_embedding = PerLayerEmbedding(ops, reader, self.config.per_layer_embedding)

        blocks = [(layer_index, block) for layer_index, layer in enumerate(self.config.layers) for block in layer]
        last_mixer_index = max(index for index, (_, block) in enumerate(blocks) if isinstance(block.body, MixerConfig))
        cache_refs = _iter_cache_refs(cache_config)
        self.blocks = []
        for index, (layer_index, block) in enumerate(blocks):
            builder = BlockBuilder(
                ops=ops, reader=reader, layer_index=layer_index, block=block, only_logit_rows=index >= last_mixer_index
            )
            body = self._build_body(builder, cache_refs, (kv_transforms or {}).get(block.get_kv_layer(layer_index)))
            self.blocks.append(ResidualBlock(builder, body, is_last_mixer=index == last_mixer_index))

    def forward(self) -> Activations:
        """Return the current batch's logits [num_logit_rows, vocab_size]."""
        x = self.ops.embed(self.embedding, self.position_embedding, self.config.embedding_scale)
        if self.per_layer_embedding:
            self.per_layer_embedding.compute_inputs(x)
        for block in self.blocks:
            x = block.forward(x)
        return self.ops.compute_logits(x, self.head, self.config.logit_soft_cap)

    def _build_body(
        self, builder: BlockBuilder, cache_refs: Iterator[LayerCacheRef], kv_transform: KVTransform | None
    ) -> BlockBody:
        match config := builder.block.body:
            case AttentionConfig():
                return Attention(builder, config, next(cache_refs), kv_transform)
            case LatentAttentionConfig():
                return LatentAttention(builder, config, next(cache_refs))
            case SSMConfig():
                return _SSM_CLASSES[config.kind](builder, config, next(cache_refs))
            case DeltaNetConfig():
                return DeltaNet(builder, config, next(cache_refs))
            case ShortConvConfig():
                return ShortConv(builder, config, next(cache_refs))
            case MLPConfig():
                return MLP(builder, config)
            case MoEConfig():
                return MoE(builder, config)
            case ParallelMoEConfig():
                return ParallelMoE(builder, config)
            case PerLayerGateConfig():
                assert self.per_layer_embedding
                return PerLayerGate(builder, config, self.per_layer_embedding)


class ResidualBlock:
    """Runs a `BlockConfig`. Without an output norm, the residual addition is fused into the output projection."""

    def __init__(self, builder: BlockBuilder, body: BlockBody, is_last_mixer: bool) -> None:
        self.ops = builder.ops
        self.body = body
        self.is_last_mixer = is_last_mixer
        norm = builder.read_output_norm()
        self.output_norm = None if norm is None else self.ops.prepare_norm(norm)
        self.output_scale = None
        if name := builder.block.output_scale:
            scale = builder.reader.read_tensor(f"{builder.layer_name}.{name}").float()
            self.output_scale = self.ops.prepare_constant(scale.repeat(builder.reader.config.hidden_size))

    def forward(self, x: Activations) -> Activations:
        hidden = self.body.forward(x)
        if self.is_last_mixer:  # no state is written from here on, so only the logit rows are needed
            x = self.ops.gather_logit_rows(x)
            hidden = self.ops.gather_logit_rows(hidden)
        x = self._add_output(x, hidden)
        return x if self.output_scale is None else self.ops.multiply(x, self.output_scale)

    def _add_output(self, x: Activations, hidden: Activations) -> Activations:
        out_proj = self.body.out_proj
        if out_proj is not None:
            if self.output_norm is None:
                return self.ops.linear(hidden, out_proj, residual=x)
            hidden = self.ops.linear(hidden, out_proj)
        return self.ops.add(x, hidden if self.output_norm is None else self.ops.rms_norm(hidden, self.output_norm))


def _iter_cache_refs(cache_config: CacheConfig) -> Iterator[LayerCacheRef]:
    """Yield the location of the state that each block with a mixer uses, in the model's order."""
    distinct_mixers = list(cache_config.strategies)
    num_layers: Counter[MixerConfig] = Counter()
    refs: dict[tuple[int, MixerConfig], LayerCacheRef] = {}  # by layer index and mixer
    for layer_index, layer in enumerate(cache_config.model_config.layers):
        for block in layer:
            mixer = block.body
            if not isinstance(mixer, MixerConfig):
                continue
            if block.kv_source_layer is not None:
                yield refs[block.kv_source_layer, mixer]
                continue
            index = distinct_mixers.index(mixer)
            refs[layer_index, mixer] = LayerCacheRef(
                strategy_index=index, block_layout=cache_config.layout.blocks[index], layer_index=num_layers[mixer]
            )
            yield refs[layer_index, mixer]
            num_layers[mixer] += 1
