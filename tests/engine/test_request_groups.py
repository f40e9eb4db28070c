"""The choices of one request share their prompt, hashes and logit adjustments. Work is counted, not timed."""

import cProfile
import pstats
import tracemalloc

import msgspec
import pytest

from server.engine import messages
from tests.utils.checkpoint import VOCAB, save_checkpoint
from tests.utils.engine import create_engine, make_prompt, make_request, requires_cpu, run_requests, run_step


def make_group(prompts, num_samples, max_tokens=1, **sampling):
    template = msgspec.structs.replace(make_request([], **sampling), id=10**6)
    return messages.RequestGroup(
        template=template, prompts=prompts, max_tokens=[max_tokens] * len(prompts), num_samples=num_samples
    )


def run_group(engine, group):
    engine.submit(*group.build_requests())
    results = {}
    while engine.has_work:
        run_step(engine, results)
    return [results[request_id] for request_id in group.ids]


@requires_cpu
@pytest.mark.parametrize(
    "penalties", [{}, {"repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": 0.3}], ids=str
)
def test_choices_equal_separate_requests(checkpoint, penalties):
    bias = {token: token % 5 - 2.0 for token in range(0, VOCAB, 3)}
    group = make_group(
        [make_prompt(40), make_prompt(33, 1)], 3, 90, temperature=1, seed=7, logit_bias=bias, **penalties
    )
    together = run_group(create_engine(checkpoint("hybrid")), group)
    engine = create_engine(checkpoint("hybrid"))
    alone = [run_requests(engine, choice)[0] for choice in group.build_requests()]
    assert [output.logprobs for output in together] == [output.logprobs for output in alone]
    assert len({tuple(output.token_ids) for output in together}) == 6


def test_submitting_many_choices_takes_little_memory(tmp_path):
    engine = create_engine(save_checkpoint("gqa", tmp_path, vocab_size=8192))
    prompts = [make_prompt(1000, seed, 8192) for seed in range(8)]
    group = make_group(prompts, 128, logit_bias=dict.fromkeys(range(4096), 1.0), repetition_penalty=1.2)
    encoded = messages.encode_message(messages.Submit(group=group))
    assert len(encoded) < 100_000
    tracemalloc.start()
    try:
        (received,) = messages.MessageDecoder(messages.ToEngine).decode(encoded)
        engine.submit(*received.group.build_requests())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 16 << 20  # the sequences' token lists take 8 MB


@pytest.mark.parametrize("name", ["gqa", "mamba"])
def test_scheduling_many_choices_is_linear_in_the_prompt_length(tmp_path, name):
    directory = save_checkpoint(name, tmp_path, max_position_embeddings=32_768)

    def count_work(prompt_length):
        """Python calls, and the tokens that prefix lookups walk."""
        engine = create_engine(directory, cache_budget=64 << 20)
        lookup = engine.cache_manager.find_longest_cache_hit
        lookup_lengths = []
        engine.cache_manager.find_longest_cache_hit = lambda state: (
            lookup_lengths.append(len(state.token_ids)) or lookup(state)
        )
        with cProfile.Profile() as profile:
            outputs = run_group(engine, make_group([make_prompt(prompt_length)], 32))
        assert [output.scheduled.num_cached_tokens for output in outputs[1:]] == [prompt_length - 16] * 31
        return pstats.Stats(profile).total_calls, sum(lookup_lengths)

    for short_work, long_work in zip(count_work(1024), count_work(8192), strict=True):
        assert long_work <= 8.5 * short_work
