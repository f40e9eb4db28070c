"""Computes the change of basis in which keys and values lose the least to 4-bit rounding.

A cached vector x is only ever multiplied by another vector y: a key by a query, and a value by the output projection.
With one scale for the vector, the rounding error of x·y is proportional to |x|·|y|. Storing x·A and multiplying it by
y·A⁻ᵀ keeps the product, and the mean of |x·A|·|y·A⁻ᵀ| is least when both have the same second moments. A rotation then
gives all elements about the same variance.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from llama.backends.op_specs import MIN_KEY_RANGE_SHIFT, KVTransform

#: The fractions by which correlations between channels are reduced, since they are estimated from few tokens.
KEY_SHRINKAGE = 0.2
VALUE_SHRINKAGE = 0.5
MIN_RELATIVE_VARIANCE = 1e-9  # keeps the moments invertible if a channel is always zero


@dataclass(kw_only=True)
class KVMoments:
    """The statistics of one cached layer. Each matrix is [num_kv_heads, head_dim, head_dim], at any positive scale."""

    key_means: Tensor  # as in `KVTransform`, but in the model's basis
    range_shift: int
    keys: Tensor  # the covariance around those means
    values: Tensor  # these three are second moments
    queries: Tensor
    output_weights: Tensor  # of the rows of the output projection


def fit_kv_transform(moments: KVMoments) -> KVTransform:
    key, key_inverse = _balance_moments(moments.keys, moments.queries, KEY_SHRINKAGE)
    value, value_inverse = _balance_moments(moments.values, moments.output_weights, VALUE_SHRINKAGE)
    return KVTransform(
        key_means=(moments.key_means.double() @ key).bfloat16().nan_to_num(0, 0, 0),
        range_shift=moments.range_shift,
        query=key_inverse.mT.bfloat16().contiguous(),
        key=key.bfloat16().contiguous(),
        value=value.bfloat16().contiguous(),
        output=value_inverse.bfloat16().contiguous(),
    )


def build_uncalibrated_transform(num_kv_heads: int, head_dim: int) -> KVTransform:
    """Return a plain rotation, which is the best transform if the channels are uncorrelated and of equal variance."""
    rotation = _build_rotation(head_dim).bfloat16().repeat(num_kv_heads, 1, 1)  # it is its own inverse and transpose
    return KVTransform(
        key_means=rotation.new_zeros(num_kv_heads, 1, head_dim),
        range_shift=MIN_KEY_RANGE_SHIFT,
        query=rotation,
        key=rotation,
        value=rotation,
        output=rotation,
    )


def _balance_moments(cached: Tensor, multipliers: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """Return A and its inverse, given the moments of x and of y."""
    factor = torch.linalg.cholesky(_regularize_moments(multipliers, shrinkage))
    eigenvalues, eigenvectors = torch.linalg.eigh(factor.mT @ _regularize_moments(cached, shrinkage) @ factor)
    eigenvalues = eigenvalues.clamp_min(MIN_RELATIVE_VARIANCE**2)
    scales = eigenvalues[:, None] ** 0.25
    rotation = _build_rotation(cached.shape[-1])
    # `torch.inverse` is not used, since MKL's batched LU factorization can fail for large heads.
    inverse = torch.linalg.solve_triangular(factor, rotation @ (eigenvectors * scales).mT, upper=False, left=False)
    return (factor @ eigenvectors / scales) @ rotation, inverse


def _regularize_moments(moments: Tensor, shrinkage: float) -> Tensor:
    """Return a positive definite float64 matrix whose mean variance is about 1."""
    moments = moments.double()
    moments = moments / moments.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    moments = moments.where(moments.isfinite().all((1, 2), keepdim=True), torch.eye(moments.shape[-1]))
    variances = moments.diagonal(dim1=1, dim2=2)
    return (1 - shrinkage) * moments + torch.diag_embed(shrinkage * variances + MIN_RELATIVE_VARIANCE)


def _build_rotation(size: int) -> Tensor:
    """Return the Hartley matrix. Like a Hadamard matrix it is orthogonal with no large element, but it has any size."""
    indices = torch.arange(size, dtype=torch.float64)
    angles = torch.outer(indices, indices) * (math.tau / size)
    return (angles.cos() + angles.sin()) / math.sqrt(size)
