"""The description of a model, which a family in `llama.models` parses from config.json. It imports no torch.

A model is an embedding, a list of layers, a norm and a head. A layer is a list of residual blocks, and a block's body
is a mixer (attention or a recurrence, which keeps state for each sequence) or a feed-forward network.
"""

from llama.config.feed_forward import (
    Activation,
    FeedForwardConfig,
    MLPConfig,
    MoEConfig,
    ParallelMoEConfig,
    PerLayerGateConfig,
    RoutingConfig,
)
from llama.config.mixers import (
    AttentionConfig,
    DeltaNetConfig,
    KVMixerConfig,
    LatentAttentionConfig,
    MixerConfig,
    RecurrentConfig,
    RopeConfig,
    ShortConvConfig,
    SSMConfig,
)
from llama.config.model import BlockConfig, LayerConfig, ModelConfig, ModuleNames, PerLayerEmbeddingConfig
from llama.config.tensors import TensorSpec, TensorSpecs

__all__ = [
    "Activation",
    "AttentionConfig",
    "BlockConfig",
    "DeltaNetConfig",
    "FeedForwardConfig",
    "KVMixerConfig",
    "LatentAttentionConfig",
    "LayerConfig",
    "MLPConfig",
    "MixerConfig",
    "MoEConfig",
    "ModelConfig",
    "ModuleNames",
    "ParallelMoEConfig",
    "PerLayerEmbeddingConfig",
    "PerLayerGateConfig",
    "RecurrentConfig",
    "RopeConfig",
    "RoutingConfig",
    "SSMConfig",
    "ShortConvConfig",
    "TensorSpec",
    "TensorSpecs",
]
