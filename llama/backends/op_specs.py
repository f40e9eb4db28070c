"""The definitions of the operations that have weights. A layer passes each to the matching `Ops.prepare_*` once."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from cache.layout import BlockLayout
from cache.strategies import PagedKV, RecurrentState
from llama.backends.quantized_weights import Weight
from llama.config import AttentionConfig, RoutingConfig, SSMConfig

#: A gated activation that a matrix multiplication can fuse: silu(g) · u, silu(g · u), or gelu_tanh(g) · u.
FusedGate = Literal["silu_and_mul", "silu_of_product", "gelu_tanh_and_mul"]

#: What a back end may round to gain speed. "default" allows quantized weights and 16-bit inputs, "exact_inputs"
#: allows only quantized weights, and "exact" allows neither. The CPU's int16 format, which changes no weight and keeps
#: about 15 bits of each input, is allowed under all three.
Precision = Literal["default", "exact_inputs", "exact"]

#: A vector is rounded to 4 bits once for each peak: it is scaled so that its largest magnitude is the peak, rounded,
#: and clamped to [−8, 7]. Each result gets its least-squares scale, and the first with the least error is stored.
INT4_PEAKS = (7.0, 7.6, 8.2, 8.8, 9.4)
#: Keys share a mean in aligned ranges of at least 256 positions, so that no kernel's tile of keys spans two ranges.
MIN_KEY_RANGE_SHIFT = 8


@dataclass(frozen=True, kw_only=True)
class NormSpec:
    """RMS normalization, x / √(mean(x²) + eps) · weight, over each of `num_groups` equal slices of the last axis."""

    weight: Tensor  # [width]. A float32 weight is not rounded
    eps: float
    num_groups: int = 1
    eps_outside: bool = False  # use x / (√mean(x²) + eps) instead


@dataclass(frozen=True, kw_only=True)
class LinearSpec:
    """scale · gate(norm(x) · weightᵀ + bias). `norm` and `gate` are optional fusions of the plain operations."""

    weight: Weight  # [out_features, in_features]. A back end with no kernel for an `Int4Weight` dequantizes it
    bias: Tensor | None = None  # [out_features]
    norm: NormSpec | None = None
    gate: FusedGate | None = None  # g is the first half of the outputs and u the second, so the width is halved
    scale: float = 1.0
    precision: Precision = "default"
    has_float32_output: bool = False  # the result is not rounded to `dtype`, as it otherwise is on a GPU
    is_embedding: bool = False  # the token embedding, tied or not, which is the only weight that may be non-finite

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype


@dataclass(frozen=True, kw_only=True)
class LayerCacheRef:
    """The location of one layer's state in the cache."""

    strategy_index: int  # into `CacheLayout.blocks` and `Batch.first_visible`
    block_layout: BlockLayout
    layer_index: int  # among the layers of that strategy


@dataclass(frozen=True, kw_only=True)
class KVTransform:
    """The basis in which a packed KV dtype stores one layer. It changes attention's result only through rounding.

    After the rotary embedding, the cache stores k · key − key_means[position >> range_shift] and v · value. A query
    becomes q · query, and a head's result is multiplied by `output`. All tensors are bfloat16, and each matrix is
    [num_kv_heads, head_dim, head_dim].
    """

    key_means: Tensor  # [num_kv_heads, num_ranges, head_dim]. The last range extends to all later positions
    range_shift: int  # at least `MIN_KEY_RANGE_SHIFT`
    query: Tensor  # the inverse transpose of `key`
    key: Tensor
    value: Tensor
    output: Tensor  # the inverse of `value`

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        return replace(self, **moved)

    def get_key_means(self, positions: Tensor) -> Tensor:
        """Return [len(positions), num_kv_heads, head_dim]."""
        ranges = (positions >> self.range_shift).clamp_max(self.key_means.shape[1] - 1)
        return self.key_means.transpose(0, 1)[ranges]


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Normalizes q and k, applies the rotary embedding, stores k and v, and attends to the stored values.

    The rotation pairs element i with element i + head_dim / 2, and leaves a pair with a zero frequency unchanged. A
    query attends to the range that `Batch.first_visible` and `strategy.num_sinks` give. For the scores of the sinks,
    the query at position p is rotated as if it were at p − first_visible + num_sinks.
    """

    config: AttentionConfig  # the head counts and the scale. The visible range comes from the batch, not from here
    cache: LayerCacheRef
    dtype: torch.dtype  # of the checkpoint's projections
    inv_freq: Tensor | None = None  # float64 [head_dim / 2], in radians per position; one for each strategy
    rope_scale: float = 1.0  # multiplies the cosines and sines
    q_norm: NormSpec | None = None
    k_norm: NormSpec | None = None
    v_norm: NormSpec | None = None
    #: The layer has no keys or values: its input is only q, and `cache` is an earlier layer's, which it doesn't write.
    reads_shared_kv: bool = False
    only_logit_rows: bool = False  # the outputs of tokens that have no logit row are never read
    has_key_outliers: bool = False  # int16 keys would lose precision, so the layer stores float16 in the same bytes
    kv_transform: KVTransform | None = None  # set if, and only if, the strategy's dtype is packed

    @property
    def strategy(self) -> PagedKV:
        assert isinstance(self.cache.block_layout.strategy, PagedKV)
        return self.cache.block_layout.strategy


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    """Multi-head latent attention (MLA), with the key and value projections absorbed into the queries and outputs.

    A token stores one vector, [latent_norm(c), rotate(k_rope)], of `rank + rope_dim` elements in a floating-point
    format. Head h scores it with scale · [key_projection[h]ᵀ · q_nope, rotate(q_rope)], averages its first `rank`
    elements, and applies value_projection[h]. The rotation and the visible range are those of `AttentionSpec`, over
    `rope_dim` elements.
    """

    cache: LayerCacheRef
    scale: float
    key_projection: Tensor  # [num_heads, nope_dim, rank]
    value_projection: Tensor  # [num_heads, value_dim, rank]
    latent_norm: NormSpec  # [rank]
    inv_freq: Tensor  # float64 [rope_dim / 2]
    rope_scale: float = 1.0
    only_logit_rows: bool = False

    @property
    def strategy(self) -> PagedKV:
        assert isinstance(self.cache.block_layout.strategy, PagedKV)
        return self.cache.block_layout.strategy


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts: Σₑ wₑ · expert_scales[e] · down[e] · gate(up[e] · x), over each token's selected experts.

    `routing` gives the selection and the weights w. The sum is in ascending order of e, so that it doesn't depend on
    the batch. Weights may be quantized as under the `Precision` "default".
    """

    routing: RoutingConfig
    up: Tensor  # [num_experts, intermediate_size, width], with twice the rows for a `FusedGate`: g, then u
    down: Tensor  # [num_experts, width, intermediate_size]
    gate: Literal["silu_and_mul", "gelu_tanh_and_mul", "relu2"]
    expert_scales: Tensor  # float32 [num_experts]
    selection_bias: Tensor | None = None  # float32 [num_experts], added to the scores only to select experts


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec:
    """A causal depthwise convolution plus bias. The inputs are first rounded to the state's dtype."""

    cache: LayerCacheRef
    weight: Tensor  # [num_channels, kernel_size], with the oldest input first
    bias: Tensor  # [num_channels]
    applies_silu: bool = True

    @property
    def strategy(self) -> RecurrentState:
        assert isinstance(self.cache.block_layout.strategy, RecurrentState)
        return self.cache.block_layout.strategy


@dataclass(frozen=True, kw_only=True)
class ScanSpec:
    """Δ = clamp(softplus(dt + dt_bias));  h ← exp(Δ·A)·h + Δ·B·x;  y = (C·h + D·x) · silu(z).

    Mamba-2 has one Δ, A and D for each head, and the other mixers have one for each channel. At position 0, h is zero.
    """

    config: SSMConfig
    cache: LayerCacheRef
    A: Tensor  # float32 and negative: [num_channels, state_size], or [num_heads]
    D: Tensor  # [num_channels] or [num_heads]
    dt_bias: Tensor  # like D

    @property
    def strategy(self) -> RecurrentState:
        assert isinstance(self.cache.block_layout.strategy, RecurrentState)
        return self.cache.block_layout.strategy


@dataclass(frozen=True, kw_only=True)
class DeltaRuleSpec:
    """The gated delta rule of Gated DeltaNet. Each value head has a state S [key_dim, value_dim], zero at position 0:

        S ← exp(A · softplus(a + dt_bias)) · S;  S ← S + k · (sigmoid(b) · (v − Sᵀ·k))ᵀ;  y = Sᵀ·q / √key_dim

    q and k are first divided by √(their sum of squares + 10⁻⁶). Value head h uses the key head
    h // (num_value_heads / num_key_heads). The columns of S are independent, so each is a channel of the "ssm" state,
    which has `key_dim` elements in a channel and a group for each value head. S is rounded to the state's dtype after
    every token.
    """

    cache: LayerCacheRef
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    A: Tensor  # float32 and negative: [num_value_heads]
    dt_bias: Tensor  # [num_value_heads]

    @property
    def strategy(self) -> RecurrentState:
        assert isinstance(self.cache.block_layout.strategy, RecurrentState)
        return self.cache.block_layout.strategy
