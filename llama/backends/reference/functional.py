"""The operations' mathematics for one sequence, as pure functions that use no cache."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llama.backends.op_specs import ExpertsSpec, FusedGate, NormSpec
from llama.config import Activation, RoutingConfig

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
}

L2_NORM_EPS = 1e-6


def apply_gate(x: Tensor, gate: FusedGate) -> Tensor:
    g, u = x.chunk(2, -1)
    if gate == "silu_of_product":
        return F.silu(g * u)
    return ACTIVATIONS["silu" if gate == "silu_and_mul" else "gelu_tanh"](g) * u


def apply_rms_norm(x: Tensor, norm: NormSpec | None) -> Tensor:
    if norm is None:
        return x
    groups = x.unflatten(-1, (norm.num_groups, -1))
    mean_square = groups.square().mean(-1, keepdim=True)
    groups = groups / (mean_square.sqrt() + norm.eps if norm.eps_outside else (mean_square + norm.eps).sqrt())
    return groups.flatten(-2) * norm.weight.float()


def apply_rope(x: Tensor, positions: Tensor, inv_freq: Tensor | None, rope_scale: float) -> Tensor:
    """Rotate x [num_tokens, num_heads, head_dim] by `positions` [num_tokens]."""
    if inv_freq is None:
        return x
    angles = positions[:, None, None].double() * inv_freq.to(x.device)
    cos = (rope_scale * angles.cos()).float()
    sin = (rope_scale * angles.sin()).float()
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def transform_heads(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply x [num_tokens, num_heads, head_dim] by the matrices [num_kv_heads, head_dim, head_dim] of its heads."""
    return torch.einsum("thd,hde->the", x, matrices.float().repeat_interleave(x.shape[1] // len(matrices), 0))


def compute_attention_scores(q: Tensor, k: Tensor) -> Tensor:
    """Return [num_heads, num_queries, num_keys].

    q is [num_queries, num_heads, head_dim], and k is [num_keys, num_kv_heads, head_dim].
    """
    return torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1))


def compute_attention_output(scores: Tensor, is_visible: Tensor, v: Tensor) -> Tensor:
    """Return [num_queries, num_heads · head_dim]. `is_visible` is [num_queries, num_keys], and v is shaped like k."""
    weights = scores.masked_fill(~is_visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(len(scores) // v.shape[1], 1)).flatten(1)


def scan_by_recurrence(
    h: Tensor, x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, state_dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """Return C·h for each token, and the last h.

    h and A are [num_channels, state_size], x and delta are [num_tokens, num_channels], and B and C are
    [num_tokens, num_groups, state_size].
    """
    outputs = []
    group_size = len(h) // B.shape[1]
    for x_t, delta_t, B_t, C_t in zip(x, delta, B, C, strict=True):
        h = (delta_t[:, None] * A).exp() * h + (delta_t * x_t)[:, None] * B_t.repeat_interleave(group_size, 0)
        h = h.to(state_dtype).float()
        outputs.append((C_t.repeat_interleave(group_size, 0) * h).sum(1))
    return torch.stack(outputs), h


def scan_by_convolution(h: Tensor, x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `scan_by_recurrence` for a constant delta [num_channels], B and C [state_size].

    It convolves x with the kernel C·Āᵏ·B̄, by FFT.
    """
    num_tokens = len(x)
    powers = (torch.arange(num_tokens + 1, device=x.device)[:, None, None] * (delta[:, None] * A)).exp()  # Āᵏ
    B_bar = delta[:, None] * B
    kernel = (powers[:-1] * B_bar) @ C
    spectrum = torch.fft.rfft(x, 2 * num_tokens, dim=0) * torch.fft.rfft(kernel, 2 * num_tokens, dim=0)
    y = torch.fft.irfft(spectrum, 2 * num_tokens, dim=0)[:num_tokens] + (powers[1:] * h) @ C
    return y, powers[-1] * h + B_bar * torch.einsum("kcn,kc->cn", powers[:-1], x.flip(0))


def convolve_causally(history: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs for x [num_tokens, num_channels], and the next `history` [num_channels, kernel_size − 1]."""
    inputs = torch.cat([history, x.T], 1)
    y = F.conv1d(inputs, weight.float()[:, None], bias.float(), groups=len(weight))
    return y.T, inputs[:, len(x) :]


def apply_delta_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the outputs [num_tokens, num_value_heads · value_dim] of `DeltaRuleSpec`, and the last state.

    `state` is Sᵀ [num_value_heads, value_dim, key_dim]. q and k are [num_tokens, num_key_heads, key_dim], v is
    [num_tokens, num_value_heads, value_dim], and `decay` and `beta` are [num_tokens, num_value_heads].
    """

    def normalize_heads(x: Tensor) -> Tensor:
        x = x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()
        return x.repeat_interleave(len(state) // x.shape[1], 1)[:, :, None]

    q = normalize_heads(q) / q.shape[-1] ** 0.5
    outputs = []
    for q_t, k_t, v_t, decay_t, beta_t in zip(q, normalize_heads(k), v, decay, beta, strict=True):
        state = decay_t[:, None, None] * state
        correction = beta_t[:, None] * (v_t - (state * k_t).sum(-1))
        state = (state + correction[..., None] * k_t).to(state_dtype).float()
        outputs.append((state * q_t).sum(-1).flatten())
    return torch.stack(outputs), state


def select_experts(logits: Tensor, routing: RoutingConfig, selection_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the indices and the weights, each [n, top_k], of the experts that `logits` [n, num_experts] select."""

    def find_top_indices(values: Tensor, count: int) -> Tensor:
        return values.argsort(dim=-1, descending=True, stable=True)[:, :count]

    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    biased_scores = scores if selection_bias is None else scores + selection_bias
    if routing.num_groups > 1:
        groups = biased_scores.unflatten(1, (routing.num_groups, -1))
        group_scores = groups.topk(routing.num_group_scores).values.sum(-1)
        top_groups = find_top_indices(group_scores, routing.top_groups)
        is_excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter(1, top_groups, False)
        biased_scores = groups.masked_fill(is_excluded[..., None], -torch.inf).flatten(1)
    indices = find_top_indices(biased_scores, routing.top_k)
    weights = scores.gather(1, indices)
    if routing.normalizes:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return indices, weights


def mix_experts(x: Tensor, router_logits: Tensor, spec: ExpertsSpec) -> Tensor:
    indices, weights = select_experts(router_logits, spec.routing, spec.selection_bias)
    y = torch.zeros_like(x)
    for expert in indices.unique().tolist():
        rows, ranks = torch.where(indices == expert)
        hidden = F.linear(x[rows], spec.up[expert].float())
        hidden = ACTIVATIONS["relu2"](hidden) if spec.gate == "relu2" else apply_gate(hidden, spec.gate)
        y[rows] += weights[rows, ranks, None] * spec.expert_scales[expert] * F.linear(hidden, spec.down[expert].float())
    return y.where(router_logits.isfinite().all(1, keepdim=True), torch.nan)
