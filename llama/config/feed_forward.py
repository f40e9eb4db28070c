"""The bodies of the blocks that keep no state."""

from dataclasses import dataclass
from typing import Literal

from llama.config.tensors import TensorSpec, TensorSpecs, describe_linear, describe_norm, describe_submodule

#: gelu is exact, gelu_tanh is its tanh approximation, and relu2 is the square of relu.
Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid"]


@dataclass(frozen=True, kw_only=True)
class MLPConfig:
    """down_proj(activation(gate_proj(x)) · up_proj(x))."""

    intermediate_size: int
    activation: Activation = "silu"
    activates_product: bool = False  # use activation(gate_proj(x) · up_proj(x)) instead
    is_gated: bool = True  # otherwise it is down_proj(activation(up_proj(x)))
    bias: bool = False
    has_merged_gate_up: bool = False  # the checkpoint stores gate_proj and up_proj concatenated, as gate_up_proj

    @property
    def input_projections(self) -> tuple[str, ...]:
        """The modules whose concatenated outputs are the activation's input."""
        if self.has_merged_gate_up:
            return ("gate_up_proj",)
        return ("gate_proj", "up_proj") if self.is_gated else ("up_proj",)

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        size = self.intermediate_size
        specs: TensorSpecs = {}
        for name in self.input_projections:
            specs |= describe_linear(name, 2 * size if self.has_merged_gate_up else size, hidden_size, bias=self.bias)
        return specs | describe_linear("down_proj", hidden_size, size, bias=self.bias)


@dataclass(frozen=True, kw_only=True)
class RoutingConfig:
    """Selects the `top_k` experts with the highest scores for a token. Among equal scores the lower index wins.

    With `num_groups` > 1, only experts of the `top_groups` best groups of consecutive experts can be selected. A
    group's score is the sum of its `num_group_scores` highest. A selected expert's weight is its score.
    """

    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # of the router's logits, over all experts
    normalizes: bool = True  # divide the weights by their sum plus 10⁻²⁰
    num_groups: int = 1
    top_groups: int = 1
    num_group_scores: Literal[1, 2] = 1


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """A mixture of experts (MoE): routed_scale · (the selected experts' weighted sum) + shared_expert(x)."""

    routing: RoutingConfig
    intermediate_size: int  # of one routed expert
    gate: Literal["silu_and_mul", "gelu_tanh_and_mul", "relu2"] = "silu_and_mul"  # see `ExpertsSpec`
    routed_scale: float = 1.0
    has_selection_bias: bool = False
    shared_expert: MLPConfig | None = None
    has_shared_expert_gate: bool = False  # sigmoid(shared_expert_gate(x)) scales the shared expert, which has no bias
    latent_size: int | None = None  # the routed experts' width, if they are between two projections

    @property
    def up_name(self) -> str:
        return "experts.up_proj" if self.gate == "relu2" else "experts.gate_up_proj"

    def list_expert_tensors(self, hidden_size: int) -> TensorSpecs:
        """Return the routed experts' tensors, whose first axis is the expert."""
        num_experts = self.routing.num_experts
        width = self.latent_size or hidden_size
        up_size = self.intermediate_size if self.gate == "relu2" else 2 * self.intermediate_size
        return {
            self.up_name: TensorSpec((num_experts, up_size, width)),
            "experts.down_proj": TensorSpec((num_experts, width, self.intermediate_size)),
        }

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        specs = describe_linear("gate", self.routing.num_experts, hidden_size) | self.list_expert_tensors(hidden_size)
        if self.has_selection_bias:
            specs["gate.e_score_correction_bias"] = TensorSpec((self.routing.num_experts,), "ones")
        if self.shared_expert:
            specs |= describe_submodule("shared_expert", self.shared_expert.list_tensors(hidden_size))
        if self.has_shared_expert_gate:
            specs |= describe_linear("shared_expert_gate", 1, hidden_size)
        if self.latent_size:
            specs |= describe_linear("fc1_latent_proj", self.latent_size, hidden_size)
            specs |= describe_linear("fc2_latent_proj", hidden_size, self.latent_size)
        return specs


@dataclass(frozen=True, kw_only=True)
class ParallelMoEConfig:
    """The sum of an MLP and of routed experts, each with its own norm before and after it.

    The block's input norm is the MLP's. The router has a third input norm, and a learned scale for each expert.
    """

    mlp: MLPConfig
    experts: MoEConfig  # only its routing, intermediate_size and gate apply

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        num_experts = self.experts.routing.num_experts
        specs = describe_submodule("mlp", self.mlp.list_tensors(hidden_size))
        specs |= self.experts.list_expert_tensors(hidden_size)
        specs |= describe_linear("router.proj", num_experts, hidden_size)
        specs["router.scale"] = TensorSpec((hidden_size,), "ones")
        specs["router.per_expert_scale"] = TensorSpec((num_experts,), "ones")
        for name in ("mlp_output_norm", "experts_input_norm", "experts_output_norm"):
            specs |= describe_norm(name, hidden_size)
        return specs


@dataclass(frozen=True, kw_only=True)
class PerLayerGateConfig:
    """down_proj(activation(gate_proj(x)) · the layer's slice of `ModelConfig.per_layer_embedding`)."""

    width: int
    activation: Activation

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        specs = describe_linear("gate_proj", self.width, hidden_size)
        return specs | describe_linear("down_proj", hidden_size, self.width)


FeedForwardConfig = MLPConfig | MoEConfig | ParallelMoEConfig | PerLayerGateConfig
