"""Owns the buffer of logits, and launches the kernels that sample from it."""

import torch
from triton import next_power_of_2

from cache.common.math import ceil_div
from llama.backends.cuda.batch_metadata import GraphInputs
from llama.backends.cuda.device import CudaDevice
from llama.backends.cuda.kernels.sampling import (
    CHUNK_SIZE,
    SamplerConstants,
    adjust_logits_kernel,
    reduce_chunks_kernel,
    sample_kernel,
)

MAX_TILE_CHUNKS = 128


class CudaSampler:
    def __init__(self, device: CudaDevice, vocab_size: int) -> None:
        max_rows = device.limits.max_num_logit_rows
        num_chunks = ceil_div(vocab_size, CHUNK_SIZE.value)
        padded_num_chunks = next_power_of_2(num_chunks)
        self.logits = torch.empty(max_rows, vocab_size, dtype=torch.float32, device=device.torch_device)
        self.sampled_token_ids = torch.zeros(max_rows, dtype=torch.int32, device=device.torch_device)
        self._chunk_stats = self.logits.new_empty(max_rows, 3, padded_num_chunks)
        self._log_sum_exps = self.logits.new_empty(max_rows)
        self._device = device
        self._constants = SamplerConstants(
            size=vocab_size,
            num_chunks=num_chunks,
            padded_num_chunks=padded_num_chunks,
            tile_chunks=min(padded_num_chunks, MAX_TILE_CHUNKS),
        )

    def run(self, inputs: GraphInputs) -> None:
        device = self._device
        num_rows = inputs.bucket.num_sequences
        num_tiles = self._constants.padded_num_chunks // self._constants.tile_chunks
        buffers = (self.logits, self._chunk_stats, self._log_sum_exps)
        params = (inputs.header, inputs.sampling_params, self._constants)
        device.launch(adjust_logits_kernel, (num_rows,), *buffers, *params, num_warps=16)
        device.launch(reduce_chunks_kernel, (num_tiles, num_rows), self.logits, self._chunk_stats, *params, num_warps=8)
        device.launch(sample_kernel, (num_rows,), self.sampled_token_ids, *buffers, *params, num_warps=16)
