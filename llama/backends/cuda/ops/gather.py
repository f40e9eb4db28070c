"""Launches the kernels that gather rows, check them for non-finite values, and copy pages."""

import torch
from torch import Tensor

from cache.common.math import ceil_div
from llama.backends.cuda.batch_metadata import GraphInputs
from llama.backends.cuda.device import CudaDevice
from llama.backends.cuda.kernels.gather import (
    copy_pages_kernel,
    embedding_kernel,
    flag_non_finite_kernel,
    gather_logit_rows_kernel,
)
from llama.backends.cuda.ops.linear import CudaLinear

# The elements that one program processes.
GATHER_TILE_SIZE = 1024
CHECK_TILE_SIZE = 4096
COPY_TILE_SIZE = 4096


def embed_tokens(
    device: CudaDevice,
    inputs: GraphInputs,
    sampled_token_ids: Tensor,
    tokens: CudaLinear,
    positions: CudaLinear | None,
    scale: float,
) -> Tensor:
    """Return the residual stream, which is float32. `sampled_token_ids` are those of the previous step."""
    width = tokens.in_features
    out = torch.empty(inputs.bucket.num_tokens, width, dtype=torch.float32, device=device.torch_device)
    grid = (len(out), ceil_div(width, GATHER_TILE_SIZE))
    ids = (inputs.header, inputs.token_ids, inputs.positions, sampled_token_ids)
    weights = (tokens.weight.values, tokens.weight.scales, tokens.bias, positions.weight.values if positions else None)
    device.launch(embedding_kernel, grid, out, *ids, *weights, float(scale), width, GATHER_TILE_SIZE)
    return out


def gather_logit_rows(device: CudaDevice, inputs: GraphInputs, x: Tensor) -> Tensor:
    width = x.shape[1]
    out = x.new_empty(inputs.bucket.num_sequences, width)
    grid = (len(out), ceil_div(width, GATHER_TILE_SIZE))
    constants = (width, x.stride(0), GATHER_TILE_SIZE)
    device.launch(gather_logit_rows_kernel, grid, out, x, inputs.header, inputs.sampling_params, *constants)
    return out


def flag_non_finite_rows(device: CudaDevice, inputs: GraphInputs, x: Tensor, are_logit_rows: bool) -> None:
    """Check `x`, which is [num_logit_rows, width] if `are_logit_rows` is set, and otherwise [num_tokens, width]."""
    num_rows, width = x.shape
    grid = (num_rows, ceil_div(width, CHECK_TILE_SIZE))
    sampling_params = inputs.sampling_params if are_logit_rows else None
    device.launch(flag_non_finite_kernel, grid, x, inputs.header, sampling_params, width, x.stride(0), CHECK_TILE_SIZE)


def copy_pages(
    device: CudaDevice, cache_pages: Tensor, page_bytes: int, metadata: Tensor, first_word: int, num_copies: int
) -> None:
    """Run the `num_copies` independent copies that `metadata` lists from `first_word` on."""
    page_words = page_bytes // 4
    grid = (num_copies * ceil_div(page_words, COPY_TILE_SIZE),)
    cache_words = cache_pages.view(torch.int32)
    device.launch(copy_pages_kernel, grid, cache_words, metadata, first_word, page_words, COPY_TILE_SIZE)
