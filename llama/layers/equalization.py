"""Equalizes the channels of keys and values at load, for the integer KV dtypes.

An integer vector has one scale, so an outlier channel takes precision from all the others. Dividing a key channel and
multiplying the matching query channel by one factor changes no score, and likewise for a value channel and its column
of the output projection. The rounding error of a dot product is proportional to the product of the two vectors' norms,
which is least when their channels have the same magnitude ratio throughout. Factors are powers of two, so the weights
keep their mantissas, and nothing is added to a step.
"""

from dataclasses import replace

import torch
from torch import Tensor

from llama.backends.op_specs import LinearSpec
from llama.backends.quantized_weights import Int4Weight, dequantize
from llama.config import AttentionConfig

MIN_MEAN_SQUARE = 1e-36  # replaces the mean square of an all-zero channel
MAX_EXPONENT = 24
#: The limit on the ratio of |q|·|k| to √head_dim·|q ⊙ k|. It is 1 for equal channels, and at most 1.15 in SmolLM2-135M.
MAX_NORM_RATIO = 1.4


def equalize_keys(qkv: LinearSpec, config: AttentionConfig) -> LinearSpec:
    """Return `qkv` with each key channel and its query channels scaled toward the same magnitude ratio."""
    if config.qk_norm:  # the norm does not commute with a factor for each channel
        return qkv
    queries, keys, values = _estimate_mean_squares(qkv, config)
    if config.rope:  # the rotation mixes channel i with i + head_dim / 2, so they share a factor
        queries = queries + queries.roll(config.head_dim // 2, -1)
        keys = keys + keys.roll(config.head_dim // 2, -1)
    factors = _compute_factors(keys, queries)
    return _scale_outputs(qkv, [factors.expand_as(queries), 1 / factors, torch.ones_like(values)])


def equalize_values(qkv: LinearSpec, out: LinearSpec, config: AttentionConfig) -> tuple[LinearSpec, LinearSpec]:
    """Equalize the value channels with the columns of `out`, and return the new `qkv` and `out`."""
    if config.v_norm or isinstance(out.weight, Int4Weight):  # the columns of a group share their scale
        return qkv, out
    queries, keys, values = _estimate_mean_squares(qkv, config)
    columns = out.weight.float().square().mean(0).view_as(queries)
    factors = _compute_factors(values, columns)
    qkv = _scale_outputs(qkv, [torch.ones_like(queries), torch.ones_like(keys), 1 / factors])
    return qkv, replace(out, weight=_scale_tensor(out.weight, factors.expand_as(columns).flatten()))


def has_key_outliers(qkv: LinearSpec, config: AttentionConfig) -> bool:
    """Whether int16 scores, whose error follows |q|·|k|, would be much worse than float16's, which follows |q ⊙ k|.

    Equalization can't prevent that where the channels of a rotary pair, or the queries of a KV head, differ widely.
    """
    if config.qk_norm:  # the keys are not equalized, and the projection doesn't give their magnitudes
        return True
    queries, keys, _ = (part.double() + MIN_MEAN_SQUARE for part in _estimate_mean_squares(qkv, config))
    squared_ratios = queries.sum(-1) * keys.sum(-1) / (config.head_dim * (queries * keys).sum(-1))
    return float(squared_ratios.mean().sqrt()) > MAX_NORM_RATIO


def _estimate_mean_squares(qkv: LinearSpec, config: AttentionConfig) -> list[Tensor]:
    """Return the mean squares of q, k and v for uncorrelated inputs, each [num_kv_heads, group size or 1, head_dim]."""
    weight = dequantize(qkv.weight, torch.float32).float()
    if qkv.norm:
        weight = weight * qkv.norm.weight.float()
    mean_squares = weight.norm(dim=1).square()
    if qkv.bias is not None:
        mean_squares += qkv.bias.float().square()
    parts = mean_squares.view(-1, config.head_dim).split([config.num_heads, config.num_kv_heads, config.num_kv_heads])
    return [part.unflatten(0, (config.num_kv_heads, -1)) for part in parts]


def _compute_factors(cached: Tensor, multipliers: Tensor) -> Tensor:
    """Return the divisors [num_kv_heads, 1, head_dim] of the `cached` channels. Both arguments are mean squares."""
    multipliers = multipliers.mean(1, keepdim=True)
    exponents = (cached.clamp_min(MIN_MEAN_SQUARE).log2() - multipliers.clamp_min(MIN_MEAN_SQUARE).log2()) / 4
    exponents -= exponents.median(-1, keepdim=True).values  # a factor for a whole head has no effect
    return exponents.nan_to_num().round().clamp(-MAX_EXPONENT, MAX_EXPONENT).exp2()


def _scale_outputs(qkv: LinearSpec, factor_parts: list[Tensor]) -> LinearSpec:
    factors = torch.cat([part.flatten() for part in factor_parts])
    bias = None if qkv.bias is None else _scale_tensor(qkv.bias, factors)
    row_factors = factors[:, None]
    if isinstance(qkv.weight, Int4Weight):
        weight = replace(qkv.weight, scales=qkv.weight.scales * row_factors, offsets=qkv.weight.offsets * row_factors)
        return replace(qkv, weight=weight, bias=bias)
    return replace(qkv, weight=_scale_tensor(qkv.weight, row_factors), bias=bias)


def _scale_tensor(tensor: Tensor, factors: Tensor) -> Tensor:
    """Return the product in the dtype of `tensor`, or in float32 if it would overflow that."""
    if (factors == 1).all():
        return tensor
    product = tensor * factors
    return product.to(tensor.dtype) if product.abs().max() <= torch.finfo(tensor.dtype).max else product
