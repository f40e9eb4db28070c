"""The bodies of the blocks that keep state for each sequence."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from llama.config.tensors import TensorSpec, TensorSpecs, describe_linear, describe_norm


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    kind: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"]
    theta: float
    scaling: dict[str, Any] = field(default_factory=dict, hash=False)
    #: The share of a head that rotates. It is the head's first elements, or under "proportional" its first pairs.
    fraction: float = 1.0
    uses_long_factor: bool = False  # which of LongRoPE's two sets of frequencies is served


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: RopeConfig | None
    window: int | None = None  # as trained; it selects a strategy, and kernels never read it
    keeps_full_attention: bool = False  # the window strategy doesn't apply to this layer
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    v_norm: bool = False  # it has no weight
    has_output_gate: bool = False  # in q_proj, each head's query is followed by a sigmoid gate on the head's output
    has_merged_qkv: bool = False  # the checkpoint stores q_proj, k_proj and v_proj concatenated, as qkv_proj
    has_v_proj: bool = True  # otherwise k_proj also produces the values

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        output_size = self.num_heads * self.head_dim
        q_size = 2 * output_size if self.has_output_gate else output_size
        kv_size = self.num_kv_heads * self.head_dim
        if self.has_merged_qkv:
            specs = describe_linear("qkv_proj", q_size + 2 * kv_size, hidden_size, bias=self.qkv_bias)
        else:
            specs = describe_linear("q_proj", q_size, hidden_size, bias=self.qkv_bias)
            specs |= describe_linear("k_proj", kv_size, hidden_size, bias=self.qkv_bias)
            if self.has_v_proj:
                specs |= describe_linear("v_proj", kv_size, hidden_size, bias=self.qkv_bias)
        specs |= describe_linear("o_proj", hidden_size, output_size, bias=self.out_bias)
        if self.qk_norm:
            specs |= describe_norm("q_norm", self.head_dim) | describe_norm("k_norm", self.head_dim)
        return specs


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig:
    """Multi-head latent attention (MLA). A token's keys and values derive from a latent and one rotary key."""

    num_heads: int
    rank: int  # of the latent
    query_rank: int | None  # of the low-rank query projection, if there is one
    nope_dim: int  # the part of a head's query and key that doesn't rotate
    rope_dim: int
    value_dim: int
    scale: float
    rope: RopeConfig
    has_interleaved_rope: bool = True  # the checkpoint rotates the pairs (2i, 2i + 1)
    bias: bool = False
    window: int | None = None  # see `AttentionConfig.window`

    num_kv_heads: ClassVar[int] = 1
    keeps_full_attention: ClassVar[bool] = False

    @property
    def head_dim(self) -> int:
        """The width of the one vector that a token stores."""
        return self.rank + self.rope_dim

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        q_size = self.num_heads * (self.nope_dim + self.rope_dim)
        if self.query_rank:
            specs = describe_linear("q_a_proj", self.query_rank, hidden_size, bias=self.bias)
            specs |= describe_norm("q_a_layernorm", self.query_rank)
            specs |= describe_linear("q_b_proj", q_size, self.query_rank)
        else:
            specs = describe_linear("q_proj", q_size, hidden_size)
        specs |= describe_linear("kv_a_proj_with_mqa", self.head_dim, hidden_size, bias=self.bias)
        specs |= describe_norm("kv_a_layernorm", self.rank)
        specs |= describe_linear("kv_b_proj", self.num_heads * (self.nope_dim + self.value_dim), self.rank)
        return specs | describe_linear("o_proj", hidden_size, self.num_heads * self.value_dim, bias=self.bias)


@dataclass(frozen=True, kw_only=True)
class SSMConfig:
    kind: Literal["mamba", "mamba2", "s4"]
    num_channels: int
    state_size: int
    conv_kernel: int = 0  # 0 means no convolution
    dt_rank: int = 0  # only Mamba uses it
    num_heads: int = 0  # only Mamba-2 uses it
    num_groups: int = 1
    bias: bool = False
    conv_bias: bool = True
    dt_limits: tuple[float, float] = (0.0, float("inf"))

    @property
    def num_conv_channels(self) -> int:
        if self.conv_kernel < 2:
            return 0
        if self.kind == "mamba2":  # it also convolves B and C
            return self.num_channels + 2 * self.num_groups * self.state_size
        return self.num_channels

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        num_channels = self.num_channels
        if self.kind == "mamba2":
            in_proj_size = num_channels + self.num_conv_channels + self.num_heads
            A_shape: tuple[int, ...] = (self.num_heads,)
        else:
            in_proj_size = 2 * num_channels
            A_shape = (num_channels, self.state_size)
        specs = describe_linear("in_proj", in_proj_size, hidden_size, bias=self.bias)
        specs |= describe_linear("out_proj", hidden_size, num_channels, bias=self.bias)
        if self.num_conv_channels:
            specs |= describe_linear("conv1d", self.num_conv_channels, 1, self.conv_kernel, bias=self.conv_bias)
        specs["A_log"] = TensorSpec(A_shape, "A_log")
        specs["D"] = TensorSpec(A_shape[:1], "ones")
        specs["dt_proj.bias" if self.kind == "mamba" else "dt_bias"] = TensorSpec(A_shape[:1], "dt_bias")
        if self.kind == "mamba":
            specs |= describe_linear("x_proj", self.dt_rank + 2 * self.state_size, num_channels)
            specs |= describe_linear("dt_proj", num_channels, self.dt_rank)
        elif self.kind == "mamba2":
            specs |= describe_norm("norm", num_channels)
        else:
            specs |= dict.fromkeys(("B", "C"), TensorSpec((self.state_size,)))
        return specs


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    """Gated DeltaNet: a convolution of q, k and v, the gated delta rule, and a gated norm of each head."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int

    @property
    def num_channels(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def state_size(self) -> int:
        return self.key_dim

    @property
    def num_groups(self) -> int:
        return self.num_value_heads

    @property
    def num_conv_channels(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_channels

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        specs = describe_linear("in_proj_qkv", self.num_conv_channels, hidden_size)
        specs |= describe_linear("in_proj_z", self.num_channels, hidden_size)
        specs |= describe_linear("in_proj_a", self.num_value_heads, hidden_size)
        specs |= describe_linear("in_proj_b", self.num_value_heads, hidden_size)
        specs |= describe_linear("conv1d", self.num_conv_channels, 1, self.conv_kernel)
        specs["A_log"] = TensorSpec((self.num_value_heads,), "A_log")
        specs["dt_bias"] = TensorSpec((self.num_value_heads,), "dt_bias")
        specs["norm.weight"] = TensorSpec((self.value_dim,), "ones")  # `ModelConfig.norm_offset` doesn't apply
        return specs | describe_linear("out_proj", hidden_size, self.num_channels)


@dataclass(frozen=True, kw_only=True)
class ShortConvConfig:
    """A gated short convolution, out_proj(C · conv(B · x)), whose only state is the convolution's last inputs."""

    num_conv_channels: int
    conv_kernel: int
    bias: bool = False

    num_channels: ClassVar[int] = 0
    state_size: ClassVar[int] = 0
    num_groups: ClassVar[int] = 1

    def list_tensors(self, hidden_size: int) -> TensorSpecs:
        specs = describe_linear("in_proj", 3 * self.num_conv_channels, hidden_size, bias=self.bias)
        specs |= describe_linear("conv", self.num_conv_channels, 1, self.conv_kernel, bias=self.bias)
        return specs | describe_linear("out_proj", hidden_size, self.num_conv_channels, bias=self.bias)


#: The mixers that a `PagedKV` stores. Each has num_heads, num_kv_heads, head_dim, rope and window.
KVMixerConfig = AttentionConfig | LatentAttentionConfig
#: The mixers that a `RecurrentState` stores. Each has conv_kernel and the fields that give that state's shape.
RecurrentConfig = SSMConfig | DeltaNetConfig | ShortConvConfig
MixerConfig = KVMixerConfig | RecurrentConfig
