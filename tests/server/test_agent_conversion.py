"""Requests of the Responses and Messages APIs become the chat requests that a chat client would send."""

import pytest

from server.api.agents.conversion import OMITTED_MEDIA_TEXT
from server.api.agents.messages_conversion import convert_messages_request
from server.api.agents.messages_schemas import MessagesRequest
from server.api.agents.responses_conversion import convert_responses_request
from server.api.agents.responses_schemas import ResponsesRequest
from tests.server.conftest import make_messages

EXPECTED_TURNS = [
    ("system", "Be brief.\nUse tools.", None, []),
    ("user", "Weather?", None, []),
    ("assistant", "Checking.", "Two cities.", [("a", "weather", '{"city":"Bern"}'), ("b", "weather", "{}")]),
    ("tool", "sunny", "a", []),
    ("tool", f"a map:\n{OMITTED_MEDIA_TEXT}", "b", []),
    ("user", "Thanks.", None, []),
]


def make_text(text, text_type="text", **fields):
    return {"type": text_type, "text": text, **fields}


def convert_messages(**fields):
    return convert_messages_request(MessagesRequest.model_validate({"messages": make_messages("a")} | fields))


def summarize_turns(chat):
    return [
        (
            message.role,
            message.text,
            message.reasoning_content or message.tool_call_id,
            [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls],
        )
        for message in chat.messages
    ]


def test_response_items_of_one_turn_become_one_message():
    items = [
        {"role": "developer", "content": "Use tools."},
        {"type": "message", "role": "user", "content": [make_text("Weather?", "input_text")]},
        {"type": "reasoning", "summary": [], "content": [make_text("Two cities.", "reasoning_text")]},
        {"role": "assistant", "content": [make_text("Checking.", "output_text", annotations=[])]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city":"Bern"}'},
        {"type": "function_call", "call_id": "b", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "sunny"},
        {"type": "function_call_output", "call_id": "b", "output": [make_text("a map:"), {"type": "input_image"}]},
        {"role": "user", "content": "Thanks."},
    ]
    body = {"input": items, "instructions": "Be brief.", "reasoning": {"effort": "low"}, "previous_response_id": None}
    chat = convert_responses_request(ResponsesRequest.model_validate(body))
    assert summarize_turns(chat) == EXPECTED_TURNS
    assert chat.reasoning_effort == "low"
    assert "temperature" not in chat.model_fields_set  # so that the checkpoint's default applies


def test_message_blocks_become_chat_messages():
    calls = [
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Bern"}},
        {"type": "tool_use", "id": "b", "name": "weather", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "sunny"},
        {"type": "tool_result", "tool_use_id": "b", "content": [make_text("a map:"), {"type": "image"}]},
    ]
    thinking = {"type": "thinking", "thinking": "Two cities.", "signature": "s"}
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": [thinking, make_text("Checking."), *calls]},
        {"role": "user", "content": [*results, make_text("Thanks.")]},
    ]
    system = [make_text(text) for text in ("x-anthropic-billing-header: cc_version=1;", "Be brief.", "Use tools.")]
    chat = convert_messages(messages=messages, system=system)
    assert summarize_turns(chat) == EXPECTED_TURNS
    assert not chat.continue_final_message


def test_last_assistant_message_is_continued():
    assert convert_messages(
        messages=[*make_messages("a"), {"role": "assistant", "content": "{"}]
    ).continue_final_message


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "in-memory"),
        ({"system": [make_text("a", cache_control={"type": "ephemeral"})]}, "5m"),
        (
            {
                "cache_control": {"type": "ephemeral"},
                "messages": make_messages([make_text("a", cache_control={"type": "ephemeral", "ttl": "1h"})]),
            },
            "1h",
        ),
        ({"cache_control": {"type": "ephemeral"}, "prompt_cache_retention": "24h"}, "24h"),
    ],
)
def test_cache_control_sets_the_retention(fields, expected):
    assert convert_messages(**fields).prompt_cache_retention == expected


@pytest.mark.parametrize(
    ("thinking_type", "effort", "expected"),
    [(None, None, "none"), ("disabled", "high", "none"), ("enabled", None, "medium"), ("adaptive", "max", "max")],
)
def test_thinking_sets_the_reasoning_effort(thinking_type, effort, expected):
    thinking = {"type": thinking_type} if thinking_type else None
    assert convert_messages(thinking=thinking, output_config={"effort": effort}).reasoning_effort == expected


def test_system_messages_add_and_remove_tools():
    first, second, third = ({"name": name, "input_schema": {}} for name in "abc")
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": third}},
    ]
    chat = convert_messages(
        tools=[first, second], messages=[*make_messages("a"), {"role": "system", "content": changes}]
    )
    assert [tool.function.name for tool in chat.tools] == ["b", "c"]
