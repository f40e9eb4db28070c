"""The API's responses and metrics under a plug-in strategy that stores its own kind of state."""

import os
from contextlib import closing

from tests.utils.server import serve

PLUGIN_SOURCE = """
from dataclasses import dataclass
from stateserve import CacheComponent, SlidingWindow

@dataclass(frozen=True, kw_only=True)
class IndexedWindow(SlidingWindow):
    index_bytes: int = 4  # for each block and layer

    @property
    def components(self):
        return (*super().components, CacheComponent(kind="index", num_units=1, unit_bytes=self.index_bytes))

    def compute_theoretical_bytes(self, num_tokens):
        return super().compute_theoretical_bytes(num_tokens) | {"index": self.num_layers * self.index_bytes}

    def compute_padding_bytes(self, blocks, num_tokens):
        index_bytes = (blocks.num_blocks - 1) * self.num_layers * self.index_bytes
        return super().compute_padding_bytes(blocks, num_tokens) | {"index": index_bytes}
"""


def test_plugin_has_dropped_tokens_and_metrics(tmp_path, checkpoint):
    (tmp_path / "indexed_window.py").write_text(PLUGIN_SOURCE)
    metadata_directory = tmp_path / "indexed_window-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: indexed-window\nVersion: 1\n")
    entry_points = "[stateserve.cache_strategies]\nindexed = indexed_window:IndexedWindow\n"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}
    arguments = ["--cache", "indexed", "--cache-option", "index_bytes=64", "--window", 20, "--sinks", 4]
    with serve(checkpoint("gqa"), *arguments, env=env) as server:
        caches = [server.generate([5] * length, max_tokens=1)["cache"] for length in (10, 60)]
        assert [(cache["strategy"], cache["dropped_tokens"]) for cache in caches] == [("indexed", 0), ("indexed", 36)]
        with closing(server.events("/generate", prompt=[5] * 60, max_tokens=10**6, ignore_eos=True)) as events:
            next(events)
            scrape = server.scrape()  # checks the identities for each kind
    assert scrape["cache_formula_bytes", "index"] == 2 * 64 < scrape["cache_bytes", "index", "active"]
    assert scrape["cache_projected_bytes", "indexed"] == scrape["cache_projected_bytes", "window"] + 2 * 64
