"""The cache manager and the page layout, with each built-in strategy and their combinations."""

from collections import Counter
from dataclasses import dataclass

import pytest

from cache.accounting import measure_cache_usage
from cache.common.errors import UserError
from cache.layout import CacheLayout
from cache.manager import CacheManager
from cache.strategies import CacheComponent, PagedKV, RecurrentState, SlidingWindow
from cache.testing import check_identities, check_strategy

KV_SHAPE = {"block_size": 4, "dtype": "float16", "num_kv_heads": 2, "head_dim": 8}
FULL = PagedKV(num_layers=2, **KV_SHAPE)
WINDOW = SlidingWindow(num_layers=3, window=6, sinks=0, **KV_SHAPE)
SINKS = SlidingWindow(num_layers=2, window=5, sinks=5, **KV_SHAPE | {"dtype": "int8"})
STATE = RecurrentState(
    num_layers=2, block_size=4, dtype="float32", num_channels=24, state_size=3, num_conv_channels=30, conv_state_size=3
)
MODELS = {
    "full": [FULL],
    "window": [WINDOW],
    "sinks": [SINKS],
    "recurrent": [STATE],
    "full+window": [FULL, WINDOW],
    "recurrent+full": [STATE, FULL],
    "sinks+recurrent": [SINKS, STATE],
}


@pytest.mark.parametrize("model", MODELS)
def test_manager_stays_consistent_through_random_operations(model):
    check_strategy(*MODELS[model], max_examples=45)


def test_new_kind_of_state_is_accounted_for():
    @dataclass(frozen=True, kw_only=True)
    class LatentKV(PagedKV):
        @property
        def components(self):
            return (CacheComponent(kind="latent", num_units=1, unit_bytes=super().components[0].unit_bytes),)

        def compute_theoretical_bytes(self, num_tokens):
            return {"latent": super().compute_theoretical_bytes(num_tokens)["kv"]}

        def compute_padding_bytes(self, blocks, num_tokens):
            return {"latent": super().compute_padding_bytes(blocks, num_tokens)["kv"]}

    check_strategy(LatentKV(num_layers=2, **KV_SHAPE), STATE, max_examples=10)


def test_property_test_rejects_a_wrong_formula():
    class WrongFormula(SlidingWindow):
        def count_retained_tokens(self, num_tokens):
            return num_tokens

    with pytest.raises(AssertionError, match="active != formula"):
        check_strategy(WrongFormula(num_layers=1, window=2, sinks=0, **KV_SHAPE))


def test_property_test_rejects_a_visible_range_beyond_the_blocks():
    class FreesTooEarly(PagedKV):
        get_required_blocks = WINDOW.get_required_blocks

        def compute_padding_bytes(self, blocks, num_tokens):
            return {"kv": (blocks.num_blocks * self.block_size - min(num_tokens, 6)) * self.token_bytes}

        def count_retained_tokens(self, num_tokens):
            return min(num_tokens, 6)

    with pytest.raises(UserError, match="FreesTooEarly exceeds its blocks"):
        check_strategy(FreesTooEarly(num_layers=1, **KV_SHAPE))


@pytest.mark.parametrize("firsts", [[0, 2, 2], [0, 1, 0], [-1, 0, 0]], ids=["future", "decreasing", "negative"])
def test_invalid_first_visible_position_is_rejected(firsts):
    class Invalid(PagedKV):
        def get_first_visible(self, position):
            return firsts[position]

    with pytest.raises(UserError, match=r"Invalid returns -?\d from get_first_visible"):
        Invalid(num_layers=1, **KV_SHAPE).list_first_visible(FULL.get_required_blocks(0, 3), 0, 3)


def test_leaked_block_breaks_an_identity():
    layout = CacheLayout([FULL])
    manager = CacheManager(layout, 1 << 16)
    manager.pool.allocate(layout.blocks[0])
    with pytest.raises(AssertionError):
        check_identities(measure_cache_usage(manager), layout.strategies)


@pytest.mark.parametrize("model", MODELS)
def test_units_fit_their_pages_and_never_overlap(model):
    layout = CacheLayout(MODELS[model])
    for block in layout.blocks:
        used_bytes = Counter()
        for component_layout in block.components.values():
            unit_bytes = component_layout.component.unit_bytes
            for layer in range(block.strategy.num_layers):
                for unit in range(component_layout.component.num_units):
                    page, offset = component_layout.locate(layer, unit)
                    assert page < block.num_pages
                    assert 0 <= offset <= layout.page_bytes - unit_bytes
                    used_bytes.update((page, offset + byte) for byte in range(unit_bytes))
        assert set(used_bytes.values()) == {1}
        assert len(used_bytes) + block.slack_bytes == block.num_pages * layout.page_bytes
