"""The operations that all state-space mixers have. The mixers differ in where Δ, B and C come from."""

from dataclasses import replace

from llama.backends.base import Activations
from llama.backends.op_specs import LayerCacheRef, NormSpec, ScanSpec
from llama.config import SSMConfig
from llama.layers.builder import BlockBuilder


class SSMMixer:
    def __init__(
        self,
        builder: BlockBuilder,
        config: SSMConfig,
        cache: LayerCacheRef,
        dt_bias_name: str = "dt_bias",
        scan_norm: NormSpec | None = None,
    ) -> None:
        """`scan_norm` normalizes the scan's output, and is fused into `out_proj`."""
        self.ops = builder.ops
        self.config = config
        self.in_proj = self.ops.prepare_linear(replace(builder.read_linear("in_proj"), norm=builder.read_input_norm()))
        self.convolution = None
        if config.num_conv_channels:
            self.convolution = self.ops.prepare_convolution(builder.read_convolution("conv1d", cache))
        scan = ScanSpec(
            config=config,
            cache=cache,
            A=-builder.read_tensor("A_log").float().exp(),
            D=builder.read_tensor("D"),
            dt_bias=builder.read_tensor(dt_bias_name),
        )
        self.scan = self.ops.prepare_scan(scan)
        self.out_proj = self.ops.prepare_linear(replace(builder.read_output_projection("out_proj"), norm=scan_norm))

    def apply_convolution(self, x: Activations) -> Activations:
        return x if self.convolution is None else self.ops.convolve(x, self.convolution)
