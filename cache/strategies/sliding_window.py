"""A KV cache of bounded size: a sliding window with attention sinks."""

from dataclasses import dataclass

from cache.common.errors import UserError
from cache.strategies.full_attention import PagedKV


@dataclass(frozen=True, kw_only=True)
class SlidingWindow(PagedKV):
    """Stores the keys and values of the first `sinks` tokens and the last `window`, the current token included."""

    window: int
    sinks: int

    def __post_init__(self) -> None:
        if self.window < 1 or self.sinks < 0:
            raise UserError(f"window must be at least 1 and sinks at least 0, not {self.window} and {self.sinks}")

    @property
    def num_sinks(self) -> int:
        return self.sinks

    @property
    def max_visible_tokens(self) -> int:
        return self.sinks + self.window

    def get_first_visible(self, position: int) -> int:
        return max(self.sinks, position - self.window + 1)

    def count_retained_tokens(self, num_tokens: int) -> int:
        return min(num_tokens, self.sinks + self.window)

    def format_retained_tokens(self) -> str:
        return f"min(n, {self.sinks} + {self.window})"
