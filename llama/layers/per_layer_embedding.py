"""Per-layer embeddings, which give each layer a further input that depends only on the token."""

import math
from dataclasses import replace

from llama.backends.base import Activations, Ops
from llama.config import PerLayerEmbeddingConfig, PerLayerGateConfig
from llama.layers.builder import BlockBuilder, WeightReader

SUM_SCALE = math.sqrt(0.5)  # of the sum of the token's row and the projection


class PerLayerEmbedding:
    inputs: Activations  # [num_tokens, num_layers · width], of the current call of the model's `forward`

    def __init__(self, ops: Ops, reader: WeightReader, config: PerLayerEmbeddingConfig) -> None:
        self.ops = ops
        self.scale = SUM_SCALE * math.sqrt(config.width)
        self.embedding = ops.prepare_linear(reader.read_linear(config.embedding))
        projection = replace(reader.read_linear(config.projection), scale=reader.config.hidden_size**-0.5)
        self.projection = ops.prepare_linear(projection)
        norm = reader.read_norm(config.projection_norm, config.num_layers)
        self.norm = ops.prepare_norm(replace(norm, weight=SUM_SCALE * norm.weight.float().repeat(config.num_layers)))

    def compute_inputs(self, token_embeddings: Activations) -> None:
        """Set `inputs`, for all layers at once."""
        projected = self.ops.rms_norm(self.ops.linear(token_embeddings, self.projection), self.norm)
        self.inputs = self.ops.add(projected, self.ops.embed(self.embedding, None, self.scale))


class PerLayerGate:
    def __init__(self, builder: BlockBuilder, config: PerLayerGateConfig, embedding: PerLayerEmbedding) -> None:
        self.ops = builder.ops
        self.activation = config.activation
        self.embedding = embedding
        self.columns = slice(builder.layer_index * config.width, (builder.layer_index + 1) * config.width)
        self.only_logit_rows = builder.only_logit_rows
        gate_proj = builder.read_linear("gate_proj", builder.output_precision)
        self.gate_proj = self.ops.prepare_linear(replace(gate_proj, norm=builder.read_input_norm()))
        self.out_proj = self.ops.prepare_linear(builder.read_output_projection("down_proj"))

    def forward(self, x: Activations) -> Activations:
        inputs = self.embedding.inputs[:, self.columns]
        if self.only_logit_rows:
            inputs = self.ops.gather_logit_rows(inputs)
        return self.ops.multiply(self.ops.activation(self.ops.linear(x, self.gate_proj), self.activation), inputs)
