"""The attention kernels under plug-in strategies, whose visible range can jump forward and shrink to one token."""

from dataclasses import dataclass
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch

from cache.strategies import PagedKV
from cache.strategies.registry import BUILTIN_STRATEGIES, ENTRY_POINT_GROUP
from tests.utils.engine import DEVICE, create_engine, make_prompt, make_request, run_requests

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="tests the CPU back end")

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "chunked_attention"


@dataclass(frozen=True, kw_only=True)
class ChunksWithSinks(PagedKV):
    chunk_size: int

    @property
    def num_sinks(self):
        return 5

    def get_first_visible(self, position):
        return max(self.num_sinks, position - position % self.chunk_size)

    def count_retained_tokens(self, num_tokens):
        return num_tokens - (self.get_first_visible(max(0, num_tokens - 1)) - self.num_sinks)


@pytest.fixture(autouse=True)
def register_strategies(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    for name, value in (("chunked", "chunked_attention:ChunkedAttention"), ("sinks", f"{__name__}:ChunksWithSinks")):
        monkeypatch.setitem(BUILTIN_STRATEGIES, name, EntryPoint(name=name, value=value, group=ENTRY_POINT_GROUP))


def make_requests():
    """They share a prefix, and generate across positions 256 and 300. The bias makes every draft token correct."""
    prompts = [make_prompt(290) + make_prompt(3, 1), make_prompt(290) + make_prompt(1, 2), make_prompt(247, 3)]
    return [make_request(prompt, 20, logit_bias={5: 100.0}) for prompt in prompts]


def stack_logprobs(outputs):
    return torch.tensor([[token.logprob for token in output.logprobs] for output in outputs])


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("float32", 1e-3), ("auto", 2e-2)])
@pytest.mark.parametrize("cache", ["chunked", "sinks"])
@pytest.mark.parametrize(("chunk_size", "block_size"), [(1, 16), (7, 16), (64, 16), (300, 16), (75, 2), (100, 128)])
def test_chunked_attention_matches_reference_and_is_batch_invariant(
    checkpoint, chunk_size, block_size, cache, kv_dtype, tolerance
):
    directory = checkpoint("gqa")
    options = {
        "cache": cache,
        "cache_options": {"chunk_size": str(chunk_size)},
        "block_size": block_size,
        "kv_dtype": kv_dtype,
    }
    batched = stack_logprobs(run_requests(create_engine(directory, drafts=False, **options), *make_requests()))

    engine = create_engine(directory, prefix_cache=False, **options)
    speculative = stack_logprobs(run_requests(engine, request)[0] for request in make_requests())
    assert engine.get_stats().num_draft_tokens > 0
    assert torch.equal(batched, speculative)

    expected = stack_logprobs(run_requests(create_engine(directory, backend="reference", **options), *make_requests()))
    torch.testing.assert_close(batched, expected, atol=tolerance, rtol=0)
