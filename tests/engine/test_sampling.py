"""The fast samplers against transformers' logits processors."""

from collections import Counter

import pytest
import torch
import transformers as hf

from server.engine.core import Engine
from server.engine.messages import TokenizerInfo
from tests.utils.checkpoint import VOCAB, compute_hf_logprobs, save_checkpoint
from tests.utils.engine import create_engine, make_prompt, make_request, run_requests

PROMPT = make_prompt(12)
NUM_SAMPLES = 3000


@pytest.fixture(scope="module", params=["auto", "reference"])
def engine(request, checkpoint):
    return create_engine(checkpoint("mha"), kv_dtype="float32", backend=request.param)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.3},
        {"temperature": 1e9, "top_k": 5},
        {"temperature": 0.7, "top_p": 0.6},
        {"temperature": 1, "min_p": 0.3},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.8, "min_p": 0.15},
    ],
    ids=str,
)
def test_token_frequencies_match_transformers(checkpoint, settings):
    logits = compute_hf_logprobs(checkpoint("mha"), PROMPT)[-1:].double() / settings["temperature"]
    for name, warper in {
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
    }.items():
        logits = warper(settings[name])(None, logits) if name in settings else logits
    expected = logits.softmax(-1)[0] * NUM_SAMPLES

    engine = create_engine(checkpoint("mha"), kv_dtype="float32")
    outputs = run_requests(
        engine, *(make_request(PROMPT, 1, None, seed=seed, **settings) for seed in range(NUM_SAMPLES))
    )
    counts = torch.bincount(torch.tensor([output.token_ids[0] for output in outputs]), minlength=VOCAB)
    assert counts[expected == 0].sum() == 0 and counts[expected > 15].min() > 0
    common = expected > 5
    chi_square = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_square < common.sum() + 5 * (2 * common.sum()) ** 0.5


@pytest.mark.parametrize("top_k", [1, 16, 40])
def test_top_k_keeps_exactly_k_tokens_of_a_large_vocabulary(tmp_path, top_k):
    engine = create_engine(save_checkpoint("mha", tmp_path, vocab_size=5003), kv_dtype="float32")
    outputs = run_requests(
        engine, *(make_request(PROMPT, 1, None, seed=seed, temperature=1e9, top_k=top_k) for seed in range(600))
    )
    expected_ids = compute_hf_logprobs(tmp_path, PROMPT)[-1].topk(top_k).indices
    assert {output.token_ids[0] for output in outputs} == set(expected_ids.tolist())


@pytest.mark.parametrize("settings", [{"temperature": 1e-30}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}], ids=str)
def test_extreme_parameters_are_greedy(engine, settings):
    greedy, extreme = run_requests(engine, make_request(PROMPT), make_request(PROMPT, **{"temperature": 1} | settings))
    assert extreme.token_ids == greedy.token_ids


def test_penalties_and_bias_change_the_choice_but_not_its_score(engine, checkpoint):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.25}
    (output,) = run_requests(engine, make_request(PROMPT, 60, logit_bias={9: 4.0, 17: -100.0}, **penalties))
    model = hf.AutoModelForCausalLM.from_pretrained(checkpoint("mha")).requires_grad_(False)
    all_logits = model(torch.tensor([PROMPT + output.token_ids])).logits[0, len(PROMPT) - 1 :]
    for index, scored in enumerate(output.logprobs):
        earlier = output.token_ids[:index]
        logits = hf.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([PROMPT + earlier]), all_logits[index][None])[0]
        logits[9] += 4
        logits[17] -= 100
        for token, count in Counter(earlier).items():
            logits[token] -= 0.4 + 0.25 * count
        assert scored.id == logits.argmax()
        assert scored.logprob == pytest.approx(all_logits[index].log_softmax(0)[scored.id].item(), abs=1e-3)
    assert output.token_ids.count(9) > 1


def test_ids_beyond_the_tokenizer_are_never_sampled(engine):
    small_vocab_engine = Engine(engine.model, TokenizerInfo(vocab_size=7), enable_prefix_caching=False)
    (output,) = run_requests(
        small_vocab_engine, make_request(PROMPT, 100, logprobs=20, temperature=5, logit_bias={100: 100.0})
    )
    assert set(output.token_ids) == set(range(7))
    assert all(sorted(token for token, _ in scored.top) == list(range(7)) for scored in output.logprobs)


def test_stop_token_finishes_the_completion(engine):
    (free,) = run_requests(engine, make_request(PROMPT, 20))
    stop = free.token_ids[6]
    (stopped,) = run_requests(engine, make_request(PROMPT, 20, stop_token_ids=[stop]))
    assert stopped.token_ids == free.token_ids[: free.token_ids.index(stop) + 1]
    assert (free.finish.reason, stopped.finish.reason) == ("length", "stop")
    assert stopped.finish.num_computed_tokens == len(PROMPT) + len(stopped.token_ids) - 1
