"""The cache of multi-head latent attention (MLA), which stores a compressed vector in place of keys and values."""

from dataclasses import dataclass

from cache.strategies.full_attention import PagedKV
from cache.strategies.sliding_window import SlidingWindow


@dataclass(frozen=True, kw_only=True)
class LatentKV(PagedKV):
    """Stores one vector of `head_dim` elements for each token: the latent, followed by the rotary key.

    All heads derive their keys and values from that vector, so `num_kv_heads` is 1.
    """

    @property
    def num_vectors(self) -> int:
        return 1

    def format_num_vectors(self) -> str:
        return "1"


@dataclass(frozen=True, kw_only=True)
class LatentWindow(LatentKV, SlidingWindow):
    """Stores the latent vectors of the tokens that a `SlidingWindow` retains."""
