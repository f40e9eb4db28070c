"""The CUDA back end against the reference: on the GPU if there is one, and otherwise in Triton's interpreter."""

from dataclasses import replace
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from cache.common.errors import UserError
from cache.strategies import registry
from llama.backends.batch import get_table_column
from llama.backends.cuda.device import CudaDevice
from llama.backends.cuda.ops import attention
from tests.cuda.batches import make_batch
from tests.utils.checkpoint import CONFIGS, VOCAB, save_checkpoint
from tests.utils.engine import create_engine, make_prompt, make_request, run_requests
from tests.utils.fake_devices import HAS_GPU, MAX_SHARED_BYTES, DefaultDevice, create_cuda_engine, requires_gpu

ROOT = Path(__file__).parents[2]
LEARNED_POSITION_CHECKPOINT = ROOT / "tests" / "fixtures" / "learned-position-llama"
REFERENCE_OPTIONS = {"backend": "reference", "device": "cpu", "weights": "auto"}


def compute_reference_logprobs(directory, requests, outputs, **options):
    """Return the log-probabilities that the reference back end gives the tokens of `outputs`."""
    engine = create_engine(directory, **options | REFERENCE_OPTIONS)
    scoring_requests = [
        make_request(request.prompt + output.token_ids, 0, prompt_logprobs=0)
        for request, output in zip(requests, outputs, strict=True)
    ]
    return [
        entry.logprob
        for request, output in zip(requests, run_requests(engine, *scoring_requests), strict=True)
        for entry in output.prompt_logprobs[len(request.prompt) - 1 :]
    ]


def assert_matches_reference(directory, requests, tolerance=2e-4, engine=None, **options):
    options = {"kv_dtype": "float32"} | options
    outputs = run_requests(engine or create_cuda_engine(directory, **options), *requests)
    assert [len(output.token_ids) for output in outputs] == [request.max_tokens for request in requests]
    actual = [entry.logprob for output in outputs for entry in output.logprobs]
    assert actual == pytest.approx(compute_reference_logprobs(directory, requests, outputs, **options), abs=tolerance)
    return outputs


def make_mixed_requests(max_prompt_length=75, vocab_size=VOCAB):
    """Their steps are, in order: prefill only, a second prefill chunk with decodes, batched decodes, and one decode."""
    lengths = ((1, 2), (21, 3), (max_prompt_length, 4))
    return [make_request(make_prompt(length, length, vocab_size), max_tokens) for length, max_tokens in lengths]


MODEL_CASES = [
    ("mha", {"block_size": 64}),
    ("odd", {"block_size": 1}),
    ("qwen3", {"cache": "window", "window": 20, "sinks": 4}),
    ("yarn", {"cache": "window", "window": 9, "sinks": 19, "block_size": 4}),
    ("qwen2-mixed", {}),
    ("mamba-odd", {}),
    ("mamba2", {}),
    ("mamba2-odd", {}),
    ("hybrid", {"block_size": 4}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), MODEL_CASES, ids=[name for name, _ in MODEL_CASES])
def test_model_family_matches_reference(checkpoint, name, options):
    assert_matches_reference(checkpoint(name), make_mixed_requests(), **options)


#: The interpreter is too slow for all checkpoints. These combine the most operations that `MODEL_CASES` lacks.
INTERPRETED_CHECKPOINTS = ["gemma4", "qwen3_5-odd"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS if HAS_GPU else INTERPRETED_CHECKPOINTS)
def test_checkpoint_matches_reference(checkpoint, name):
    requests = make_mixed_requests() if HAS_GPU else [make_request(make_prompt(4), 2)]
    assert_matches_reference(checkpoint(name), requests)


def test_learned_positions_match_reference():
    assert_matches_reference(LEARNED_POSITION_CHECKPOINT, make_mixed_requests(30, 50))


@pytest.fixture
def chunked_strategy(monkeypatch):
    """Registers the example plug-in as `--cache chunked`."""
    monkeypatch.syspath_prepend(ROOT / "examples" / "chunked_attention")
    entry_point = EntryPoint("chunked", "chunked_attention:ChunkedAttention", registry.ENTRY_POINT_GROUP)
    monkeypatch.setattr(registry, "find_entry_points", lambda: {"chunked": entry_point})


def pad_block_tables_with_nan(executor):
    """Surround each batch's block tables with entries for a page of NaN, so that reading outside them fails a test."""
    execute = executor.execute
    nan_page = len(executor.cache_pages) - 1  # `create_engine` fills the cache with NaN
    padding = np.full(64, nan_page, np.int32)

    def execute_padded(batch):
        assert nan_page not in batch.pages
        sequences = batch.sequences.copy()
        sequences[:, get_table_column(0)] += len(padding)
        return execute(replace(batch, sequences=sequences, pages=np.concatenate([padding, batch.pages, padding])))

    executor.execute = execute_padded


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chunk_size", "block_size", "prompt_length"),
    [(1, 16, 20), (7, 4, 76), (64, 16, 127), (150, 16, 298)],
    ids=["one_token", "several_chunks_in_a_query_tile", "aligned", "unmasked_tiles_and_splits"],
)
def test_chunked_attention_matches_reference(checkpoint, chunked_strategy, chunk_size, block_size, prompt_length):
    """Each prompt ends just before a chunk boundary, so the visible range also jumps during decoding."""
    directory = checkpoint("gqa")
    options = {"cache": "chunked", "cache_options": {"chunk_size": str(chunk_size)}, "block_size": block_size}
    engine = create_cuda_engine(directory, kv_dtype="float32", **options)
    pad_block_tables_with_nan(engine.model.executor)
    scored_request = make_request(make_prompt(prompt_length), 4, prompt_logprobs=0)
    requests = [scored_request, make_request(make_prompt(5, 1), 4)]
    output, _ = assert_matches_reference(directory, requests, engine=engine, **options)
    reference_engine = create_engine(directory, kv_dtype="float32", **options | REFERENCE_OPTIONS)
    (reference_output,) = run_requests(reference_engine, scored_request)
    expected = [entry.logprob for entry in reference_output.prompt_logprobs]
    assert [entry.logprob for entry in output.prompt_logprobs] == pytest.approx(expected, abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "options", "tolerance"),
    [
        ("gqa", torch.float16, {"kv_dtype": "float16"}, 0.02),
        ("odd", torch.float32, {"kv_dtype": "int8", "cache": "window", "window": 20}, 0.01),
        ("gqa", torch.float16, {"kv_dtype": "int8", "weights": "int8"}, 0.15),
        ("mamba", torch.float32, {"state_dtype": "bfloat16"}, 0.08),  # the interpreter rounds to bfloat16 toward 0
    ],
)
def test_reduced_precision_matches_reference(checkpoint, name, dtype, options, tolerance):
    assert_matches_reference(checkpoint(name, dtype), make_mixed_requests(75 if HAS_GPU else 40), tolerance, **options)


@requires_gpu
@pytest.mark.parametrize(
    ("name", "dtype", "overrides", "tolerance"),
    [
        ("gqa", torch.float32, {"head_dim": 64}, 2e-4),
        ("gqa", torch.float16, {"head_dim": 128}, 0.02),
        ("mamba2", torch.float32, {"state_size": 128}, 2e-4),
    ],
)
def test_tiles_for_the_smallest_shared_memory_match_reference(tmp_path, name, dtype, overrides, tolerance):
    device = CudaDevice()
    device.max_shared_bytes = min(MAX_SHARED_BYTES.values())
    directory = save_checkpoint(name, tmp_path, dtype, **overrides)
    kv_dtype = str(dtype).removeprefix("torch.")
    engine = create_cuda_engine(directory, device, kv_dtype=kv_dtype)
    assert_matches_reference(directory, make_mixed_requests(300), tolerance, engine, kv_dtype=kv_dtype)


@pytest.mark.slow
@pytest.mark.parametrize("ssm", ["mamba", "s4"])
def test_llama_shape_as_an_ssm_matches_reference(checkpoint, ssm, monkeypatch):
    # Random weights depend on the device, so the reference runs on the same device as the kernels.
    monkeypatch.setitem(REFERENCE_OPTIONS, "device", "auto")
    assert_matches_reference(checkpoint("gqa"), make_mixed_requests(), cache="ssm", ssm=ssm, random_weights=True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cache": "window", "window": 300, "kv_dtype": "int8"}], ids=["gqa", "window"])
def test_split_kv_decode_matches_reference(checkpoint, options, monkeypatch):
    monkeypatch.setattr(attention, "MIN_SPLIT_KEYS", 16)
    monkeypatch.setattr(attention, "PROGRAMS_PER_SM", 24)  # so that there are many splits, and some are empty
    requests = [make_request(make_prompt(5000 if HAS_GPU else 330), 3), make_request(make_prompt(5, 1), 10)]
    assert_matches_reference(checkpoint("gqa"), requests, 0.01 if options else 2e-4, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gqa", "hybrid"])
def test_prefix_hits_in_a_full_cache_match_reference(checkpoint, name):
    """The budget is little more than one sequence, so that pages are reassigned between overlapping steps."""
    directory = checkpoint(name)
    prefix = make_prompt(18)
    options = {"block_size": 2, "kv_dtype": "float32"}
    layout = create_engine(directory, **options | REFERENCE_OPTIONS).cache_manager.layout
    budget_bytes = (layout.count_peak_pages(24) + layout.count_peak_pages(2)) * layout.page_bytes
    engine = create_cuda_engine(directory, cache_budget=budget_bytes, **options)
    requests = [make_request(prefix + make_prompt(1, seed), 4) for seed in range(3)]
    outputs = assert_matches_reference(directory, requests, engine=engine, **options)
    assert any(output.scheduled.num_cached_tokens for output in outputs)


def test_page_copies_keep_their_order(checkpoint):
    executor = create_cuda_engine(checkpoint("mamba"), cache_budget=1 << 17).model.executor
    expected = torch.randint(256, executor.cache_pages.shape, dtype=torch.uint8)
    executor.cache_pages.copy_(expected)
    batch = make_batch([[7]], sampled=[])
    batch.pages = batch.pages[:1]
    batch.page_copies = [(1, 2), (3, 4), (5, 1), (2, 6), (3, 2), (6, 3), (4, 5), (1, 5)]
    for source, destination in batch.page_copies:
        expected[destination] = expected[source]
    executor.execute(batch)()
    assert torch.equal(executor.cache_pages[1:].cpu(), expected[1:])


def test_workspace_that_does_not_fit_is_rejected(checkpoint):
    class OutOfMemoryDevice(DefaultDevice):
        def capture_graphs(self, steps):
            raise torch.OutOfMemoryError

        def get_free_memory(self):
            return 5000

    with pytest.raises(UserError, match=r"needs at least [\d,]+ bytes, and the weights leave 5,000"):
        create_cuda_engine(checkpoint("gqa"), OutOfMemoryDevice())


@requires_gpu
def test_kernel_that_exceeds_shared_memory_is_rejected(checkpoint):
    device = CudaDevice()
    device.max_shared_bytes = 1000
    with pytest.raises(UserError, match=r"kernel \w+ needs [\d,]+ bytes of shared memory, .* limit is 1,000"):
        create_cuda_engine(checkpoint("gqa"), device)


def test_budget_that_does_not_fit_is_rejected(checkpoint):
    with pytest.raises(UserError, match=r"needs 1,125,899,906,842,624 bytes .* leave [\d,]+ bytes"):
        create_cuda_engine(checkpoint("gqa"), cache_budget=1 << 50)
