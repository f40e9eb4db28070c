"""The example strategy, installed with pip outside the checkout, and plug-ins that are wrong."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from cache.common.errors import UserError
from cache.strategies import registry
from llama.cache_config import NUM_CHECKED_POSITIONS
from tests.utils.checkpoint import save_checkpoint
from tests.utils.engine import create_engine, make_prompt, make_request, requires_cpu, run_requests
from tests.utils.server import COMMAND, serve

EXAMPLE = Path(__file__).parents[2] / "examples" / "chunked_attention"
FAULTY_PLUGINS = """
from dataclasses import dataclass
from stateserve import BlockRange, PagedKV

@dataclass(frozen=True, kw_only=True)
class FreesVisibleBlocks(PagedKV):
    from_position: int

    def get_required_blocks(self, start, stop):
        blocks = super().get_required_blocks(start, stop)
        return blocks._replace(start=1) if start >= self.from_position else blocks

class NotAStrategy:
    pass
"""
FAULTY_ENTRY_POINTS = """\
[stateserve.cache_strategies]
faulty = faulty_plugins:FreesVisibleBlocks
unrelated = faulty_plugins:NotAStrategy
unimportable = no_such_module:Strategy
"""


@pytest.fixture(scope="module")
def plugin_environment(tmp_path_factory):
    """Installs the plug-ins for this process, and returns the environment variables that do so for a subprocess."""
    site = tmp_path_factory.mktemp("site")
    source = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("source") / "example")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    (site / "faulty_plugins.py").write_text(FAULTY_PLUGINS)
    metadata = site / "faulty_plugins-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty-plugins\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(FAULTY_ENTRY_POINTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        registry.find_entry_points.cache_clear()
        yield {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}
    registry.find_entry_points.cache_clear()


def compute_chunked_logprobs(directory, token_ids, chunk_size):
    """transformers' log-probability of each token after the first, under a chunked causal mask."""
    positions = torch.arange(len(token_ids))
    is_visible = (positions[:, None] >= positions) & (positions[:, None] // chunk_size == positions // chunk_size)
    mask = torch.zeros(is_visible.shape).masked_fill(~is_visible, -torch.inf)[None, None]
    model = hf.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        logits = model(torch.tensor([token_ids]), attention_mask=mask).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, torch.tensor(token_ids[1:])[:, None])[:, 0].tolist()


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("chunk_size", [64, 37, 300])
def test_example_matches_transformers_under_a_chunked_mask(plugin_environment, checkpoint, backend, chunk_size):
    options = {"cache": "chunked", "cache_options": {"chunk_size": str(chunk_size)}, "kv_dtype": "float32"}
    engine = create_engine(checkpoint("gqa"), **options, backend=backend)
    prompts = [make_prompt(570), make_prompt(570)[:290] + make_prompt(9, 1), make_prompt(3, 2)]
    requests = [make_request(prompt, 70, prompt_logprobs=0, temperature=1, seed=0) for prompt in prompts]
    outputs = run_requests(engine, *requests)
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = compute_chunked_logprobs(checkpoint("gqa"), prompt + output.token_ids, chunk_size)
        actual = [entry.logprob for entry in output.prompt_logprobs + output.logprobs]
        assert actual == pytest.approx(expected, abs=1e-3)


@requires_cpu
@pytest.mark.parametrize("chunk_size", [37, 300])
def test_example_is_batch_invariant_with_prefix_hits_and_drafts(plugin_environment, checkpoint, chunk_size):
    options = {"cache": "chunked", "cache_options": {"chunk_size": str(chunk_size)}}
    sampling = {"temperature": 1, "logit_bias": {5: 100.0, 6: 100.0}}
    requests = [make_request([*make_prompt(570), seed], 70, seed=seed, **sampling) for seed in range(3)]
    baseline_engine = create_engine(checkpoint("gqa"), **options, prefix_cache=False, drafts=False)
    expected = [run_requests(baseline_engine, request)[0].logprobs for request in requests]
    engine = create_engine(checkpoint("gqa"), **options)
    assert [output.logprobs for output in run_requests(engine, *requests)] == expected
    (repeated,) = run_requests(engine, requests[0])
    assert repeated.logprobs == expected[0]
    assert repeated.scheduled.num_cached_tokens == 560
    assert engine.get_stats().num_accepted_tokens > 0


def test_example_is_served_measured_and_planned(plugin_environment, checkpoint):
    flags = ["--cache", "chunked", "--cache-option", "chunk_size=64"]
    token_bytes = 2 * 2 * 2 * 16 * 2  # layers, keys and values, KV heads, head_dim, bytes
    with serve(checkpoint("gqa"), *flags, env=plugin_environment) as server:
        cache = server.generate(make_prompt(100), max_tokens=1)["cache"]
        assert (cache["strategy"], cache["dropped_tokens"], cache["formula_bytes"]) == ("chunked", 64, 36 * token_bytes)
        events = server.events("/generate", prompt=make_prompt(100), max_tokens=500_000, ignore_eos=True)
        next(events)
        for _ in range(20):
            scrape = server.scrape()  # checks both identities
            assert 0 < scrape["cache_projected_bytes", "chunked"] == scrape["cache_formula_bytes", "kv"]
            assert scrape["cache_bytes", "kv", "active"] <= 64 * token_bytes
        events.close()
    command = [*COMMAND, "plan", checkpoint("gqa"), *flags, "--tokens", "100", "--json"]
    plan = json.loads(subprocess.check_output(command, env=os.environ | plugin_environment))
    assert plan["strategies"]["chunked"]["bytes"] == {"100": 36 * token_bytes}
    assert plan["strategies"]["chunked"]["peak_bytes"] == {"100": 64 * token_bytes}


def test_example_passes_its_own_tests(plugin_environment):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", EXAMPLE]
    assert "2 passed" in subprocess.check_output(command, env=os.environ | plugin_environment, text=True)


def test_visible_range_beyond_the_blocks_is_an_error_at_start(plugin_environment, checkpoint):
    with pytest.raises(UserError, match="FreesVisibleBlocks exceeds its blocks"):
        create_engine(checkpoint("gqa"), cache="faulty", cache_options={"from_position": "40"})


def test_visible_range_beyond_the_blocks_is_an_error_in_a_step(plugin_environment, tmp_path):
    directory = save_checkpoint("gqa", tmp_path, max_position_embeddings=2 * NUM_CHECKED_POSITIONS)
    engine = create_engine(directory, cache="faulty", cache_options={"from_position": str(NUM_CHECKED_POSITIONS)})
    with pytest.raises(UserError, match="FreesVisibleBlocks exceeds its blocks"):
        run_requests(engine, make_request(make_prompt(NUM_CHECKED_POSITIONS)))


@pytest.mark.parametrize(
    ("name", "cache_options", "message"),
    [
        ("chunkd", {}, "chunkd is not a registered strategy; use auto, mha, gqa, window, latent, ssm, chunked"),
        ("chunked", {"size": "8"}, "size is not an option of --cache chunked; its options are chunk_size"),
        ("chunked", {"chunk_size": "many"}, "chunk_size=many is invalid"),
        ("chunked", {"chunk_size": "0"}, "chunk_size must be at least 1"),
        ("auto", {"chunk_size": "8"}, "--cache-option needs --cache"),
        ("faulty", {}, "needs --cache-option from_position=VALUE"),
        ("unrelated", {}, "NotAStrategy must subclass PagedKV"),
        ("unimportable", {}, "can't load no_such_module:Strategy: ModuleNotFoundError"),
    ],
)
def test_invalid_selection_names_its_cause(plugin_environment, checkpoint, name, cache_options, message):
    with pytest.raises(UserError, match=message):
        create_engine(checkpoint("gqa"), cache=name, cache_options=cache_options)
