"""POST /generate, and the behavior that all generation routes share."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server import models
from tests.server.conftest import (
    CHAT,
    COMPLETIONS,
    CONTEXT,
    LEARNED_POSITION_CHECKPOINT,
    get_error_message,
    make_messages,
)
from tests.utils.checkpoint import compute_hf_logprobs
from tests.utils.engine import make_prompt
from tests.utils.server import IS_BATCH_INVARIANT, requires_batch_invariance


def generate_both_modes(server, text, **body):
    """Return the buffered response, after checking that the streamed one has the same content."""
    buffered = server.generate(text, **body)
    events = list(server.events("/generate", **{"prompt": text, "temperature": 0} | body))
    assert "".join(event["text"] for event in events) == buffered["text"]
    assert [token for event in events for token in event["token_ids"]] == buffered["token_ids"]
    if IS_BATCH_INVARIANT:
        assert [entry for event in events for entry in event.get("logprobs", ())] == buffered.get("logprobs", [])
    assert [event.get("finish_reason") for event in events] == [None] * (len(events) - 1) + [buffered["finish_reason"]]
    assert events[-1].keys() == buffered.keys()
    assert (
        events[-1]["usage"]["completion_tokens"] == buffered["usage"]["completion_tokens"] == len(buffered["token_ids"])
    )
    return buffered


def make_regex_format(pattern):
    """Return the fields that make the output match `pattern`, in its canonical tokenization."""
    return {"response_format": {"type": "regex", "regex": pattern}}


@pytest.mark.hub
def test_documented_example_has_the_documented_response(smollm_server):
    response = generate_both_modes(smollm_server, "The capital of France is", max_tokens=2, logprobs=0)
    assert (response["text"], response["token_ids"], response["finish_reason"]) == (" Paris.", [7042, 30], "length")
    assert response["logprobs"][0] == {"id": 7042, "logprob": pytest.approx(-0.756, abs=0.03), "top": []}
    assert response["usage"] == {"prompt_tokens": 5, "cached_tokens": 0, "completion_tokens": 2}
    assert response["cache"].pop("miss_reason") is None
    assert response["cache"] == {"strategy": "gqa", "tokens": 6, "bytes": 368_640, "formula_bytes": 138_240}
    timing = response["timing"]
    assert 0 <= timing["queue_seconds"] < timing["first_token_seconds"] < timing["total_seconds"]


def test_logprobs_ignore_sampling_params(tiny_server, byte_level_directory):
    tokens = make_prompt(20)
    sampling = {"temperature": 0.7, "top_k": 9, "logit_bias": {"77": 3}, "repetition_penalty": 1.3, "seed": 1}
    response = generate_both_modes(tiny_server, tokens, max_tokens=6, logprobs=2, prompt_logprobs=True, **sampling)
    assert response["prompt_logprobs"][0] is None
    entries = response["prompt_logprobs"][1:] + response["logprobs"]
    assert [entry["id"] for entry in entries] == tokens[1:] + response["token_ids"]
    oracle = compute_hf_logprobs(byte_level_directory, tokens + response["token_ids"][:-1])
    for row, entry in zip(oracle, entries, strict=True):
        for each in (entry, *entry["top"]):
            assert each["logprob"] == pytest.approx(row[each["id"]].item(), abs=1e-3 if IS_BATCH_INVARIANT else 0.1)


def test_checkpoint_without_tokenizer_accepts_only_token_ids(no_tokenizer_server):
    expected = json.loads((LEARNED_POSITION_CHECKPOINT / "expected.json").read_text())[1]
    response = generate_both_modes(no_tokenizer_server, expected["prompt"], max_tokens=len(expected["greedy_ids"]))
    assert (response["token_ids"], response["text"]) == (expected["greedy_ids"], "")
    model = no_tokenizer_server.client.get("/v1/models").json()["data"][0]
    last = model["vocab_size"] - 1
    assert not model["has_tokenizer"]
    assert no_tokenizer_server.generate([last], max_tokens=1, logit_bias={last: 100})["token_ids"] == [last]
    for path, body in (
        ("/generate", {"prompt": "text"}),
        ("/generate", {"prompt": [1], "stop": "x"}),
        ("/generate", {"prompt": [1], "response_format": {"type": "json_object"}}),
        (CHAT, {"messages": make_messages("text")}),
        ("/tokenize", {"prompt": "text"}),
        ("/detokenize", {"tokens": [1]}),
    ):
        assert "--tokenizer" in get_error_message(no_tokenizer_server, path, body)


def test_stop_string_truncates_the_text(tiny_server, byte_level):
    baseline = tiny_server.generate("Once", max_tokens=12, temperature=1, seed=3)
    texts = [byte_level.decode([token]) for token in baseline["token_ids"]]
    body = {"max_tokens": 200, "temperature": 1, "seed": 3, "logprobs": 0}
    first = next(index for index in range(2, 9) if len(texts[index]) > 1)
    response = generate_both_modes(
        tiny_server, "Once", stop=["☃", texts[first][1:] + texts[first + 1] + texts[first + 2][0]], **body
    )
    assert (response["text"], response["finish_reason"]) == ("".join(texts[:first]) + texts[first][0], "stop")
    assert (
        response["token_ids"] == [entry["id"] for entry in response["logprobs"]] == baseline["token_ids"][: first + 3]
    )

    partial_match = generate_both_modes(
        tiny_server, "Once", stop=baseline["text"][-3:] + "☃", **body | {"max_tokens": 12}
    )
    assert (partial_match["text"], partial_match["finish_reason"]) == (baseline["text"], "length")


@pytest.mark.parametrize("name", ["tiny_server", "keyed_server"])
def test_characters_that_span_tokens_arrive_whole(request, name):
    server = request.getfixturevalue(name)
    texts = [
        generate_both_modes(server, "Say", max_tokens=limit, **make_regex_format("🦒鬱🦒"))["text"]
        for limit in (*range(1, 7), 20)
    ]
    assert all("🦒鬱🦒".startswith(text) for text in texts)
    assert (texts[0], texts[-1]) == ("", "🦒鬱🦒")


def test_sentencepiece_keeps_the_space_after_the_prompt(keyed_server, sentencepiece):
    token_id = sentencepiece.convert_tokens_to_ids("▁the")
    assert generate_both_modes(keyed_server, "in", max_tokens=2, logit_bias={token_id: 100})["text"] == " the the"
    body = {"prompt": "in a", "max_tokens": 1, "logit_bias": {token_id: 100}, "echo": True, "logprobs": 0}
    choice = keyed_server.post(COMPLETIONS, **body)["choices"][0]
    assert (choice["text"], choice["logprobs"]["text_offset"][-2:]) == ("in a the", [2, 4])


def test_chat_has_one_bos(keyed_server, sentencepiece):
    tokens = keyed_server.post("/tokenize", messages=make_messages("hi"))["tokens"]
    assert tokens == sentencepiece.apply_chat_template(make_messages("hi"), add_generation_prompt=True)["input_ids"]
    assert tokens.count(1) == keyed_server.post("/tokenize", prompt="hi")["tokens"].count(1) == 1
    response = keyed_server.post("/generate", messages=make_messages("hi"), max_tokens=0, prompt_logprobs=True)
    assert [entry["id"] for entry in response["prompt_logprobs"][1:]] == tokens[1:]
    assert keyed_server.post(CHAT, messages=make_messages("hi"), max_tokens=1)["usage"]["prompt_tokens"] == len(tokens)


def test_context_limit_is_enforced(keyed_server):
    response = keyed_server.generate(make_prompt(CONTEXT - 1))
    assert (response["usage"]["prompt_tokens"], len(response["token_ids"])) == (CONTEXT - 1, 1)
    for length, limit in ((CONTEXT, None), (CONTEXT + 1, None), (CONTEXT + 1, 0), (CONTEXT - 1, 2)):
        message = get_error_message(
            keyed_server, "/generate", {"prompt": make_prompt(length), "max_tokens": limit, "stream": True}
        )
        assert {str(CONTEXT), str(length)} <= set(re.findall(r"\d+", message))
    assert (
        len(keyed_server.generate(make_prompt(CONTEXT), max_tokens=0, prompt_logprobs=True)["prompt_logprobs"])
        == CONTEXT
    )


def test_max_tokens_has_aliases_and_a_default_for_each_route(tiny_server, keyed_server):
    def count_tokens(server, path, **body):
        return server.post(path, ignore_eos=True, **body)["usage"]["completion_tokens"]

    assert count_tokens(tiny_server, "/generate", prompt="a", max_tokens=None) == 256
    assert count_tokens(tiny_server, COMPLETIONS, prompt="a", max_tokens=None) == 16
    length = keyed_server.post("/tokenize", messages=make_messages("a"))["count"]
    assert count_tokens(keyed_server, CHAT, messages=make_messages("a"), max_tokens=None) == CONTEXT - length
    assert count_tokens(tiny_server, "/generate", prompt="a", max_new_tokens=3) == 3
    assert count_tokens(tiny_server, CHAT, messages=make_messages("a"), max_completion_tokens=3, max_tokens=None) == 3
    assert count_tokens(tiny_server, CHAT, messages=make_messages("a"), max_completion_tokens=3, max_tokens=3) == 3


@pytest.mark.parametrize(
    "sampling", [{"temperature": 1e-30}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"top_p": 1e-300}]
)
def test_extreme_sampling_is_greedy(tiny_server, sampling):
    greedy = tiny_server.generate("Once", max_tokens=8)["token_ids"]
    response = tiny_server.generate("Once", max_tokens=8, logprobs=5, **{"temperature": 1} | sampling)
    assert response["token_ids"] == greedy
    assert all(len(entry["top"]) == 5 for entry in response["logprobs"])
    assert all(math.isfinite(top["logprob"]) for entry in response["logprobs"] for top in entry["top"])


@pytest.mark.parametrize("penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 9}])
def test_each_penalty_breaks_a_repetition(tiny_server, penalty):
    body = {"max_tokens": 24, "logit_bias": dict.fromkeys(range(500, 504), 100)}
    assert (
        tiny_server.generate("Once", **body | penalty)["token_ids"] != tiny_server.generate("Once", **body)["token_ids"]
    )


@requires_batch_invariance
def test_seed_gives_the_same_tokens_in_a_batch_and_under_preemption(keyed_server):
    def sample(index, is_seeded=True):
        body = {"max_tokens": CONTEXT - 40, "temperature": 1, "ignore_eos": True, "seed": index if is_seeded else None}
        return keyed_server.generate(make_prompt(30, index), **body)["token_ids"]

    sequential = [sample(index) for index in range(8)]
    before = keyed_server.scrape()["num_preemptions_total"]
    with ThreadPoolExecutor(10) as pool:
        concurrent = list(pool.map(lambda index: sample(index % 8, is_seeded=index < 8), range(10)))
    assert concurrent[:8] == sequential and concurrent[8] != sequential[0]
    assert keyed_server.scrape()["num_preemptions_total"] > before


@pytest.mark.parametrize("token", models.EOS_TOKEN_IDS)
def test_each_eos_token_stops_unless_ignored(tiny_server, token):
    body = {"max_tokens": 3, "logit_bias": {token: 100}}
    response = generate_both_modes(tiny_server, "a", **body)
    assert (response["token_ids"], response["text"], response["finish_reason"]) == ([token], "", "stop")
    assert tiny_server.generate("a", ignore_eos=True, **body)["token_ids"] == [token] * 3
    assert tiny_server.generate("a", ignore_eos=True, stop_token_ids=[token], **body)["token_ids"] == [token]


def test_special_tokens_are_hidden_by_default(tiny_server):
    body = {"max_tokens": 1, "logit_bias": {1: 100}}
    assert tiny_server.generate("a", **body)["text"] == ""
    assert tiny_server.generate("a", skip_special_tokens=False, **body)["text"] == "<|im_start|>"


def test_rows_beyond_the_tokenizer_are_never_sampled(tiny_server, byte_level):
    response = tiny_server.generate(
        "a", temperature=50, max_tokens=200, ignore_eos=True, logit_bias={len(byte_level): 100}
    )
    assert max(response["token_ids"]) < len(byte_level)


def test_prefix_is_shared_only_under_one_salt(tiny_server):
    def count_cached_tokens(salt):
        return tiny_server.generate(make_prompt(40, seed=99), max_tokens=1, cache_salt=salt)["usage"]["cached_tokens"]

    assert [count_cached_tokens(salt) for salt in ("a", "a", "b", None, None)] == [0, 32, 0, 0, 32]


def test_schema_overrides_a_bias_for_whitespace(tiny_server, byte_level):
    fields = {"ok": {"type": "boolean"}, "size": {"enum": [1, 2]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    bias = {byte_level.encode(space)[0]: 100 for space in ("\n", " ", "\t")}
    response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    response = generate_both_modes(tiny_server, "a", response_format=response_format, logit_bias=bias)
    assert json.loads(response["text"]).keys() == fields.keys()
    assert response["finish_reason"] == "stop" and len(response["token_ids"]) < 30


def test_json_mode_and_regex_constrain_the_output(tiny_server, byte_level):
    closing = {byte_level.encode(text)[0]: 100 for text in ("}", '"', '":')}
    response = tiny_server.generate("a", response_format={"type": "json_object"}, logit_bias=closing)
    assert isinstance(json.loads(response["text"]), dict)
    pattern = r"[0-9]{3}/[a-z]{2,5}\."
    assert re.fullmatch(pattern, tiny_server.generate("a", temperature=1, **make_regex_format(pattern))["text"])


def test_detokenize_inverts_tokenize(tiny_server, byte_level):
    text = "A 🦒<|im_end|> ate.\n" * 500
    response = tiny_server.post("/tokenize", prompt=text)
    assert response == {"tokens": byte_level.encode(text), "count": len(response["tokens"]), "max_model_len": 32_768}
    assert tiny_server.post("/detokenize", tokens=response["tokens"]) == {"prompt": text}
