"""Cache strategies: how a group of layers stores the state of a sequence."""

from cache.strategies.base import AttentionLayers, BlockRange, CacheComponent, CacheStrategy, StateKind
from cache.strategies.full_attention import MultiHeadKV, PagedKV
from cache.strategies.latent import LatentKV, LatentWindow
from cache.strategies.recurrent_state import RecurrentState
from cache.strategies.sliding_window import SlidingWindow

__all__ = [
    "AttentionLayers",
    "BlockRange",
    "CacheComponent",
    "CacheStrategy",
    "LatentKV",
    "LatentWindow",
    "MultiHeadKV",
    "PagedKV",
    "RecurrentState",
    "SlidingWindow",
    "StateKind",
]
