"""An MLP, gated or not."""

from dataclasses import replace

from llama.backends.base import Activations
from llama.backends.op_specs import FusedGate
from llama.config import Activation, MLPConfig
from llama.layers.builder import BlockBuilder, concatenate_linears

#: By the activation and `MLPConfig.activates_product`.
_FUSED_GATES: dict[tuple[Activation, bool], FusedGate] = {
    ("silu", False): "silu_and_mul",
    ("silu", True): "silu_of_product",
    ("gelu_tanh", False): "gelu_tanh_and_mul",
}


class MLP:
    """A gate is fused into the first projection where the back ends can. Otherwise it uses the plain operations."""

    def __init__(self, builder: BlockBuilder, config: MLPConfig) -> None:
        self.ops = builder.ops
        self.config = config
        self.fused_gate = _FUSED_GATES.get((config.activation, config.activates_product)) if config.is_gated else None
        gate_up = concatenate_linears(*map(builder.read_linear, config.input_projections))
        self.gate_up_proj = self.ops.prepare_linear(
            replace(gate_up, norm=builder.read_input_norm(), gate=self.fused_gate, precision=builder.output_precision)
        )
        self.out_proj = self.ops.prepare_linear(builder.read_output_projection("down_proj"))

    def forward(self, x: Activations) -> Activations:
        projected = self.ops.linear(x, self.gate_up_proj)
        if self.fused_gate:
            return projected
        if not self.config.is_gated:
            return self.ops.activation(projected, self.config.activation)
        gate = projected[:, : self.config.intermediate_size]
        up = projected[:, self.config.intermediate_size :]
        if self.config.activates_product:
            return self.ops.activation(self.ops.multiply(gate, up), self.config.activation)
        return self.ops.multiply(self.ops.activation(gate, self.config.activation), up)
