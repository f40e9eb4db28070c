"""The recurrence of a Gated DeltaNet layer."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cache.common.math import ceil_div
from llama.backends.base import PreparedOp
from llama.backends.cuda.batch_metadata import GraphInputs, PrefillWorklist, Worklist
from llama.backends.cuda.device import CudaDevice
from llama.backends.cuda.kernels.delta_rule import (
    CHUNK_TOKENS,
    NUM_CHUNK_TERMS,
    DeltaRuleConstants,
    delta_rule_chunks_kernel,
    delta_rule_kernel,
)
from llama.backends.cuda.ops.ssm import RecurrentOp, choose_matmul_precision
from llama.backends.op_specs import DeltaRuleSpec

TILE_CHANNELS = 32
MIN_KEY_DIM = 16  # the smallest operand of a tensor core


class CudaDeltaRule(RecurrentOp, PreparedOp[DeltaRuleSpec]):
    def __init__(self, device: CudaDevice, spec: DeltaRuleSpec) -> None:
        # The state advances sequentially, so one item covers all of a sequence's tokens.
        num_channels = spec.num_value_heads * spec.value_dim
        super().__init__(device, spec.cache, "ssm", num_channels, device.limits.max_num_batched_tokens)
        self._spec = spec
        self._decode_worklist, self._prefill_worklist = self.worklists
        self._chunk_worklist = PrefillWorklist(strategy_index=spec.cache.strategy_index, tile_tokens=CHUNK_TOKENS.value)
        self.worklists += (self._chunk_worklist,)
        self.weights = (spec.A, spec.dt_bias)

    def run(self, qkv: Tensor, a: Tensor, b: Tensor, inputs: GraphInputs, page_bytes: int) -> Tensor:
        spec = self._spec
        out = qkv.new_empty(len(qkv), self._num_channels)
        state_layout = self._build_state_layout(page_bytes)
        state_layout = replace(state_layout, padded_size=max(MIN_KEY_DIM, state_layout.padded_size))
        operands = (qkv, a, b, *self.weights)
        constants = DeltaRuleConstants(
            num_key_heads=spec.num_key_heads,
            num_value_heads=spec.num_value_heads,
            key_dim=spec.key_dim,
            padded_key_dim=state_layout.padded_size,
            value_dim=spec.value_dim,
            query_scale=spec.key_dim**-0.5,
            qkv_stride=qkv.stride(0),
            a_stride=a.stride(0),
            b_stride=b.stride(0),
            precision=choose_matmul_precision(qkv.dtype),
        )

        def launch_recurrence(worklist: Worklist, chunk_terms: Tensor | None, num_stages: int) -> None:
            num_channel_tiles = spec.num_value_heads * ceil_div(spec.value_dim, TILE_CHANNELS)
            grid = self._compute_grid(num_channel_tiles, worklist.get_capacity(inputs.bucket))
            args = (out, chunk_terms, *operands, inputs.worklists[worklist], self._first_slot)
            sizes = (state_layout, constants, TILE_CHANNELS)
            self._device.launch(delta_rule_kernel, grid, *args, *sizes, num_stages=num_stages)

        launch_recurrence(self._decode_worklist, None, num_stages=1)
        if inputs.bucket.has_prefill:
            chunk_terms = qkv.new_empty(len(qkv), spec.num_value_heads, NUM_CHUNK_TERMS.value, dtype=torch.float32)
            grid = self._compute_grid(spec.num_value_heads, self._chunk_worklist.get_capacity(inputs.bucket))
            chunks = inputs.worklists[self._chunk_worklist]
            self._device.launch(delta_rule_chunks_kernel, grid, chunk_terms, *operands, chunks, constants)
            self._device.launch_first_fit(partial(launch_recurrence, self._prefill_worklist, chunk_terms), (2, 1))
        return out
