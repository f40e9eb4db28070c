"""Converts keys and values to and from the bytes of a KV dtype."""

import torch
from torch import Tensor

from cache.common.dtypes import SCALE_BYTES
from llama.backends.op_specs import INT4_PEAKS


def encode_vectors(x: Tensor, dtype: str) -> Tensor:
    """Map float32 [..., head_dim] to uint8 [..., vector_bytes]. An integer vector is followed by its scale."""
    if dtype not in ("int8", "int4"):
        float_dtype = getattr(torch, dtype)
        # An overflow is stored as NaN: the softmax would hide a score of −∞ from an infinite key.
        return x.where(x.abs() <= torch.finfo(float_dtype).max, torch.nan).to(float_dtype).view(torch.uint8)
    magnitude = x.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    if dtype == "int8":
        scale = magnitude / 127
        codes = (x / scale).round().to(torch.int8)
    else:
        codes, scale = _quantize_int4(x / magnitude)
        scale = scale * magnitude
        codes = codes[..., 0::2] & 15 | codes[..., 1::2] << 4
    return torch.cat([codes.view(torch.uint8), scale.view(torch.uint8)], -1)


def decode_vectors(raw: Tensor, dtype: str) -> Tensor:
    """Invert `encode_vectors`, up to its rounding."""
    if dtype not in ("int8", "int4"):
        return raw.view(getattr(torch, dtype)).float()
    codes = raw[..., :-SCALE_BYTES].view(torch.int8)
    if dtype == "int4":
        codes = torch.stack([codes << 4 >> 4, codes >> 4], -1).flatten(-2)
    return codes * raw[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)


def _quantize_int4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 codes and their scale, by the rule that `INT4_PEAKS` describes. `x` is within [−1, 1]."""
    candidates = torch.stack([(x * peak).round().clamp(-8, 7) for peak in INT4_PEAKS])
    products = (candidates * x).sum(-1, keepdim=True)
    scales = products / candidates.square().sum(-1, keepdim=True).clamp_min(1)
    best = (products * scales).argmax(0, keepdim=True)
    return candidates.take_along_dim(best, 0)[0].to(torch.int8), scales.take_along_dim(best, 0)[0]
