"""The fixed-size state of a state-space model (SSM), a linear attention layer or a short convolution."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from cache.common.dtypes import ELEMENT_BYTES
from cache.common.math import ceil_div
from cache.strategies.base import BlockRange, CacheComponent, CacheStrategy, StateKind

UNIT_CHANNELS = 16  # a state is split across pages in units of this many channels


class _StateShape(NamedTuple):
    num_channels: int
    num_units: int
    channel_bytes: int


@dataclass(frozen=True, kw_only=True)
class RecurrentState(CacheStrategy):
    """Stores an SSM's state, and the last inputs of the convolution that precedes it."""

    num_channels: int  # 0 if the layer is only a convolution
    state_size: int
    num_groups: int = 1  # the channels of a group share B and C; a unit never spans two groups
    num_conv_channels: int = 0
    conv_state_size: int = 0  # the convolution's kernel size minus one

    updates_in_place: ClassVar[bool] = True

    @cached_property
    def _shapes(self) -> dict[StateKind, _StateShape]:
        element_bytes = ELEMENT_BYTES[self.dtype]
        shapes = {}
        if self.num_channels:
            shapes["ssm"] = _StateShape(
                num_channels=self.num_channels,
                num_units=self.num_groups * ceil_div(self.num_channels // self.num_groups, UNIT_CHANNELS),
                channel_bytes=self.state_size * element_bytes,
            )
        if self.num_conv_channels:
            shapes["conv"] = _StateShape(
                num_channels=self.num_conv_channels,
                num_units=ceil_div(self.num_conv_channels, UNIT_CHANNELS),
                channel_bytes=self.conv_state_size * element_bytes,
            )
        return shapes

    @property
    def components(self) -> tuple[CacheComponent, ...]:
        return tuple(
            CacheComponent(kind=kind, num_units=shape.num_units, unit_bytes=UNIT_CHANNELS * shape.channel_bytes)
            for kind, shape in self._shapes.items()
        )

    def get_required_blocks(self, start: int, stop: int) -> BlockRange:
        num_blocks = ceil_div(stop, self.block_size)
        return BlockRange(num_pinned=0, start=max(0, num_blocks - 1), stop=num_blocks)

    def count_peak_blocks(self, num_tokens: int) -> int:
        return min(num_tokens, 1)

    def compute_theoretical_bytes(self, num_tokens: int) -> dict[StateKind, int]:
        if not num_tokens:
            return dict.fromkeys(self._shapes, 0)
        return {
            kind: self.num_layers * shape.num_channels * shape.channel_bytes for kind, shape in self._shapes.items()
        }

    def format_formula(self) -> str:
        element_bytes = ELEMENT_BYTES[self.dtype]
        return " + ".join(
            f"{self.num_layers} · {shape.num_channels} · {shape.channel_bytes // element_bytes} · {element_bytes}"
            for shape in self._shapes.values()
        )

    def compute_padding_bytes(self, blocks: BlockRange, num_tokens: int) -> dict[StateKind, int]:
        padding = {}
        for kind, shape in self._shapes.items():
            num_unused_channels = shape.num_units * UNIT_CHANNELS - shape.num_channels
            padding[kind] = blocks.num_blocks * self.num_layers * num_unused_channels * shape.channel_bytes
        return padding
