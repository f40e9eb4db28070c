"""A short convolution between two multiplicative gates."""

from dataclasses import replace

from llama.backends.base import Activations
from llama.backends.op_specs import LayerCacheRef
from llama.config import ShortConvConfig
from llama.layers.builder import BlockBuilder


class ShortConv:
    def __init__(self, builder: BlockBuilder, config: ShortConvConfig, cache: LayerCacheRef) -> None:
        self.ops = builder.ops
        self.num_channels = config.num_conv_channels
        self.in_proj = self.ops.prepare_linear(replace(builder.read_linear("in_proj"), norm=builder.read_input_norm()))
        self.convolution = self.ops.prepare_convolution(
            replace(builder.read_convolution("conv", cache), applies_silu=False)
        )
        self.out_proj = self.ops.prepare_linear(builder.read_output_projection("out_proj"))

    def forward(self, x: Activations) -> Activations:
        projected = self.ops.linear(x, self.in_proj)
        B = projected[:, : self.num_channels]
        C = projected[:, self.num_channels : 2 * self.num_channels]
        x = projected[:, 2 * self.num_channels :]
        return self.ops.multiply(self.ops.convolve(self.ops.multiply(B, x), self.convolution), C)
