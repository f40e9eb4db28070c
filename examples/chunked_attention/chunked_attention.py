"""An example cache strategy: each token attends only to the tokens of its own chunk, as in Llama 4's local layers."""

from dataclasses import dataclass

from stateserve import PagedKV, UserError


@dataclass(frozen=True, kw_only=True)
class ChunkedAttention(PagedKV):
    chunk_size: int = 1024  # --cache-option chunk_size=N

    def __post_init__(self) -> None:
        if self.chunk_size < 1:
            raise UserError(f"chunk_size must be at least 1, not {self.chunk_size}")

    @property
    def max_visible_tokens(self) -> int:
        return self.chunk_size

    def get_first_visible(self, position: int) -> int:
        return position - position % self.chunk_size

    def count_retained_tokens(self, num_tokens: int) -> int:
        return (num_tokens - 1) % self.chunk_size + 1 if num_tokens else 0

    def format_retained_tokens(self) -> str:
        return f"((n − 1) mod {self.chunk_size} + 1)"
