"""How a tier reaches the pool's pages."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np


class PageIO(Protocol):
    """Copies pages between the pool and host memory. Copies run in order with each other and with the model's steps."""

    page_bytes: int

    def allocate_host_pages(self, num_pages: int) -> np.ndarray:
        """Return uint8 [num_pages, page_bytes]. Any thread may call this."""

    def copy_to_host(self, pages: Sequence[int], buffer: np.ndarray, rows: Sequence[int]) -> None: ...

    def copy_from_host(self, buffer: np.ndarray, rows: Sequence[int], pages: Sequence[int]) -> None: ...

    def record_event(self) -> Callable[[], object]:
        """Return a function that waits, in any thread, until the copies so far have finished."""


class HostPageIO:
    """Implements `PageIO` for a pool in host memory, whose copies are synchronous."""

    def __init__(self, cache_pages: np.ndarray) -> None:
        self.page_bytes = cache_pages.shape[1]
        self._cache_pages = cache_pages

    def allocate_host_pages(self, num_pages: int) -> np.ndarray:
        return np.empty((num_pages, self.page_bytes), np.uint8)

    def copy_to_host(self, pages: Sequence[int], buffer: np.ndarray, rows: Sequence[int]) -> None:
        for page, row in zip(pages, rows, strict=True):
            buffer[row] = self._cache_pages[page]

    def copy_from_host(self, buffer: np.ndarray, rows: Sequence[int], pages: Sequence[int]) -> None:
        for page, row in zip(pages, rows, strict=True):
            self._cache_pages[page] = buffer[row]

    def record_event(self) -> Callable[[], object]:
        return lambda: None
