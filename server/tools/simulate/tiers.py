"""Cache tiers that store no bytes, and whose transfers take time on a virtual clock."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from cache.common.errors import UserError
from cache.common.units import format_size
from cache.tiers.base import BlockKey, BlockRead
from cache.tiers.host import HostTier

MAX_TIER_PAGES = 1 << 23  # a tier lists its free pages


@dataclass(frozen=True, kw_only=True)
class TierOptions:
    """A budget of 0 disables its tier."""

    host_budget_bytes: int = 0
    disk_budget_bytes: int = 0
    host_bytes_per_second: float  # between the device and host memory
    disk_bytes_per_second: float

    def check_budgets(self, page_bytes: int) -> None:
        max_bytes = MAX_TIER_PAGES * page_bytes
        if max(self.host_budget_bytes, self.disk_budget_bytes) > max_bytes:
            raise UserError(
                f"--host-cache-budget and --disk-cache-budget are limited to {format_size(max_bytes)} with this model "
                "and block size; a larger --block-size allows more"
            )


class SimulatedPageIO:
    """Implements `PageIO`. As on a device, a copy delays the steps after it."""

    def __init__(self, page_bytes: int, bytes_per_second: float, advance_clock: Callable[[float], None]) -> None:
        self.page_bytes = page_bytes
        self._page_seconds = page_bytes / bytes_per_second
        self._advance_clock = advance_clock

    def allocate_host_pages(self, num_pages: int) -> np.ndarray:
        return np.empty((num_pages, 0), np.uint8)

    def copy_to_host(self, pages: Sequence[int], buffer: np.ndarray, rows: Sequence[int]) -> None:
        self._advance_clock(len(pages) * self._page_seconds)

    def copy_from_host(self, buffer: np.ndarray, rows: Sequence[int], pages: Sequence[int]) -> None:
        self._advance_clock(len(pages) * self._page_seconds)

    def record_event(self) -> Callable[[], object]:
        return lambda: None


class SimulatedDiskTier(HostTier):
    """It evicts in the disk tier's order, which is the host tier's. Reads run one at a time, beside the steps."""

    def __init__(
        self, page_io: SimulatedPageIO, budget_bytes: int, bytes_per_second: float, clock: Callable[[], float]
    ) -> None:
        super().__init__(page_io, budget_bytes, name="disk")
        self._bytes_per_second = bytes_per_second
        self._clock = clock
        self._reads: deque[tuple[float, Future[None]]] = deque()  # with the time at which each ends
        self.seconds_per_byte = 1 / bytes_per_second

    @property
    def next_read_time(self) -> float | None:
        return self._reads[0][0] if self._reads else None

    def start_read(self, key: BlockKey) -> BlockRead:
        self.seconds_per_byte = 1 / self._bytes_per_second  # as measured again, after any skipped loads
        start_time = max(self._clock(), self._reads[-1][0] if self._reads else 0)
        read = super().start_read(key)
        read.done = Future()
        num_bytes = key.layout.num_pages * self._page_io.page_bytes
        self._reads.append((start_time + num_bytes / self._bytes_per_second, read.done))
        return read

    def complete_reads(self) -> None:
        """Mark the reads that have ended by now as done."""
        while self._reads and self._reads[0][0] <= self._clock():
            self._reads.popleft()[1].set_result(None)
