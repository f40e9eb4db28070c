"""Compares the eviction policy with LRU on request traces, through the real scheduler and cache manager.

    python -m benchmarks.eviction MODEL TRACE... --tokens 500000 1000000 4000000

A budget is the bytes that the model's KV cache takes for that many tokens. Results don't depend on the machine.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from cache.capacity import compute_formula_bytes
from llama.checkpoint.download import fetch_checkpoint
from llama.options import ModelOptions
from llama.planning.footprint import estimate_footprint
from server.tools.simulate.engine import SimulatedEngine
from server.tools.simulate.latency import Roofline
from server.tools.simulate.simulation import Simulation
from server.tools.traces.reader import read_trace

# Eight H100s, which keep up with Mooncake's traces.
BYTES_PER_SECOND = 8 * 3.35e12
FLOPS_PER_SECOND = 8 * 989e12
MAX_CONTEXT = 1 << 20


def switch_to_lru(engine: SimulatedEngine) -> None:
    """If no block is retained, the pool evicts them in the order of their release."""
    pool = engine.cache_manager.pool
    pool.retain = pool.unretain = lambda blocks: None  # type: ignore[method-assign]
    engine.cache_manager.eviction_policy.add_resume_point = lambda *arguments: None  # type: ignore[method-assign]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--block-size", type=int, default=256)
    arguments = parser.parse_args()
    options = ModelOptions(block_size=arguments.block_size, random_weights=True)
    footprint = estimate_footprint(fetch_checkpoint(arguments.model), options)
    cache_config = replace(footprint.cache_config, max_context=MAX_CONTEXT)
    growing_strategies = [block.strategy for block in cache_config.layout.growing_blocks]
    roofline = Roofline(
        bytes_per_second=BYTES_PER_SECOND,
        flops_per_second=FLOPS_PER_SECOND,
        weights_bytes=footprint.weights_bytes,
        num_parameters=footprint.num_parameters,
        num_active_parameters=footprint.num_active_parameters,
    )
    for path in arguments.traces:
        trace = read_trace(path)
        for num_tokens in arguments.tokens:
            hit_rates = []
            for uses_lru in (True, False):
                engine = SimulatedEngine(cache_config, compute_formula_bytes(growing_strategies, num_tokens), roofline)
                if uses_lru:
                    switch_to_lru(engine)
                hit_rates.append(Simulation(trace, engine).run()["hit_rate"])
            lru, ours = hit_rates
            print(f"{path.stem}, {num_tokens:,} tokens: LRU {lru:.2%}, ours {ours:.2%}, {ours / lru:.2f}×", flush=True)


if __name__ == "__main__":
    main()
