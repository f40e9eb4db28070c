"""The two interfaces of a back end: `Ops`, in which a model is written, and `Executor`, which runs it on batches.

A model's `forward` is traced, not run, by the CPU and CUDA back ends: they call it once for each graph, and replay the
recorded kernels for every batch. So `forward` must not depend on a batch's values or size.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from cache.layout import CacheLayout
from llama.backends.batch import Batch, BatchLimits, BatchResult
from llama.backends.op_specs import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LinearSpec,
    NormSpec,
    ScanSpec,
)
from llama.config import Activation


class Activations(Protocol):
    """A back end's matrix [num_tokens, width], or [num_logit_rows, width] after `Ops.gather_logit_rows`.

    A model can only pass it to operations, or take a slice of its columns: `x[:, start:stop]`.
    """

    def __getitem__(self, index: tuple[slice, slice], /) -> Self: ...


SpecT = TypeVar("SpecT", covariant=True)


class PreparedOp(Generic[SpecT]):
    """A spec whose weights a back end has converted to its own format. It is opaque to the model."""


ActivationsT = TypeVar("ActivationsT", bound=Activations)
LinearT = TypeVar("LinearT", bound=PreparedOp[LinearSpec])
NormT = TypeVar("NormT", bound=PreparedOp[NormSpec])
AttentionT = TypeVar("AttentionT", bound=PreparedOp[AttentionSpec])
ConvolutionT = TypeVar("ConvolutionT", bound=PreparedOp[ConvolutionSpec])
ScanT = TypeVar("ScanT", bound=PreparedOp[ScanSpec])
DeltaRuleT = TypeVar("DeltaRuleT", bound=PreparedOp[DeltaRuleSpec])
LatentT = TypeVar("LatentT", bound=PreparedOp[LatentAttentionSpec])
ExpertsT = TypeVar("ExpertsT", bound=PreparedOp[ExpertsSpec])


class OpsProtocol(
    Protocol[ActivationsT, LinearT, NormT, AttentionT, ConvolutionT, ScanT, DeltaRuleT, LatentT, ExpertsT]
):
    """The operations of a model, over one back end's own types. Each returns new activations unless it says otherwise.

    `prepare_*` is called once at load. It may keep or copy the spec's tensors, which are on `device`.
    """

    device: torch.device
    default_kv_dtype: str  # what `--kv-dtype auto` resolves to

    @property
    def weights_bytes(self) -> int:
        """The size of everything that has been prepared so far."""

    def prepare_linear(self, spec: LinearSpec) -> LinearT: ...
    def prepare_norm(self, spec: NormSpec) -> NormT: ...
    def prepare_attention(self, spec: AttentionSpec) -> AttentionT: ...
    def prepare_convolution(self, spec: ConvolutionSpec) -> ConvolutionT: ...
    def prepare_scan(self, spec: ScanSpec) -> ScanT: ...
    def prepare_delta_rule(self, spec: DeltaRuleSpec) -> DeltaRuleT: ...
    def prepare_latent_attention(self, spec: LatentAttentionSpec) -> LatentT: ...
    def prepare_experts(self, spec: ExpertsSpec) -> ExpertsT: ...

    def prepare_constant(self, values: Tensor) -> ActivationsT:
        """Return activations in which every token's row is `values` [width], in every step."""

    def embed(self, tokens: LinearT, positions: LinearT | None, scale: float) -> ActivationsT:
        """Return each token's row of the `tokens` weight times `scale`, plus its position's row of `positions`."""

    def linear(self, x: ActivationsT, op: LinearT, residual: ActivationsT | None = None) -> ActivationsT:
        """Apply `op` to x [n, in_features]. A `residual` is a fused `add`, and its memory may be overwritten."""

    def rms_norm(self, x: ActivationsT, op: NormT) -> ActivationsT: ...

    def activation(self, x: ActivationsT, function: Activation) -> ActivationsT: ...

    def multiply(self, x: ActivationsT, y: ActivationsT) -> ActivationsT:
        """Return the elementwise product. `y` has the shape of `x`, or one column that scales each row."""

    def add(self, x: ActivationsT, y: ActivationsT) -> ActivationsT:
        """Return the sum of two matrices of one shape. It is float32 if either is, so it can be the residual stream."""

    def attend(self, qkv: ActivationsT, op: AttentionT) -> ActivationsT:
        """Map [num_tokens, (num_heads + 2 · num_kv_heads) · head_dim] to [num_tokens, num_heads · head_dim].

        It writes the tokens' keys and values to the cache.
        """

    def attend_latent(self, q: ActivationsT, kv: ActivationsT, op: LatentT) -> ActivationsT:
        """Map q [num_tokens, num_heads · (nope_dim + rope_dim)] to [num_tokens, num_heads · value_dim].

        It writes kv [num_tokens, rank + rope_dim] to the cache.
        """

    def mix_experts(self, x: ActivationsT, router_logits: ActivationsT, op: ExpertsT) -> ActivationsT:
        """Map x [n, width] to [n, width], reading only the experts that router_logits [n, num_experts] select.

        A row with a non-finite logit still selects valid experts, and its result is non-finite.
        """

    def convolve(self, x: ActivationsT, op: ConvolutionT) -> ActivationsT:
        """Convolve x [num_tokens, num_channels] within each sequence, and update the sequences' cached inputs."""

    def scan(
        self, x: ActivationsT, dt: ActivationsT, B: ActivationsT, C: ActivationsT, z: ActivationsT, op: ScanT
    ) -> ActivationsT:
        """Run the recurrence of `ScanSpec` over each sequence's tokens, and update the sequences' cached states.

        x, z and the result are [num_tokens, num_channels], dt is [num_tokens, len(D)], and B and C are
        [num_tokens, num_groups · state_size].
        """

    def apply_delta_rule(self, qkv: ActivationsT, a: ActivationsT, b: ActivationsT, op: DeltaRuleT) -> ActivationsT:
        """Run the recurrence of `DeltaRuleSpec` over each sequence's tokens, and update the sequences' cached states.

        qkv is [num_tokens, 2 · num_key_heads · key_dim + num_value_heads · value_dim], a and b are
        [num_tokens, num_value_heads], and the result is [num_tokens, num_value_heads · value_dim].
        """

    def gather_logit_rows(self, x: ActivationsT) -> ActivationsT:
        """Keep the tokens that are sampled or scored. No operation that uses the cache may take the result.

        It also checks all of `x` for `BatchResult.non_finite_sequences`, so the residual stream must pass through it.
        """

    def compute_logits(self, x: ActivationsT, op: LinearT, soft_cap: float | None = None) -> ActivationsT:
        """Apply the head to x [num_logit_rows, hidden_size], and return float32 [num_logit_rows, vocab_size].

        With a `soft_cap`, each logit becomes soft_cap · tanh(logit / soft_cap).
        """


#: The operations as a model sees them.
Ops = OpsProtocol[
    Activations,
    PreparedOp[LinearSpec],
    PreparedOp[NormSpec],
    PreparedOp[AttentionSpec],
    PreparedOp[ConvolutionSpec],
    PreparedOp[ScanSpec],
    PreparedOp[DeltaRuleSpec],
    PreparedOp[LatentAttentionSpec],
    PreparedOp[ExpertsSpec],
]


class Executor(Protocol):
    """Runs a model on batches. Call `capture_graphs`, `get_free_memory` and `allocate_cache`, in that order, first."""

    limits: BatchLimits

    def capture_graphs(self, forward: Callable[[], Any], layout: CacheLayout, max_context: int) -> None:
        """Compile and record everything that a step can need. `forward` returns the result of `compute_logits`."""

    def get_free_memory(self) -> int:
        """Return the bytes that the weights and the workspace leave for the cache."""

    def allocate_cache(self, num_pages: int) -> None: ...

    def execute(self, batch: Batch) -> Callable[[], BatchResult]:
        """Start a step. The returned function waits for it, and returns its result."""

    def prefault_pages(self, num_used_pages: int) -> bool:
        """Make a few of the pages from `num_used_pages` on resident. Returns quickly, and False if none was left."""

    def get_logits(self, num_rows: int) -> Tensor:
        """Return the last step's float32 [num_rows, vocab_size]. Rows that had adjustments may have been changed."""

    @property
    def cache_pages(self) -> Tensor:
        """uint8 [num_pages, page_bytes]. The order of the bytes within a unit is the back end's own."""

    @property
    def workspace_bytes(self) -> int: ...

    def get_device_memory(self) -> dict[str, int]:
        """Return a GPU's allocated, reserved and total bytes, or nothing on the CPU."""


class Backend(NamedTuple):
    """Each back end's package has `create_backend(config, options)`, which returns this pair."""

    ops: Ops
    executor: Executor
