"""A diagonal S4 layer, whose Δ, B and C are the same for every token."""

import torch

from llama.backends.base import Activations
from llama.backends.op_specs import LayerCacheRef
from llama.config import SSMConfig
from llama.layers.builder import BlockBuilder
from llama.layers.ssm import SSMMixer


class S4(SSMMixer):
    def __init__(self, builder: BlockBuilder, config: SSMConfig, cache: LayerCacheRef) -> None:
        super().__init__(builder, config, cache)
        self.dt = self.ops.prepare_constant(torch.zeros_like(builder.read_tensor("dt_bias")))
        self.B = self.ops.prepare_constant(builder.read_tensor("B"))
        self.C = self.ops.prepare_constant(builder.read_tensor("C"))

    def forward(self, x: Activations) -> Activations:
        x_z = self.ops.linear(x, self.in_proj)
        x = x_z[:, : self.config.num_channels]
        z = x_z[:, self.config.num_channels :]
        return self.ops.scan(x, self.dt, self.B, self.C, z, self.scan)
