"""Reads and writes one sequence's state in the cache's pages."""

import torch
from torch import Tensor

from cache.common.dtypes import PACKED_KV_BITS, SCALE_BYTES
from cache.common.math import ceil_div
from cache.strategies import PagedKV, StateKind
from cache.strategies.recurrent_state import UNIT_CHANNELS
from llama.backends.batch import FIRST_POSITION, FIRST_TOKEN, NUM_TOKENS, Batch, get_table_column
from llama.backends.op_specs import LayerCacheRef
from llama.backends.reference.kv_codec import decode_vectors, encode_vectors


class SequenceCache:
    """One layer's state for one sequence of a batch, whose tokens are at `rows`, with the positions [start, stop)."""

    def __init__(self, cache_pages: Tensor, batch: Batch, sequence_index: int, layer: LayerCacheRef) -> None:
        device = cache_pages.device
        fields = batch.sequences[sequence_index].tolist()
        self.rows = slice(fields[FIRST_TOKEN], fields[FIRST_TOKEN] + fields[NUM_TOKENS])
        self.start: int = fields[FIRST_POSITION]
        self.stop: int = self.start + fields[NUM_TOKENS]
        self.positions = torch.arange(self.start, self.stop, device=device)
        self.first_visible = torch.from_numpy(batch.first_visible[layer.strategy_index, self.rows]).to(device).long()
        self._dtype_name = layer.block_layout.strategy.dtype

        column = get_table_column(layer.strategy_index)
        self._block_table = torch.from_numpy(batch.pages[fields[column] :]).to(device).long()
        self._num_expired = fields[column + 1]
        self._cache_pages = cache_pages
        self._layer = layer

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of a recurrent state."""
        dtype: torch.dtype = getattr(torch, self._dtype_name)
        return dtype

    def write_kv(self, kv: Tensor) -> None:
        """Store kv [num_tokens, num_vectors, head_dim] at `positions`."""
        if bits := PACKED_KV_BITS.get(self._dtype_name):
            k, v = kv.chunk(2, 1)
            raw = torch.cat([encode_vectors(k, f"int{bits.key}"), encode_vectors(v, f"int{bits.value}")], -1)
        else:
            raw = encode_vectors(kv, self._dtype_name)
        layer_bytes, index = self._locate_tokens(self.positions)
        layer_bytes[index] = raw.view(len(kv), *layer_bytes.shape[2:])

    def read_kv(self, positions: Tensor) -> Tensor:
        """Return float32 [len(positions), num_vectors, head_dim]."""
        layer_bytes, index = self._locate_tokens(positions)
        raw = layer_bytes[index]
        if not (bits := PACKED_KV_BITS.get(self._dtype_name)):
            return decode_vectors(raw, self._dtype_name)
        heads = raw.unflatten(1, (-1, 2)).flatten(2)  # each is a key followed by its value
        key_bytes = (heads.shape[2] - 2 * SCALE_BYTES) * bits.key // sum(bits) + SCALE_BYTES
        k = decode_vectors(heads[..., :key_bytes], f"int{bits.key}")
        return torch.cat([k, decode_vectors(heads[..., key_bytes:], f"int{bits.value}")], 1)

    def read_state(self, kind: StateKind, num_channels: int, num_groups: int = 1) -> Tensor:
        """Return float32 [num_channels, elements in a channel], which is zero at position 0."""
        state = self._cache_pages[self._locate_channels(kind, num_channels, num_groups)].view(self.dtype).float()
        return state if self.start else torch.zeros_like(state)

    def write_state(self, kind: StateKind, state: Tensor, num_groups: int = 1) -> None:
        raw = state.to(self.dtype).contiguous().view(torch.uint8)
        self._cache_pages[self._locate_channels(kind, len(state), num_groups)] = raw

    def _locate_tokens(self, positions: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return the layer's bytes [num_pages, block_size, num_vectors, vector_bytes], and `positions`' index."""
        block_layout = self._layer.block_layout
        strategy = block_layout.strategy
        assert isinstance(strategy, PagedKV)
        layout = block_layout.components["kv"]
        page_in_block, offset = layout.locate(self._layer.layer_index)
        units = self._cache_pages[:, offset : offset + layout.component.unit_bytes]
        layer_bytes = units.unflatten(1, (strategy.block_size, -1, strategy.vector_bytes))

        num_pinned = ceil_div(strategy.num_sinks, strategy.block_size)
        blocks = positions // strategy.block_size
        entries = torch.where(blocks < num_pinned, blocks, blocks - self._num_expired)
        pages = self._block_table[entries * block_layout.num_pages + page_in_block]
        return layer_bytes, (pages, positions % strategy.block_size)

    def _locate_channels(self, kind: StateKind, num_channels: int, num_groups: int) -> tuple[Tensor, Tensor]:
        """Return the index into the cache's pages that selects the state's bytes [num_channels, channel_bytes]."""
        device = self._cache_pages.device
        layout = self._layer.block_layout.components[kind]
        num_units = layout.component.num_units
        unit_locations = [layout.locate(self._layer.layer_index, unit) for unit in range(num_units)]

        channels = torch.arange(num_channels, device=device)
        group_size = num_channels // num_groups
        index_in_group = channels % group_size
        units = channels // group_size * (num_units // num_groups) + index_in_group // UNIT_CHANNELS
        pages_in_block, unit_offsets = torch.tensor(unit_locations, device=device)[units].T
        channel_bytes = layout.component.unit_bytes // UNIT_CHANNELS
        offsets = unit_offsets + index_in_group % UNIT_CHANNELS * channel_bytes
        return self._block_table[pages_in_block][:, None], offsets[:, None] + torch.arange(channel_bytes, device=device)
