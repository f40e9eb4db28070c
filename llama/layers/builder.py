"""Reads a checkpoint's tensors into the specs of operations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from cache.common.errors import UserError
from llama.backends.base import Activations, Ops, PreparedOp
from llama.backends.non_finite_tokens import is_finite
from llama.backends.op_specs import ConvolutionSpec, LayerCacheRef, LinearSpec, NormSpec, Precision
from llama.backends.quantized_weights import Int4Weight, Weight, concatenate_rows, dequantize, map_rows
from llama.checkpoint.weights import Weights
from llama.config import BlockConfig, ModelConfig


class BlockBody(Protocol):
    """A mixer or an MLP. The block applies `out_proj` itself, so it can drop rows first and fuse the residual."""

    @property
    def out_proj(self) -> PreparedOp[LinearSpec] | None:
        """The last projection, or None if `forward` returns the body's output."""

    def forward(self, x: Activations) -> Activations:
        """Map the residual stream [n, hidden_size], before the block's input norm, to the input of `out_proj`."""


@dataclass(frozen=True)
class WeightReader:
    """Reads tensors and modules by their full names in the checkpoint."""

    config: ModelConfig
    weights: Weights

    def read_tensor(self, name: str) -> Tensor:
        return dequantize(self.read_weight(name))

    def read_weight(self, name: str) -> Weight:
        """Raises `UserError` for a non-finite tensor, which would affect every request."""
        weight = self.weights.read_weight(name)
        if not is_finite(weight):
            raise UserError(f"the checkpoint's tensor {name} contains NaN or infinity")
        return weight

    def read_linear(self, name: str, precision: Precision = "default") -> LinearSpec:
        weight = self.read_weight(f"{name}.weight")
        bias = self.read_tensor(f"{name}.bias") if f"{name}.bias" in self.weights else None
        return LinearSpec(weight=weight, bias=bias, precision=precision)

    def read_norm(self, name: str, num_groups: int = 1) -> NormSpec:
        weight = self.read_tensor(f"{name}.weight")
        return NormSpec(
            weight=weight.float() + self.config.norm_offset if self.config.norm_offset else weight,
            eps=self.config.norm_eps,
            num_groups=num_groups,
            eps_outside=self.config.norm_eps_outside,
        )


@dataclass(frozen=True, kw_only=True)
class BlockBuilder:
    """Reads one block's tensors, by the names in its body's `list_tensors`."""

    ops: Ops
    reader: WeightReader
    layer_index: int
    block: BlockConfig
    only_logit_rows: bool  # no later block keeps state, so this block's output is computed only for the logit rows
    prefix: str = ""  # of the names that are read

    @property
    def layer_name(self) -> str:
        return f"{self.reader.config.module_names.layers}.{self.layer_index}"

    @property
    def output_scale(self) -> float:
        """The factor on the body's output: the residual scale, unless an output norm follows and applies that."""
        return 1.0 if self.block.output_norm else self.reader.config.residual_scale

    @property
    def output_precision(self) -> Precision:
        """Logit rows are few. Rounding their inputs would add a quarter to the error, and save little time."""
        return "exact_inputs" if self.only_logit_rows else "default"

    def select_submodule(self, name: str) -> "BlockBuilder":
        """Return the builder of a part of the body, which has the block's input norm and output scale."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read_tensor(self, name: str) -> Tensor:
        return self.reader.read_tensor(self._get_full_name(name))

    def read_linear(self, name: str, precision: Precision = "default") -> LinearSpec:
        return self.reader.read_linear(self._get_full_name(name), precision)

    def read_norm(self, name: str, num_groups: int = 1) -> NormSpec:
        return self.reader.read_norm(self._get_full_name(name), num_groups)

    def read_convolution(self, name: str, cache: LayerCacheRef) -> ConvolutionSpec:
        module = self.read_linear(name)
        weight = dequantize(module.weight)[:, 0]
        bias = torch.zeros_like(weight[:, 0]) if module.bias is None else module.bias
        return ConvolutionSpec(cache=cache, weight=weight, bias=bias)

    def read_input_norm(self) -> NormSpec | None:
        """Return the norm that the body fuses into its first projection."""
        if self.block.input_norm is None:
            return None
        return self.reader.read_norm(f"{self.layer_name}.{self.block.input_norm}")

    def read_output_projection(self, name: str) -> LinearSpec:
        return replace(self.read_linear(name, self.output_precision), scale=self.output_scale)

    def read_output_norm(self) -> NormSpec | None:
        """Return the norm after `out_proj`, with the residual scale multiplied into its weight."""
        if self.block.output_norm is None:
            return None
        norm = self.reader.read_norm(f"{self.layer_name}.{self.block.output_norm}")
        return replace(norm, weight=norm.weight.float() * self.reader.config.residual_scale)

    def _get_full_name(self, name: str) -> str:
        return f"{self.layer_name}.{self.block.get_tensor_name(self.prefix + name)}"


def concatenate_linears(*specs: LinearSpec) -> LinearSpec:
    """Return one projection whose outputs are those of `specs`, in order."""
    if len(specs) == 1:
        return specs[0]
    weight = concatenate_rows([spec.weight for spec in specs])
    any_bias = next((spec.bias for spec in specs if spec.bias is not None), None)
    if any_bias is None:
        return LinearSpec(weight=weight)
    biases = [any_bias.new_zeros(len(spec.weight)) if spec.bias is None else spec.bias for spec in specs]
    return LinearSpec(weight=weight, bias=torch.cat(biases))


def map_outputs(spec: LinearSpec, function: Callable[[Tensor], Tensor]) -> LinearSpec:
    """Apply `function`, a linear map of a tensor's first axis, to the weight and the bias.

    A 4-bit weight stays one if `function` only selects rows, and is otherwise dequantized.
    """
    weight = spec.weight
    if isinstance(weight, Int4Weight):
        indices = _find_selected_rows(function, len(weight), weight.scales.device)
        weight = function(dequantize(weight)) if indices is None else map_rows(weight, lambda rows: rows[indices])
    else:
        weight = function(weight)
    return replace(spec, weight=weight, bias=None if spec.bias is None else function(spec.bias))


def _find_selected_rows(function: Callable[[Tensor], Tensor], num_rows: int, device: torch.device) -> Tensor | None:
    """Return the input row that each output row of `function` copies, or None if it scales or mixes rows."""
    row_indices = torch.arange(num_rows, dtype=torch.float32, device=device)
    indices = function(row_indices).long().clamp(0, num_rows - 1)
    probe = row_indices.cos()  # unlike the indices, these values are not the means of other ones
    return indices if torch.equal(function(probe), probe[indices]) else None


def select_head_outputs(spec: LinearSpec, head_dim: int, indices: Tensor | slice) -> LinearSpec:
    """Return the projection that has the outputs at `indices` of each head of `head_dim` outputs."""
    return map_outputs(spec, lambda tensor: tensor.unflatten(0, (-1, head_dim))[:, indices].flatten(0, 1))
