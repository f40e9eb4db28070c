"""The Python API, compared with POST /generate and with transformers."""

import asyncio
import json
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from llama.options import ModelOptions
from server.options import parse_keyword_options
from stateserve import LLM, GenerateOutput, SamplingParams, UserError
from tests.server.conftest import make_messages
from tests.utils.checkpoint import compute_hf_logprobs
from tests.utils.engine import make_prompt
from tests.utils.server import BACKEND, DEVICE, IS_BATCH_INVARIANT, requires_batch_invariance

GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
LONG = SamplingParams(max_tokens=20_000, ignore_eos=True)
OPTIONS = {"device": DEVICE, "backend": BACKEND, "cache_budget": "64MiB", "kv_dtype": "float32"}  # as in `tiny_server`


@pytest.fixture(scope="module")
def llm(byte_level_directory):
    with LLM(byte_level_directory, **OPTIONS) as llm:
        yield llm


def assert_idle_and_usable(llm, expected):
    assert not llm.engine.has_work and not any(llm.get_cache_usage().active_bytes.values())
    assert llm.generate("Once", GREEDY)[0].token_ids == expected.token_ids


@requires_batch_invariance
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"seed": 1, "top_k": 9, "logit_bias": {77: 3}, "logprobs": 2, "prompt_logprobs": True},
        {"seed": 2, "response_format": {"type": "regex", "regex": "🦒[0-9]{3}"}},
        {"max_tokens": 0, "prompt_logprobs": 1},
    ],
    ids=str,
)
def test_output_equals_the_http_response(llm, tiny_server, fields):
    fields = {"max_tokens": 12, "cache_salt": str(fields)} | fields
    params = SamplingParams(**fields)
    outputs = llm.generate("Once upon", params) + llm.chat(make_messages("Hi"), params)
    for output, inputs in zip(outputs, [{"prompt": "Once upon"}, {"messages": make_messages("Hi")}], strict=True):
        expected = tiny_server.post("/generate", **inputs, **fields)
        assert isinstance(output, GenerateOutput) and output.to_dict()["timing"].keys() == expected["timing"].keys()
        assert output.to_dict() | {"timing": None} == expected | {"timing": None}
        assert output.cache.formula_bytes == expected["cache"]["formula_bytes"]


def test_logprobs_match_transformers(llm, byte_level_directory):
    prompt = make_prompt(20)
    [output] = llm.generate(prompt, SamplingParams(max_tokens=6, temperature=0, logprobs=0, prompt_logprobs=True))
    oracle = compute_hf_logprobs(byte_level_directory, prompt + output.token_ids[:-1])
    for row, entry in zip(oracle, output.prompt_logprobs[1:] + output.logprobs, strict=True):
        assert entry.logprob == pytest.approx(row[entry.id].item(), abs=1e-3 if IS_BATCH_INVARIANT else 0.1)


def test_stop_string_aborts_the_sequence(llm):
    fields = {"seed": 3, "ignore_eos": True}
    text = llm.generate("Once", SamplingParams(max_tokens=12, **fields))[0].text
    stop = text[-4:]
    [output] = llm.generate("Once", SamplingParams(max_tokens=20_000, stop=(stop,), **fields))
    assert (output.text, output.finish_reason) == (text[: text.index(stop)], "stop")
    assert output.cache.tokens < 100


def test_prompts_are_accepted_in_every_form(llm, byte_level):
    token_ids = byte_level.encode("Once upon")
    forms = ["Once upon", token_ids, tuple(token_ids), np.array(token_ids), list(np.array(token_ids))]
    outputs = [output for form in forms for output in llm.generate(form, GREEDY)]
    outputs += llm.generate(forms, GREEDY) + llm.generate(torch.tensor([token_ids] * 2), GREEDY)
    assert [output.token_ids for output in outputs] == [outputs[0].token_ids] * 12
    assert llm.generate([]) == []
    assert len(llm.chat([make_messages("a"), make_messages("b")], GREEDY)) == 2


def test_many_prompts_are_batched_with_their_own_params(llm):
    num_running = []
    prompts = [make_prompt(1 + index % 5, index) for index in range(1100)]
    params = [SamplingParams(max_tokens=2 + index % 3, ignore_eos=True) for index in range(1100)]
    outputs = llm.generate(prompts, params, on_step=lambda: num_running.append(len(llm.engine.scheduler.running)))
    assert [output.usage.prompt_tokens for output in outputs] == list(map(len, prompts))
    assert [len(output.token_ids) for output in outputs] == [each.max_tokens for each in params]
    assert max(num_running) > 16


def test_cache_usage_satisfies_both_identities(llm):
    reports = []
    llm.generate([make_prompt(40)] * 2, GREEDY, on_step=lambda: reports.append(llm.get_cache_usage()))
    assert any(usage.formula_bytes["kv"] for usage in reports)
    for usage in reports:
        assert (
            usage.budget_bytes == 64 << 20 == usage.active_bytes["kv"] + usage.reusable_bytes["kv"] + usage.free_bytes
        )
        assert (
            usage.active_bytes["kv"] == usage.formula_bytes["kv"] + usage.padding_bytes["kv"] - usage.shared_bytes["kv"]
        )


def test_exception_in_on_step_aborts_the_requests(llm):
    [expected] = llm.generate("Once", GREEDY)
    with pytest.raises(ZeroDivisionError):
        llm.generate(["a", make_prompt(3000)], LONG, on_step=lambda: 1 / 0)
    assert_idle_and_usable(llm, expected)
    with pytest.raises(UserError, match="on_step"):
        llm.generate("a", LONG, on_step=lambda: llm.generate("b"))
    assert_idle_and_usable(llm, expected)


def test_ctrl_c_inside_a_step_takes_effect_after_it(llm, monkeypatch):
    [expected] = llm.generate("Once", GREEDY)
    executor = llm.engine.model.executor
    handler = signal.getsignal(signal.SIGINT)
    executed_batches = []

    def execute_with_interrupt(batch):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        executed_batches.append(batch)
        return executor.execute(batch)

    monkeypatch.setattr(executor, "execute", execute_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", make_prompt(3000)], LONG)
    assert executed_batches and signal.getsignal(signal.SIGINT) is handler
    assert_idle_and_usable(llm, expected)


def test_engine_error_aborts_the_other_prompts(llm):
    [expected] = llm.generate("Once", GREEDY)
    unsatisfiable = SamplingParams(response_format={"type": "regex", "regex": r"[^\s\S]"})
    with pytest.raises(UserError, match="grammar"):
        llm.generate(["a", "b"], [LONG, unsatisfiable])
    assert_idle_and_usable(llm, expected)


def test_generate_works_in_a_running_event_loop_and_in_threads(llm):
    def generate_token_ids(prompt):
        return llm.generate(prompt, GREEDY)[0].token_ids

    async def generate_in_event_loop():
        return generate_token_ids("Once")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate_token_ids, ["Once"] * 3)) == [asyncio.run(generate_in_event_loop())] * 3


@pytest.mark.parametrize(
    ("prompts", "params", "cause"),
    [
        ("", None, "prompt has no tokens"),
        (None, None, "either prompt or messages"),
        (7, None, "prompt"),
        ([5, "a"], None, "prompt.1"),
        (["a", [10**6]], None, "(?s)token id 1000000.*index 1"),
        ("a\ud83e", None, "prompt"),
        ("a", SamplingParams(max_tokens=10**6), "maximum context length"),
        (["a", "b"], [GREEDY], "1 elements.* 2 prompts"),
        ("a", {"max_tokens": 1}, "must be a SamplingParams"),
    ],
    ids=ascii,
)
def test_invalid_input_is_rejected(llm, prompts, params, cause):
    with pytest.raises(UserError, match=cause):
        llm.generate(prompts, params)
    assert not llm.engine.has_work


@pytest.mark.parametrize("fields", [{"temprature": 1}, {"top_p": 2}, {"max_tokens": "3"}, {"stream": True}], ids=str)
def test_invalid_sampling_param_is_named(fields):
    with pytest.raises(UserError, match=f"^{next(iter(fields))}"):
        SamplingParams(**fields)


def test_keywords_become_options(tmp_path):
    keywords = {"cache_budget": "1GiB", "cache_options": {"size": 64, "on": True}, "no_drafts": True, "kv_heads": None}
    keywords |= {"prefix_cache": False, "no_prefix_cache": True, "tokenizer": tmp_path, "generation_config": "none"}
    model_options, server_options = parse_keyword_options("name", keywords)
    assert model_options == ModelOptions(
        model="name", cache_budget=1 << 30, cache_options={"size": "64", "on": "true"}, drafts=False, prefix_cache=False
    )
    assert (server_options.tokenizer, server_options.generation_config) == (str(tmp_path), "none")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_bugdet": 1}, "did you mean cache_budget"),
        ({"port": 80}, "port applies only to `stateserve serve`"),
        ({"window": "256"}, "window='256' is invalid"),
        ({"cache_budget": "lots"}, "cache_budget='lots'.*512MiB"),
        ({"kv_dtype": "int3"}, "kv_dtype must be one of auto, float16"),
        ({"cache_options": ["a=1"]}, "cache_options"),
        ({"drafts": True, "no_drafts": True}, "drafts and no_drafts contradict"),
        ({"threads": 0}, "threads"),
        ({"cache": "other"}, "not a registered strategy"),
    ],
    ids=str,
)
def test_invalid_option_is_named(checkpoint, options, cause):
    with pytest.raises(UserError, match=cause):
        LLM(checkpoint("gqa"), **options)


def test_generation_config_and_window_apply(tmp_path, checkpoint):
    (tmp_path / "config.json").write_text((checkpoint("gqa") / "config.json").read_text())
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    with LLM(tmp_path, random_weights=True, cache="window", window=20, sinks=4, **OPTIONS) as llm:
        outputs = llm.generate([[5] * 60, [5] * 60, [5]], SamplingParams(max_tokens=5, ignore_eos=True))
    assert outputs[0].token_ids == outputs[1].token_ids
    assert [output.cache.dropped_tokens for output in outputs] == [40, 40, 0]


def test_from_model_starts_with_an_empty_cache(checkpoint):
    with LLM(checkpoint("gqa"), **OPTIONS) as llm:
        llm.generate(make_prompt(40), GREEDY)
        model = llm.engine.model
    for prefix_cache, expected in ((True, [0, 32]), (False, [0, 0])):
        with LLM.from_model(model, prefix_cache=prefix_cache) as llm:
            assert [llm.generate(make_prompt(40), GREEDY)[0].usage.cached_tokens for _ in range(2)] == expected


def test_close_frees_the_model_even_after_an_exception(checkpoint):
    with LLM(checkpoint("gqa"), **OPTIONS) as llm:
        references = [weakref.ref(llm.engine.model.executor), weakref.ref(llm.engine.model.ops)]
        with pytest.raises(ZeroDivisionError) as raised:
            llm.generate([5], GREEDY, on_step=lambda: 1 / 0)
    assert raised.tb and [reference() for reference in references] == [None, None]
    llm.close()
    with pytest.raises(UserError, match="closed"):
        llm.generate([5])
