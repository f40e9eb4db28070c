"""Reads the tensors of a GGUF file. 4-bit matrices are repacked without loss, and other quantized ones are widened."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from torch import Tensor

from cache.common.errors import UserError
from llama.backends.quantized_weights import INT4_GROUP_SIZE, Int4Weight, Weight, concatenate_rows, map_rows
from llama.checkpoint.gguf_file import FLOAT_DTYPES, GGUFTensor, read_gguf
from llama.config import ModelConfig

logger = logging.getLogger(__name__)

CHUNK_ELEMENTS = 1 << 22  # are converted at a time, which bounds the temporary arrays


def index_gguf(path: Path, config: ModelConfig) -> dict[str, Callable[[], Weight]]:
    """Return a function that loads each tensor, by its name in the file, and log which types are widened."""
    file = read_gguf(path)
    dtype = getattr(torch, config.dtype)
    loaders: dict[str, Callable[[], Weight]] = {}
    num_widened: Counter[str] = Counter()
    for name, tensor in file.tensors.items():
        if file.is_served_in_int4(name):
            loaders[name] = partial(_read_int4, tensor, dtype)
        elif len(tensor.shape) == 1:
            loaders[name] = partial(read_dense_tensor, tensor, torch.float32)
        else:
            loaders[name] = partial(read_dense_tensor, tensor, dtype)
            if FLOAT_DTYPES.get(tensor.ggml_type) != config.dtype:
                num_widened[tensor.ggml_type.name] += 1
        if config.has_interleaved_qk and name.split(".")[-2:-1] in (["attn_q"], ["attn_k"]):
            assert config.attention
            loaders[name] = partial(_read_deinterleaved, loaders[name], config.attention.head_dim)
    if num_widened:
        counts = ", ".join(f"{count} in {type_name}" for type_name, count in num_widened.most_common())
        logger.info("Converting these matrices of %s to %s: %s", path.name, config.dtype, counts)
    return loaders


def read_dense_tensor(tensor: GGUFTensor, dtype: torch.dtype) -> Tensor:
    rows = torch.empty(tensor.num_rows, tensor.shape[-1], dtype=dtype)
    for start, stop in _list_chunks(tensor):
        try:
            rows[start:stop] = torch.from_numpy(quants.dequantize(tensor.read_rows(start, stop), tensor.ggml_type))
        except NotImplementedError:
            raise UserError(f"the ggml type {tensor.ggml_type.name} is not supported") from None
    return rows.view(tensor.shape)


def _list_chunks(tensor: GGUFTensor) -> list[tuple[int, int]]:
    step = max(1, CHUNK_ELEMENTS // tensor.shape[-1])
    return [(start, min(start + step, tensor.num_rows)) for start in range(0, tensor.num_rows, step)]


def _read_int4(tensor: GGUFTensor, dtype: torch.dtype) -> Weight:
    chunks = [_repack_rows(tensor.read_rows(*chunk), tensor.ggml_type, dtype) for chunk in _list_chunks(tensor)]
    return concatenate_rows(chunks)


def _repack_rows(rows: np.ndarray, ggml_type: GGMLQuantizationType, dtype: torch.dtype) -> Int4Weight:
    """A block has its float16 factors, Q4_K's 6-bit factors of each group, and then its codes."""
    block_size, block_bytes = GGML_QUANT_SIZES[ggml_type]
    blocks = rows.reshape(-1, block_bytes)
    header = blocks[:, : -block_size // 2]
    factors = header.view(np.float16)[:, :2].astype(np.float32)
    scales = factors[:, :1]
    run_bytes = INT4_GROUP_SIZE // 2  # their low halves are consecutive codes, and their high halves the next ones
    if ggml_type == GGMLQuantizationType.Q4_0:
        offsets = -8 * scales
    elif ggml_type == GGMLQuantizationType.Q4_1:
        offsets = factors[:, 1:]
    else:
        group_scales, group_minima = quants.Q4_K.get_scale_min(header[:, 4:])
        scales = scales * group_scales
        offsets = -factors[:, 1:] * group_minima
        run_bytes = INT4_GROUP_SIZE
    runs = blocks[:, -block_size // 2 :].reshape(-1, run_bytes)
    codes = np.concatenate([runs & 15, runs >> 4], axis=1)
    return Int4Weight.from_codes(
        codes=torch.from_numpy(codes.reshape(len(rows), -1)),
        scales=torch.from_numpy(scales.reshape(len(rows), -1)),
        offsets=torch.from_numpy(offsets.reshape(len(rows), -1)),
        dtype=dtype,
    )


def _read_deinterleaved(load: Callable[[], Weight], head_dim: int) -> Weight:
    """Move each rotary pair of a head from the rows 2i and 2i + 1 to the rows i and i + head_dim / 2."""
    return map_rows(load(), lambda rows: rows.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2))
