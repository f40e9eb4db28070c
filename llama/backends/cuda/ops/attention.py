"""Attention layers. Decode (sequences with one token) and prefill each have their own kernels."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from cache.common.math import ceil_div
from llama.backends.base import PreparedOp
from llama.backends.cuda.batch_metadata import (
    SMALL_BATCH_SEQUENCES,
    GraphInputs,
    PrefillWorklist,
    SplitKVReduceWorklist,
    SplitKVWorklist,
)
from llama.backends.cuda.device import CudaDevice, iter_pipeline_sizes
from llama.backends.cuda.formats import KV_FORMATS
from llama.backends.cuda.kernels.attention import (
    NUM_SPLIT_STATISTICS,
    decode_attention_kernel,
    prefill_attention_kernel,
    reduce_splits_kernel,
)
from llama.backends.cuda.kernels.common import to_triton_dtype
from llama.backends.cuda.kernels.kv_store import AttentionConstants, prefill_store_kernel, rotary_table_kernel
from llama.backends.cuda.kernels.kv_transform import rotate_heads_kernel
from llama.backends.op_specs import AttentionSpec, KVTransform, LatentAttentionSpec, NormSpec

PROGRAMS_PER_SM = 4  # the target when long contexts are split
MIN_SPLIT_KEYS = 64
MAX_SPLITS = 64
MAX_REDUCE_PROGRAMS = 64  # for each head; they loop over any further sequences
WIDE_VECTOR_BYTES = 256  # wider keys need smaller tiles to fit in shared memory
MAX_LATENT_GROUP_SIZE = 16  # so that the outputs of a program's heads fit in its registers
MIN_TILE_SIZE = 16  # of a tensor-core operand, in keys or queries


class DecodeTileConfig(NamedTuple):
    num_keys: int
    num_warps: int
    num_stages: int
    #: Load the first keys before waiting for the query. That lowers the latency, but fewer programs fit on an SM.
    prefetch: bool = False


class PrefillTileConfig(NamedTuple):
    num_queries: int
    num_keys: int
    num_warps: int
    num_stages: int


def choose_prefill_tile(device: CudaDevice, vector_size: int, operand_dtype: torch.dtype) -> PrefillTileConfig:
    vector_bytes = vector_size * operand_dtype.itemsize
    if vector_bytes <= WIDE_VECTOR_BYTES:
        num_stages = 3 if device.is_hopper_or_newer else 2
        return PrefillTileConfig(num_queries=128, num_keys=64, num_warps=4, num_stages=num_stages)
    if vector_size == 256 and operand_dtype != torch.float32:
        tile = PrefillTileConfig(num_queries=128, num_keys=64, num_warps=8, num_stages=2)
    else:
        tile = PrefillTileConfig(num_queries=32, num_keys=16, num_warps=4, num_stages=2)
    if tile.num_queries * vector_bytes > device.max_shared_bytes // 2:
        return tile._replace(num_queries=tile.num_queries // 2, num_warps=4)
    return tile


def choose_decode_tile(vector_bytes: int, num_sequences: int) -> DecodeTileConfig:
    if vector_bytes > WIDE_VECTOR_BYTES:
        return DecodeTileConfig(num_keys=32 if vector_bytes == 2 * WIDE_VECTOR_BYTES else 16, num_warps=4, num_stages=3)
    if num_sequences > 4:
        return DecodeTileConfig(num_keys=64, num_warps=2, num_stages=3)
    return DecodeTileConfig(num_keys=64, num_warps=max(2, vector_bytes // 64), num_stages=2, prefetch=True)


@dataclass(frozen=True, kw_only=True)
class HeadShape:
    num_heads: int
    num_kv_heads: int
    group_size: int  # the query heads that one program processes, which share a KV head
    head_dim: int  # of a query and a key
    value_dim: int
    scale: float


class Rotation(NamedTuple):
    """Layers with equal rotations share a table of cosines and sines."""

    strategy_index: int
    inv_freq: tuple[float, ...]
    rope_scale: float


#: The tables of one step. The first layer with a rotation computes its table.
RotaryTables = dict[Rotation, Tensor]


class AttentionInputs(NamedTuple):
    """Each is [num_tokens, heads, elements]. `k` and `v` have one token stride, and are None if they are cached."""

    q: Tensor
    k: Tensor | None
    v: Tensor | None
    latent_q: Tensor | None = None  # contiguous
    sink_head_offset: int = 0  # see `AttentionConstants`


class _PagedAttention:
    """Rotates q and k, stores k and v, and attends to the cache."""

    def __init__(
        self,
        device: CudaDevice,
        spec: AttentionSpec | LatentAttentionSpec,
        shape: HeadShape,
        dtype: torch.dtype,
        norms: tuple[NormSpec | None, NormSpec | None, NormSpec | None],
    ) -> None:
        """`norms` are those of q, k and v, which have one epsilon."""
        strategy_index = spec.cache.strategy_index
        self._device = device
        self._cache = spec.cache
        self._strategy = spec.strategy
        self._shape = shape
        self._format = KV_FORMATS[spec.strategy.dtype]
        self._operand_dtype = self._format.get_operand_dtype(dtype)
        self._norm_weights = tuple(norm.weight if norm else None for norm in norms)
        self._norm_eps = next((norm.eps for norm in norms if norm), 0.0)
        self._key_means: Tensor | None = None  # these two are those of a `KVTransform`
        self._key_range_shift = 0
        self._rotation = None
        self._cycles_per_position = None
        if spec.inv_freq is not None:
            self._rotation = Rotation(
                strategy_index=strategy_index, inv_freq=tuple(spec.inv_freq.tolist()), rope_scale=float(spec.rope_scale)
            )
            self._cycles_per_position = (spec.inv_freq / math.tau).to(device.torch_device)
        self.weights = (*self._norm_weights, self._cycles_per_position)

        component_layout = spec.cache.block_layout.components["kv"]
        self._unit_bytes = component_layout.component.unit_bytes
        self._format.check_alignment(self._unit_bytes)
        page, byte_offset = component_layout.locate(spec.cache.layer_index)
        self._layer_offset = (page, byte_offset // self._unit_bytes)  # the kernels' `layer_page` and `layer_slot`

        self._num_groups = shape.num_heads // shape.group_size
        self._vector_size = _pad_vector_size(max(shape.head_dim, shape.value_dim))
        tile = choose_prefill_tile(device, self._vector_size, self._operand_dtype)
        self._prefill_tile = tile._replace(num_queries=max(tile.num_queries, next_power_of_2(shape.group_size)))
        self._decode_worklist = SplitKVWorklist(
            strategy_index=strategy_index,
            target_num_splits=ceil_div(PROGRAMS_PER_SM * device.num_sms, self._num_groups),
            min_split_keys=MIN_SPLIT_KEYS,
            max_splits=MAX_SPLITS,
        )
        self._reduce_worklist = SplitKVReduceWorklist(strategy_index=strategy_index, splits=self._decode_worklist)
        self._prefill_worklist = PrefillWorklist(
            strategy_index=strategy_index, tile_tokens=self._prefill_tile.num_queries // shape.group_size
        )
        self.worklists = (self._decode_worklist, self._reduce_worklist, self._prefill_worklist)

    def _attend(
        self, heads: AttentionInputs, inputs: GraphInputs, page_bytes: int, rotary_tables: RotaryTables
    ) -> Tensor:
        """Return [num_tokens, num_heads, value_dim]."""
        modifiers = (self._get_rotary_table(inputs, rotary_tables), *self._norm_weights)
        return self._run_attention(heads, modifiers, inputs, page_bytes)

    def _get_rotary_table(self, inputs: GraphInputs, rotary_tables: RotaryTables) -> Tensor | None:
        if not self._rotation:
            return None
        if self._rotation not in rotary_tables:
            rotary_tables[self._rotation] = self._compute_rotary_table(inputs, self._rotation.rope_scale)
        return rotary_tables[self._rotation]

    def _run_attention(
        self, heads: AttentionInputs, modifiers: tuple[Tensor | None, ...], inputs: GraphInputs, page_bytes: int
    ) -> Tensor:
        """`modifiers` are the rotary table and the weights of the three norms, which the kernels apply to `heads`."""
        operands = (heads.q, heads.k, heads.v, *modifiers)
        constants = self._build_constants(heads, page_bytes)
        out = heads.q.new_empty(len(heads.q), constants.num_heads, constants.value_dim)
        self._run_decode_attention(out, heads.latent_q, operands, constants, inputs)
        if inputs.bucket.has_prefill:
            self._run_prefill_attention(out, heads.latent_q, operands, constants, inputs)
        return out

    def _run_decode_attention(
        self,
        out: Tensor,
        latent_q: Tensor | None,
        operands: tuple[Tensor | None, ...],
        constants: AttentionConstants,
        inputs: GraphInputs,
    ) -> None:
        max_items = self._decode_worklist.get_capacity(inputs.bucket)
        result_size = constants.padded_value_dim + NUM_SPLIT_STATISTICS.value
        split_results = out.new_empty(max_items, constants.num_heads, result_size, dtype=torch.float32)
        tile = choose_decode_tile(self._vector_size * self._operand_dtype.itemsize, inputs.bucket.num_sequences)

        def launch_attention(pipeline: tuple[int, int]) -> None:
            num_stages, tile_keys = pipeline
            grid = (self._num_groups, max_items)
            worklist = inputs.worklists[self._decode_worklist]
            args = (out, latent_q, *operands, split_results, self._key_means, worklist, *self._layer_offset)
            sizes = (constants, next_power_of_2(constants.group_size), tile_keys, tile.prefetch)
            self._device.launch(
                decode_attention_kernel, grid, *args, *sizes, num_warps=tile.num_warps, num_stages=num_stages
            )

        pipelines = iter_pipeline_sizes(tile.num_stages, tile.num_keys, MIN_TILE_SIZE)
        self._device.launch_first_fit(launch_attention, pipelines)
        reduce_grid = (constants.num_heads, min(inputs.bucket.num_sequences, MAX_REDUCE_PROGRAMS))
        reduce_args = (out, split_results, inputs.worklists[self._reduce_worklist], constants, MAX_SPLITS)
        num_warps = min(16, max(4, constants.padded_value_dim // 32))
        self._device.launch(reduce_splits_kernel, reduce_grid, *reduce_args, num_warps=num_warps)

    def _run_prefill_attention(
        self,
        out: Tensor,
        latent_q: Tensor | None,
        operands: tuple[Tensor | None, ...],
        constants: AttentionConstants,
        inputs: GraphInputs,
    ) -> None:
        tile = self._prefill_tile
        tile_tokens = self._prefill_worklist.tile_tokens
        padded_tile_tokens = next_power_of_2(tile_tokens)
        # The programs loop if there are more items than this.
        num_programs = ceil_div(len(out), tile_tokens) + min(inputs.bucket.num_sequences, SMALL_BATCH_SEQUENCES)
        queries = out.new_empty(len(out), 2, constants.num_heads, constants.head_dim, dtype=self._operand_dtype)
        common_args = (self._key_means, inputs.worklists[self._prefill_worklist], *self._layer_offset, constants)
        store_grid = (constants.num_heads + constants.num_kv_heads, num_programs)
        store_args = (queries, *operands, *common_args, tile_tokens, padded_tile_tokens)
        num_warps = min(16, max(4, padded_tile_tokens * self._vector_size // 512))
        self._device.launch(prefill_store_kernel, store_grid, *store_args, num_warps=num_warps)

        def launch_attention(pipeline: tuple[int, int]) -> None:
            num_stages, tile_keys = pipeline
            grid = (self._num_groups, num_programs)
            first_visible = inputs.first_visible[self._cache.strategy_index]
            args = (out, latent_q, queries, first_visible, *common_args, tile.num_queries, tile_keys)
            self._device.launch(prefill_attention_kernel, grid, *args, num_warps=tile.num_warps, num_stages=num_stages)

        pipelines = iter_pipeline_sizes(tile.num_stages, tile.num_keys, MIN_TILE_SIZE)
        self._device.launch_first_fit(launch_attention, pipelines)

    def _compute_rotary_table(self, inputs: GraphInputs, rope_scale: float) -> Tensor:
        num_tokens = inputs.bucket.num_tokens
        head_dim = self._shape.head_dim
        out = torch.empty(num_tokens, 2, 2, head_dim, dtype=torch.float32, device=self._device.torch_device)
        args = (out, inputs.positions, inputs.first_visible[self._cache.strategy_index], self._cycles_per_position)
        constants = (self._strategy.num_sinks, rope_scale, head_dim, _pad_vector_size(head_dim))
        self._device.launch(rotary_table_kernel, (num_tokens,), *args, *constants)
        return out

    def _build_constants(self, heads: AttentionInputs, page_bytes: int) -> AttentionConstants:
        shape = self._shape
        storage_dtype = self._format.storage_dtype
        return AttentionConstants(
            num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            group_size=shape.group_size,
            groups_per_kv_head=self._num_groups // shape.num_kv_heads,
            head_dim=shape.head_dim,
            padded_head_dim=_pad_vector_size(shape.head_dim),
            value_dim=shape.value_dim,
            padded_value_dim=_pad_vector_size(shape.value_dim),
            is_latent=heads.latent_q is not None,
            q_stride=heads.q.stride(0),
            q_head_stride=heads.q.stride(1),
            kv_stride=0 if heads.k is None else heads.k.stride(0),
            scale=float(shape.scale),
            norm_eps=self._norm_eps,
            num_sinks=self._strategy.num_sinks,
            block_size=self._strategy.block_size,
            pages_per_block=self._cache.block_layout.num_pages,
            page_size=page_bytes // storage_dtype.itemsize,
            unit_size=self._unit_bytes // storage_dtype.itemsize,
            storage_dtype=to_triton_dtype(storage_dtype),
            max_stored_value=self._format.max_value,
            has_scales=self._format.has_scales,
            key_packing=self._format.key_packing,
            value_packing=self._format.value_packing,
            num_key_ranges=0 if self._key_means is None else self._key_means.shape[1],
            key_range_shift=self._key_range_shift,
            sink_head_offset=heads.sink_head_offset,
            operand_dtype=to_triton_dtype(self._operand_dtype),
        )


class CudaAttention(_PagedAttention, PreparedOp[AttentionSpec]):
    def __init__(self, device: CudaDevice, spec: AttentionSpec) -> None:
        config = spec.config
        shape = HeadShape(
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            group_size=config.num_heads // config.num_kv_heads,
            head_dim=config.head_dim,
            value_dim=config.head_dim,
            scale=config.scale,
        )
        super().__init__(device, spec, shape, spec.dtype, (spec.q_norm, spec.k_norm, spec.v_norm))
        self._reads_shared_kv = spec.reads_shared_kv

    def run(self, qkv: Tensor, inputs: GraphInputs, page_bytes: int, rotary_tables: RotaryTables) -> Tensor:
        shape = self._shape
        vectors = qkv.unflatten(1, (-1, shape.head_dim))
        if self._reads_shared_kv:
            heads = AttentionInputs(q=vectors, k=None, v=None)
        else:
            q, k, v = vectors.split([shape.num_heads, shape.num_kv_heads, shape.num_kv_heads], 1)
            heads = AttentionInputs(q=q, k=k, v=v)
        return self._attend(heads, inputs, page_bytes, rotary_tables).flatten(1)


class CudaTransformedAttention(CudaAttention):
    """Attention with a `KVTransform`, whose matrices would not fit in the attention kernels' shared memory.

    One batched product transforms all of a token's vectors before those kernels, and another its outputs after them.
    """

    def __init__(self, device: CudaDevice, spec: AttentionSpec, transform: KVTransform) -> None:
        super().__init__(device, spec)
        self._num_query_sets = 2 if spec.strategy.num_sinks else 1
        matrices = [transform.query.repeat_interleave(self._shape.group_size, 0)] * self._num_query_sets
        if not spec.reads_shared_kv:
            matrices += [transform.key, transform.value]
        self._input_matrices = torch.cat(matrices).to(spec.dtype)
        self._output_matrices = transform.output.repeat_interleave(self._shape.group_size, 0).to(spec.dtype)
        self._key_means = transform.key_means.contiguous()
        self._key_range_shift = transform.range_shift
        self.weights += (self._input_matrices, self._output_matrices, self._key_means)

    def _attend(
        self, heads: AttentionInputs, inputs: GraphInputs, page_bytes: int, rotary_tables: RotaryTables
    ) -> Tensor:
        shape = self._shape
        num_tokens = len(heads.q)
        num_vectors = len(self._input_matrices)
        rotated = self._input_matrices.new_empty(num_tokens, num_vectors, shape.head_dim)
        operands = (heads.q, heads.k, heads.v, self._get_rotary_table(inputs, rotary_tables), *self._norm_weights)
        constants = (self._build_constants(heads, page_bytes), num_vectors, next_power_of_2(shape.group_size))
        grid = (num_tokens, shape.num_kv_heads)
        self._device.launch(rotate_heads_kernel, grid, rotated, *operands, *constants)
        vectors = torch.empty_like(rotated)
        self._device.run_cublas_bmm(rotated, self._input_matrices, vectors)

        transformed = AttentionInputs(q=vectors, k=None, v=None, sink_head_offset=shape.num_heads)
        if heads.k is not None:
            k, v = vectors[:, self._num_query_sets * shape.num_heads :].chunk(2, 1)
            transformed = transformed._replace(k=k, v=v)
        y = self._run_attention(transformed, (None, None, None, None), inputs, page_bytes)
        out = torch.empty_like(y)
        self._device.run_cublas_bmm(y, self._output_matrices, out)
        return out.to(heads.q.dtype)


class CudaLatentAttention(_PagedAttention, PreparedOp[LatentAttentionSpec]):
    """For the kernels, the key is the rotary part of the stored vector, and the value is the latent."""

    def __init__(self, device: CudaDevice, spec: LatentAttentionSpec) -> None:
        num_heads, _, rank = spec.key_projection.shape
        shape = HeadShape(
            num_heads=num_heads,
            num_kv_heads=1,
            group_size=max(size for size in range(1, MAX_LATENT_GROUP_SIZE + 1) if num_heads % size == 0),
            head_dim=2 * len(spec.inv_freq),
            value_dim=rank,
            scale=spec.scale,
        )
        super().__init__(device, spec, shape, spec.key_projection.dtype, (None, None, spec.latent_norm))
        self._key_projection = spec.key_projection.contiguous()
        self._value_projection = spec.value_projection.contiguous().mT
        self.weights += (self._key_projection, self._value_projection)

    def run(self, q: Tensor, kv: Tensor, inputs: GraphInputs, page_bytes: int, rotary_tables: RotaryTables) -> Tensor:
        num_heads, nope_dim, rank = self._key_projection.shape
        q = q.unflatten(1, (num_heads, -1))
        latent_q = q.new_empty(len(q), num_heads, rank)
        self._device.run_cublas_bmm(q[..., :nope_dim], self._key_projection, latent_q)
        heads = AttentionInputs(q=q[..., nope_dim:], k=kv[:, None, rank:], v=kv[:, None, :rank], latent_q=latent_q)
        latent_outputs = self._attend(heads, inputs, page_bytes, rotary_tables)
        out = q.new_empty(len(q), num_heads, self._value_projection.shape[2])
        self._device.run_cublas_bmm(latent_outputs, self._value_projection, out)
        return out.flatten(1)


def _pad_vector_size(size: int) -> int:
    return max(MIN_TILE_SIZE, next_power_of_2(size))
