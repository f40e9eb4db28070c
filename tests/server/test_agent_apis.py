"""The Responses and Messages APIs, through the official clients, whose types also check every event."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import psutil
import pydantic
import pytest
import transformers as hf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from server.api.json_body import MAX_BODY_BYTES
from tests.server import models
from tests.server.conftest import CHAT, KEYS, make_messages
from tests.utils.server import serve

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
MODEL = "tiny"
THOUGHT = "Zürich's weather needs the tool."
PREAMBLE = "I will check."
ARGUMENTS = {"city": "Zürich"}
# Each output is one token, since a random model follows no instructions.
CALL_OUTPUT = f"<think>\n{THOUGHT}\n</think>\n\n{PREAMBLE}\n{models.HERMES_CALL}"
FINAL_OUTPUT = "It is sunny there."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
RESPONSES_TOOL = {"type": "function", "name": "weather", "parameters": SCHEMA}
MESSAGES_TOOL = {"name": "weather", "input_schema": SCHEMA}
MINIMAL_BODIES = {RESPONSES: {"input": "a"}, MESSAGES: {"messages": make_messages("a")}}


@pytest.fixture(scope="module")
def tokenizer(byte_level_directory):
    tokenizer = hf.AutoTokenizer.from_pretrained(byte_level_directory)
    tokenizer.add_tokens([CALL_OUTPUT, FINAL_OUTPUT])  # the head has spare rows
    return tokenizer


@pytest.fixture(scope="module")
def server(byte_level_directory, tokenizer, tmp_path_factory):
    directory = shutil.copytree(byte_level_directory, tmp_path_factory.mktemp("agent") / "model")
    tokenizer.save_pretrained(directory)
    arguments = ["--served-model-name", MODEL, "--max-queue", 1, "--drain-timeout", 0]
    with serve(directory, *arguments, key=KEYS[0]) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def force_output(tokenizer):
    """Returns the request fields that make the model write one output and then stop."""

    def build_fields(output_text):
        biases = {tokenizer.eos_token_id: 100, tokenizer.convert_tokens_to_ids(output_text): 50}
        return {"logit_bias": biases, "min_tokens": 1, "temperature": 0}

    return build_fields


@pytest.fixture(scope="module")
def openai_client(server):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEYS[0], max_retries=0, http_client=http_client)


@pytest.fixture(scope="module")
def anthropic_client(server):
    http_client = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=KEYS[0], max_retries=0, http_client=http_client)


def create_response(client, stream, **fields):
    if not stream:
        response = client.responses.create(model=MODEL, **fields)
        return openai.types.responses.Response.model_validate(response.to_dict())
    with client.responses.stream(model=MODEL, **fields) as events:
        *_, last_event = events
    return last_event.response


def create_message(client, stream, **fields):
    fields = {"model": MODEL, "max_tokens": 200} | fields
    if not stream:
        return anthropic.types.Message.model_validate(client.messages.create(**fields).to_dict())
    with client.messages.stream(**fields) as events:
        return events.get_final_message()


def iter_named_events(server, path, body):
    """Yield a stream's events, after checking that each is named after its type."""
    with server.client.stream("POST", path, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        lines = filter(None, response.iter_lines())
        for name_line in lines:
            event = json.loads(next(lines).removeprefix("data: "))
            assert name_line == f"event: {event['type']}"
            yield event


@pytest.mark.parametrize("stream", [False, True])
def test_responses_tool_loop_hits_the_prefix_cache(openai_client, force_output, stream):
    items = make_messages(f"Responses, {stream}: what is the weather?")
    fields = {"tools": [RESPONSES_TOOL], "instructions": "Be brief."}
    first = create_response(openai_client, stream, input=items, extra_body=force_output(CALL_OUTPUT), **fields)
    reasoning, _, call = first.output
    assert (first.status, reasoning.content[0].text, first.output_text) == ("completed", THOUGHT, PREAMBLE)
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)

    items += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}]
    second = create_response(openai_client, stream, input=items, extra_body=force_output(FINAL_OUTPUT), **fields)
    assert [item.type for item in second.output] == ["message"] and second.output_text == FINAL_OUTPUT
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens // 16 * 16 > 0


@pytest.mark.parametrize("stream", [False, True])
def test_messages_tool_loop_hits_the_prefix_cache(anthropic_client, force_output, stream):
    messages = make_messages(f"Messages, {stream}: what is the weather?")
    fields = {"messages": messages, "tools": [MESSAGES_TOOL], "system": "Be brief.", "thinking": {"type": "adaptive"}}
    num_prompt_tokens = anthropic_client.messages.count_tokens(model=MODEL, **fields).input_tokens
    first = create_message(anthropic_client, stream, extra_body=force_output(CALL_OUTPUT), **fields)
    thinking, text, call = first.content
    assert (first.stop_reason, thinking.thinking, text.text) == ("tool_use", THOUGHT, PREAMBLE)
    assert (call.name, call.input) == ("weather", ARGUMENTS) and thinking.signature
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == num_prompt_tokens

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create_message(anthropic_client, stream, extra_body=force_output(FINAL_OUTPUT), **fields)
    assert (second.stop_reason, [block.text for block in second.content]) == ("end_turn", [FINAL_OUTPUT])
    assert second.usage.cache_read_input_tokens >= num_prompt_tokens // 16 * 16 > 0


def test_responses_events_fit_the_sdk_types_and_add_up_to_the_response(server, force_output):
    body = {"input": "a", "tools": [RESPONSES_TOOL]} | force_output(CALL_OUTPUT)
    events = list(iter_named_events(server, RESPONSES, body))
    pydantic.TypeAdapter(list[openai.types.responses.ResponseStreamEvent]).validate_python(events)
    expected_names = ["created", "in_progress"]
    for prefix in ("reasoning_text", "output_text"):
        expected_names += ["output_item.added", "content_part.added", f"{prefix}.delta", f"{prefix}.done"]
        expected_names += ["content_part.done", "output_item.done"]
    expected_names += ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done"]
    expected_names += ["output_item.done", "completed"]
    assert [event["type"].removeprefix("response.") for event in events] == expected_names
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["delta"] for event in events if "delta" in event][:2] == [THOUGHT, PREAMBLE]
    finished_items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert finished_items == events[-1]["response"]["output"]


def test_messages_events_fit_the_sdk_types(server, force_output):
    body = {"messages": make_messages("a"), "tools": [MESSAGES_TOOL]} | force_output(CALL_OUTPUT)
    events = list(iter_named_events(server, MESSAGES, body))
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    assert [event["type"] for event in (events[0], *events[-2:])] == ["message_start", "message_delta", "message_stop"]
    assert [event["index"] for event in events if event["type"] == "content_block_stop"] == [0, 1, 2]


@pytest.mark.parametrize("stream", [False, True])
def test_text_and_length_limit_match_chat(server, openai_client, anthropic_client, stream):
    messages = make_messages("Zürich 🦒")
    sampling = {"seed": 3, "temperature": 1, "ignore_eos": True}
    expected = server.post(CHAT, messages=messages, max_tokens=40, **sampling)["choices"][0]["message"]["content"]
    response = create_response(openai_client, stream, input=messages, max_output_tokens=40, extra_body=sampling)
    assert (response.output_text, response.incomplete_details.reason) == (expected, "max_output_tokens")
    assert response.status == response.output[0].status == "incomplete"
    message = create_message(anthropic_client, stream, messages=messages, max_tokens=40, extra_body=sampling)
    assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == (expected, "max_tokens", 40)


@pytest.mark.parametrize("stream", [False, True])
def test_forced_call_and_schema_are_enforced(openai_client, anthropic_client, stream):
    choice = {"type": "function", "name": "weather"}
    (call,) = create_response(openai_client, stream, input="a", tools=[RESPONSES_TOOL], tool_choice=choice).output
    text_config = {"format": {"type": "json_schema", "name": "city", "schema": SCHEMA}}
    text = create_response(openai_client, stream, input="a", text=text_config).output_text
    assert json.loads(call.arguments) == json.loads(text) == ARGUMENTS

    fields = {"messages": make_messages("a")}
    (call,) = create_message(
        anthropic_client, stream, tools=[MESSAGES_TOOL], tool_choice={"type": "any"}, **fields
    ).content
    output_config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    (block,) = create_message(anthropic_client, stream, output_config=output_config, **fields).content
    assert call.input == json.loads(block.text) == ARGUMENTS


def test_stop_sequence_is_reported(anthropic_client, tokenizer):
    biases = {"logit_bias": {tokenizer.convert_tokens_to_ids(FINAL_OUTPUT): 100}}
    fields = {"messages": make_messages("a"), "stop_sequences": ["rain", " sunny"], "extra_body": biases}
    message = create_message(anthropic_client, True, **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("It is", "stop_sequence", " sunny")


def test_max_tokens_may_exceed_the_context(keyed_server):
    message = keyed_server.post(MESSAGES, messages=make_messages("a"), max_tokens=32_000, ignore_eos=True)
    assert message["stop_reason"] == "model_context_window_exceeded"
    response = keyed_server.client.post(MESSAGES, json={"messages": make_messages("a " * 300), "max_tokens": 1})
    assert response.json()["error"]["message"].startswith("prompt is too long")


def test_namespaced_call_is_returned_with_its_namespace(server):
    tools = [{"type": "namespace", "name": "maps", "description": "Maps.", "tools": [RESPONSES_TOOL]}]
    tools.append({"type": "web_search", "external_web_access": False})
    (call,) = server.post(RESPONSES, input="a", tools=tools, tool_choice="required")["output"]
    assert (call["namespace"], call["name"]) == ("maps", "weather")


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id: this server stores no responses"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": "a"}] * 20_000}, "16,384"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "no hosted tools"),
        (RESPONSES, {"tools": [RESPONSES_TOOL | {"name": "a b"}]}, "tools.0"),
        (RESPONSES, {"temprature": 1}, "temprature"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_names_the_cause(server, path, fields, cause):
    response = server.client.post(path, json=MINIMAL_BODIES[path] | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("arguments", "status", "error_type"),
    [
        ({"json": {}}, 400, "invalid_request_error"),
        ({"headers": {"Authorization": "", "x-api-key": "wrong"}}, 401, "authentication_error"),
        ({"json": MINIMAL_BODIES[MESSAGES] | {"model": "other"}}, 404, "not_found_error"),
        ({"content": b" " * (MAX_BODY_BYTES + 1)}, 413, "request_too_large"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("path", [MESSAGES, MESSAGES + "/count_tokens"])
def test_messages_errors_have_anthropics_shape(server, path, arguments, status, error_type):
    response = server.client.post(path, **arguments)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", error_type)
    assert body["error"].keys() == {"type", "message"}
    assert response.headers["request-id"] == response.headers["x-request-id"]


def test_full_queue_raises_anthropics_rate_limit_error(server, anthropic_client):
    server.wait_until_idle()
    (engine_process,) = psutil.Process(server.process.pid).children()
    fields = {"messages": make_messages("a"), "max_tokens": 1}
    with ThreadPoolExecutor(2) as pool:
        engine_process.suspend()
        futures = [pool.submit(create_message, anthropic_client, True, **fields) for _ in range(2)]
        error = next(as_completed(futures)).exception()
        engine_process.resume()
    assert isinstance(error, anthropic.RateLimitError) and error.body["error"]["type"] == "rate_limit_error"


@pytest.mark.slow
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, MESSAGES + "/count_tokens"])
def test_schemathesis_finds_no_server_error(keyed_server, path):
    schemathesis = pytest.importorskip("schemathesis")
    (operation,) = schemathesis.openapi.from_url(f"{keyed_server.url}/openapi.json")[path].values()

    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]))
    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    def check_case(case):
        assert case.call(headers={"x-api-key": KEYS[0]}).status_code < 500

    check_case()


def test_failed_streams_end_with_each_apis_error(server, openai_client, anthropic_client):
    """This stops `server`, so it must be the last test."""
    endless = {"ignore_eos": True, "max_tokens": 30_000}
    raw_events = iter_named_events(server, RESPONSES, {"input": "a"} | endless)
    next(raw_events)
    openai_stream = openai_client.responses.create(model=MODEL, input="a", stream=True, extra_body=endless)
    next(openai_stream)
    fields = {"model": MODEL, "max_tokens": 30_000, "messages": make_messages("a"), "extra_body": endless}
    with closing(anthropic_client.messages.create(stream=True, **fields)) as anthropic_stream:
        next(anthropic_stream)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(anthropic.APIStatusError, match="shutting down") as raised:
            list(anthropic_stream)
    assert raised.value.body["error"]["type"] == "api_error"
    with pytest.raises(openai.APIError, match="shutting down"):
        list(openai_stream)
    *_, error_event, failed_event = raw_events
    openai.types.responses.ResponseErrorEvent.model_validate(error_event)
    assert openai.types.responses.ResponseFailedEvent.model_validate(failed_event).response.status == "failed"
