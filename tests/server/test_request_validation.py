"""Invalid requests get a 4xx that names the cause, and don't affect other requests."""

import json
import select
import socket

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from server.api.json_body import MAX_BODY_BYTES
from tests.server.conftest import CHAT, COMPLETIONS, KEYS, get_error_message, make_messages

ROUTES = {"/generate": {"prompt": "a"}, COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": make_messages("a")}}
TOOL = {"type": "function", "function": {"name": "f"}}


def make_schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}


def make_reference_chain(length):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temprature": 1}, "temprature"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"min_tokens": 2**62}, "min_tokens"),
        ({"priority": 2**63}, "priority"),
        ({"prompt_cache_retention": "5"}, "prompt_cache_retention"),
        ({"prompt_cache_retention": "8d"}, "7 days"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "either"),
        ({"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "start: %json {}"}}, "%json"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 0.5}, "top_k"),
        ({"seed": 2**70}, "seed"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 2**62}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 1000}}, "logit_bias"),
        ({"logit_bias": dict.fromkeys(range(4097), "bad")}, "4,096"),
        ({"stop": ""}, "stop"),
        ({"stop": ["a"] * 33}, "32"),
        ({"stop": ["a" * 257]}, "256"),
        ({"n": 129}, "n"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "regex", "regex": "("}}, "unclosed group"),
        ({"response_format": {"type": "regex", "regex": "a?" * 2000}}, "2,048"),
        ({"response_format": {"type": "regex", "regex": r"[^\s\S]"}}, "grammar"),
        (make_schema_format({"type": "word"}), "does not compile"),
        (make_schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (make_schema_format({"enum": [f"{index:030}" for index in range(5000)]}), "131,072"),
        (make_schema_format(make_reference_chain(3800)), "1,000"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_field_is_rejected_before_any_event(tiny_server, fields, cause):
    for path, body in ROUTES.items():
        assert cause in get_error_message(tiny_server, path, body | fields | {"stream": True})


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        *((path, {"prompt": empty}, "prompt") for path in ("/generate", COMPLETIONS) for empty in ("", [], [[]], None)),
        ("/generate", {"prompt": "a", "messages": make_messages("a")}, "either"),
        ("/generate", {"prompt": [1, "a"]}, "prompt.1"),
        ("/generate", {"prompt": "a", "user": "me"}, "user"),
        ("/generate", {"prompt": "a", "logprobs": 21}, "20"),
        ("/generate", [], "object"),
        ("/generate", "", "object"),
        ("/generate", '{"prompt": ', "not valid JSON"),
        ("/generate", b'{"prompt": "\xff"}', "not valid JSON"),
        ("/generate", '{"prompt": "a", "x": ' + "[" * 100_000, "recursion limit"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "no tokens"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "best_of": 3}, "best_of"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "1024"),
        (COMPLETIONS, {"prompt": [1] * 2000, "n": 128, "echo": True, "logprobs": 20}, "4,194,304"),
        (COMPLETIONS, {"prompt": ["a"] * 1025}, "1024"),
        (CHAT, {"messages": make_messages([{"type": "text", "text": "a"}] * 16_384)}, "16,384"),
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages.0.role"),
        (CHAT, {"messages": make_messages("a"), "top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"messages": make_messages("a"), "tool_choice": "required"}, "tool_choice"),
        (CHAT, {"messages": make_messages("a"), "tool_choice": TOOL}, "'f', which is not in tools"),
        (CHAT, {"messages": [{"role": "user", "contnet": "a"}]}, "contnet"),
        *(
            (CHAT, {"messages": make_messages([{"type": name, name: {}}])}, "only the text model is served")
            for name in ("image_url", "input_audio", "file")
        ),
        (CHAT, {"messages": make_messages("a"), "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_body_is_rejected(tiny_server, path, body, cause):
    assert cause in get_error_message(tiny_server, path, body)


def test_longest_allowed_reference_chain_compiles(tiny_server):
    assert tiny_server.generate("a", **make_schema_format(make_reference_chain(990)))["text"] == "null"


def test_template_error_reaches_the_client(keyed_server):
    body = {"messages": make_messages("a"), "chat_template_kwargs": {"fail": 1}}
    assert "the chat template failed: as requested" in get_error_message(keyed_server, CHAT, body)


def test_out_of_range_ids_are_rejected_while_a_stream_continues(tiny_server):
    body = {"prompt": "a", "max_tokens": 1500, "ignore_eos": True, "seed": 1}
    events = tiny_server.events("/generate", **body)
    tokens = next(events)["token_ids"]
    for token in (-1, tiny_server.client.get("/v1/models").json()["data"][0]["vocab_size"], 2**63):
        for field, value in (("prompt", [1, token]), ("stop_token_ids", [token]), ("logit_bias", {token: 1})):
            for path in ("/generate", COMPLETIONS):
                assert get_error_message(tiny_server, path, {"prompt": "a", field: value}).startswith(
                    f"{field}: the token id {token} "
                )
        assert get_error_message(tiny_server, "/detokenize", {"tokens": [token]}).startswith("tokens")
    tokens += [token for event in events for token in event["token_ids"]]
    assert tokens == tiny_server.post("/generate", **body)["token_ids"]


@pytest.mark.parametrize(
    "fields",
    [{"messages": make_messages("\ud83e")}, {"stop": "\ud83e"}, {"cache_salt": "\ud83e"}, {"\ud83e": 1}],
    ids=ascii,
)
def test_unpaired_surrogate_is_rejected(tiny_server, fields):
    for path in ("/generate", CHAT, "/tokenize"):
        assert "not valid JSON" in get_error_message(tiny_server, path, {"messages": make_messages("a")} | fields)


def test_image_is_rejected_and_not_fetched(tiny_server):
    with socket.create_server(("127.0.0.1", 0)) as host:
        image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{host.getsockname()[1]}/a.png"}}
        assert "messages.0.content.0.type" in get_error_message(tiny_server, CHAT, {"messages": make_messages([image])})
        assert select.select([host], [], [], 0)[0] == []


def test_oversized_body_is_rejected(tiny_server):
    assert f"{MAX_BODY_BYTES:,}" in get_error_message(tiny_server, "/generate", {"prompt": "a" * MAX_BODY_BYTES}, 413)
    assert (
        tiny_server.client.post("/generate", content=iter([b" " * (1 << 20)] * 9)).status_code == 413
    )  # no length given


def test_oversized_headers_close_the_connection(tiny_server):
    url = tiny_server.client.base_url
    with socket.create_connection((url.host, url.port)) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * (64 << 20))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_body_is_parsed_in_any_json_encoding_and_content_type(tiny_server, byte_level, encoding):
    content = json.dumps({"prompt": "Zürich"}, ensure_ascii=False).encode(encoding)
    response = tiny_server.client.post(
        "/tokenize", content=content, headers={"Content-Type": "application/x-www-form-urlencoded"}
    )
    assert response.json()["tokens"] == byte_level.encode("Zürich")


def test_unknown_routes_and_methods_have_the_error_shape(tiny_server):
    assert "/v1/embeddings" in get_error_message(tiny_server, "/v1/embeddings", {}, 404)
    assert "POST /metrics" in get_error_message(tiny_server, "/metrics", {}, 405)


@pytest.mark.hub
def test_every_documented_example_works(smollm_server):
    assert smollm_server.client.get("/docs").status_code == 200
    for path, methods in smollm_server.client.get("/openapi.json").json()["paths"].items():
        ((method, operation),) = methods.items()
        examples = operation["requestBody"]["content"]["application/json"]["examples"] if method == "post" else None
        assert (
            smollm_server.client.request(method, path, json=examples and examples["example"]["value"]).status_code
            == 200
        )


@pytest.mark.parametrize("path", [*ROUTES, "/tokenize", "/detokenize", "/arena"])
def test_schemathesis_finds_no_server_error(keyed_server, path):
    schemathesis = pytest.importorskip("schemathesis")
    (operation,) = schemathesis.openapi.from_url(f"{keyed_server.url}/openapi.json")[path].values()

    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]))
    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    def check(case):
        assert case.call(headers={"Authorization": f"Bearer {KEYS[0]}"}).status_code < 500

    check()


@pytest.mark.parametrize("value", ["0", "many"])
def test_invalid_query_parameter_is_named(tiny_server, value):
    response = tiny_server.client.get("/arena", params={"cells": value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "cells")
