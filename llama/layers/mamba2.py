"""Mamba-2's SSM, whose input projection also produces Δ, B and C."""

from llama.backends.base import Activations
from llama.backends.op_specs import LayerCacheRef
from llama.config import SSMConfig
from llama.layers.builder import BlockBuilder
from llama.layers.ssm import SSMMixer


class Mamba2(SSMMixer):
    def __init__(self, builder: BlockBuilder, config: SSMConfig, cache: LayerCacheRef) -> None:
        super().__init__(builder, config, cache, scan_norm=builder.read_norm("norm", config.num_groups))

    def forward(self, x: Activations) -> Activations:
        num_channels = self.config.num_channels
        C_start = num_channels + self.config.num_groups * self.config.state_size
        dt_start = num_channels + self.config.num_conv_channels
        z_xBC_dt = self.ops.linear(x, self.in_proj)
        xBC = self.apply_convolution(z_xBC_dt[:, num_channels:dt_start])
        x = xBC[:, :num_channels]
        B = xBC[:, num_channels:C_start]
        C = xBC[:, C_start:]
        return self.ops.scan(x, z_xBC_dt[:, dt_start:], B, C, z_xBC_dt[:, :num_channels], self.scan)
