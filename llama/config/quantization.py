"""How a safetensors checkpoint stores its quantized linear modules."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    """A module is quantized if it has a tensor of scales. Its tensors' shapes select its bits and its group size."""

    #: "gptq" stores each zero point minus one, and "gptq_v2" the zero point itself.
    method: Literal["awq", "gptq", "gptq_v2", "compressed-tensors", "fp8"]
    bit_widths: tuple[int, ...] = ()  # that a packed code may have
    group_shapes: tuple[tuple[int, int], ...] = ()  # the outputs and the inputs that may share a scale
