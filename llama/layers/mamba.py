"""Mamba's selective SSM, which computes Δ, B and C from the convolution's output."""

from llama.backends.base import Activations
from llama.backends.op_specs import LayerCacheRef, LinearSpec
from llama.config import SSMConfig
from llama.layers.builder import BlockBuilder
from llama.layers.ssm import SSMMixer


class Mamba(SSMMixer):
    def __init__(self, builder: BlockBuilder, config: SSMConfig, cache: LayerCacheRef) -> None:
        super().__init__(builder, config, cache, dt_bias_name="dt_proj.bias")
        # These matrices are small and sensitive to rounding. The scan adds dt_proj's bias.
        self.x_proj = self.ops.prepare_linear(builder.read_linear("x_proj", "exact"))
        dt_proj = LinearSpec(weight=builder.read_tensor("dt_proj.weight"), precision="exact")
        self.dt_proj = self.ops.prepare_linear(dt_proj)

    def forward(self, x: Activations) -> Activations:
        num_channels = self.config.num_channels
        B_start = self.config.dt_rank
        C_start = B_start + self.config.state_size
        x_z = self.ops.linear(x, self.in_proj)
        x = self.apply_convolution(x_z[:, :num_channels])
        dt_B_C = self.ops.linear(x, self.x_proj)
        dt = self.ops.linear(dt_B_C[:, :B_start], self.dt_proj)
        return self.ops.scan(x, dt, dt_B_C[:, B_start:C_start], dt_B_C[:, C_start:], x_z[:, num_channels:], self.scan)
