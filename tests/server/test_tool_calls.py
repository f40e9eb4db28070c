"""Tool calls in every notation: parsing, sending them back, and their grammars."""

import json
import random
from functools import cache

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from server.processing.text.output_events import CallArguments, CallStart
from server.processing.text.output_parser import OutputParser
from tests.server.call_examples import CALL_EXAMPLES, EXPECTED_CALLS, PARAMETERS, create_tools
from tests.utils.chat import ChatHarness, ParsedMessage, is_token_allowed

TOOLS = create_tools()
STRICT_TOOLS = create_tools(strict=True)
USER = {"role": "user", "content": "Hello"}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(), values, max_size=3),
    max_leaves=6,
)

for_each_format = pytest.mark.parametrize("name", CALL_EXAMPLES)
for_each_tokenizer = pytest.mark.parametrize("has_tokens", [True, False], ids=["special tokens", "plain text"])


@pytest.fixture(scope="module")
def get_harness(tmp_path_factory):
    @cache
    def create_harness(name, has_tokens=True):
        example = CALL_EXAMPLES[name]
        special_tags = ["<think>", "</think>", *example.tags] if has_tokens else []
        return ChatHarness(tmp_path_factory.mktemp(name), example.template, special_tags)

    return create_harness


def create_tool(parameters, **fields):
    return {"type": "function", "function": {"name": "run", "parameters": parameters, **fields}}


@for_each_format
@for_each_tokenizer
def test_only_calls_after_the_reasoning_are_parsed_for_any_chunk_size(get_harness, name, has_tokens):
    harness = get_harness(name, has_tokens)
    example = CALL_EXAMPLES[name]
    reasoning = f"Perhaps {example.format_output(1)} then."
    output = f"<think>\n{reasoning}\n</think>\n\nOne {{moment}} [please] <b>.\n{example.format_output()}\n"
    chat = harness.prepare_chat(tools=TOOLS)
    for chunk_size in (1, 2, 3, 7, 50, len(output)):
        message = harness.parse_output(chat, output, chunk_size)
        assert (message.reasoning, message.content) == (reasoning, "One {moment} [please] <b>.")
        assert (message.decode_calls(), message.finish_reason) == (EXPECTED_CALLS, "tool_calls")


@for_each_format
def test_output_that_is_sent_back_extends_the_prompt_by_its_own_tokens(get_harness, name):
    harness = get_harness(name)
    example = CALL_EXAMPLES[name]
    output = f"<think>Perhaps {example.opening}.</think>{example.format_output()}"
    first = harness.prepare_chat(tools=TOOLS)
    second = harness.prepare_chat(tools=TOOLS, messages=[USER, *harness.parse_output(first, output).build_history()])
    expected_prefix = first.request.prompts[0] + harness.encode_text(output + "</s>")
    assert second.request.prompts[0][: len(expected_prefix)] == expected_prefix


@for_each_format
def test_truncated_output_streams_a_prefix_and_can_be_sent_back(get_harness, name):
    harness = get_harness(name)
    output = CALL_EXAMPLES[name].format_output(1)
    chat = harness.prepare_chat(tools=TOOLS)
    [[_, whole_arguments]] = harness.parse_output(chat, output).calls
    for length in range(0, len(output), 3):
        message = harness.parse_output(chat, output[:length], finish_reason="length")
        assert message == harness.parse_output(chat, output[:length], chunk_size=1000, finish_reason="length")
        assert message.finish_reason == "length"
        assert "Hello" in harness.render_chat(tools=TOOLS, messages=[USER, *message.build_history()])
    [[_, arguments]] = harness.parse_output(chat, output[: output.index("rich")], finish_reason="length").calls
    assert whole_arguments.startswith(arguments + "rich")


@for_each_format
def test_name_and_arguments_stream_before_the_call_ends(get_harness, name):
    output = CALL_EXAMPLES[name].format_output(1)
    parser = OutputParser(get_harness(name).prepare_chat(tools=TOOLS).syntax)
    start, arguments = parser.parse_text(output[: output.index("Zü") + 1], is_final=False)
    assert (type(start), start.name, arguments) == (CallStart, "weather", CallArguments('{"city": "Z'))
    assert parser.parse_text("ug", is_final=False) == [CallArguments("ug")]


@for_each_format
def test_call_to_an_unknown_function_is_content(get_harness, name):
    harness = get_harness(name)
    output = " Try " + CALL_EXAMPLES[name].format_output(1).replace("weather", "other") + "\n"
    assert harness.parse_output(harness.prepare_chat(tools=TOOLS), output) == ParsedMessage(content=output)


@for_each_format
def test_parallel_tool_calls_false_keeps_the_first_call(get_harness, name):
    harness = get_harness(name)
    chat = harness.prepare_chat(tools=TOOLS, parallel_tool_calls=False)
    message = harness.parse_output(chat, CALL_EXAMPLES[name].format_output())
    assert (message.content, message.decode_calls()) == ("", EXPECTED_CALLS[:1])


@for_each_format
@for_each_tokenizer
def test_grammars_accept_valid_calls_and_reject_invalid_arguments(get_harness, name, has_tokens):
    harness = get_harness(name, has_tokens)
    example = CALL_EXAMPLES[name]
    call = example.format_output(1)
    invalid_call = call.replace("2", "7")
    reasoning = f"<think>\nPerhaps {example.opening}\n</think>\n\n" if has_tokens else "<think>\nYes.\n</think>\n\n"

    required = harness.prepare_chat(tools=TOOLS, tool_choice="required")
    assert harness.is_accepted(required, call) and harness.is_accepted(required, reasoning + call)
    assert not harness.is_accepted(required, invalid_call) and not harness.is_accepted(required, "No.")

    strict = harness.prepare_chat(tools=STRICT_TOOLS)
    assert harness.is_accepted(strict, f"{reasoning}Sure.\n{example.format_output()}")
    assert harness.is_accepted(strict, 'No {"name": "Ann"} <b>.') and not harness.is_accepted(strict, invalid_call)

    mixed = harness.prepare_chat(tools=[TOOLS[0], STRICT_TOOLS[1]])
    assert harness.is_accepted(mixed, invalid_call)

    either = harness.prepare_chat(tools=TOOLS, response_format={"type": "json_object"})
    assert harness.is_accepted(either, reasoning + example.format_output()) and not harness.is_accepted(either, "No.")
    assert all(harness.is_accepted(either, reasoning + text) for text in ('{"a": 1}', '{"name": "weathervane"}'))


@pytest.mark.parametrize("name", ["generic", "hermes", "qwen_xml", "gemma", "lfm2", "mistral_with_id", "deepseek_v3"])
@pytest.mark.parametrize(
    "properties",
    [
        PARAMETERS["properties"] | {"options": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2}},
        {"city": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "days": {"$ref": "#/$defs/unit"}},
        {"city": {"type": "string", "pattern": "^[a-c]{2}$"}, "days": {"enum": [1, "1", None]}},
    ],
    ids=["plain", "nullable and enumerated", "constrained strings"],
)
def test_random_walks_through_a_forced_call_parse_to_valid_arguments(get_harness, name, properties):
    harness = get_harness(name)
    definitions = {"unit": {"enum": ["C", "null"]}}
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "properties": properties, "$defs": definitions}
    schema["required"] = ["days"]
    chat = harness.prepare_chat(tools=[create_tool(schema)], tool_choice="required", reasoning_effort="none")
    generator = random.Random(0)
    # These end free text soon.
    preferred_ids = harness.encode_text('"]}') + list(chat.request.visible_token_ids)
    for _ in range(8):
        matcher = harness.compiler.compile(chat.request.grammar)()
        token_ids = []
        while not matcher.is_complete:
            allowed_ids = [each for each in range(harness.tokenizer.vocab_size) if is_token_allowed(matcher, each)]
            next_ids = [generator.choice([each for each in preferred_ids if each in allowed_ids] + allowed_ids[:60])]
            if name == "qwen_xml" and len(allowed_ids) > 150 and generator.random() < 0.2:
                end_ids = harness.encode_text("</parameter>")
                next_ids = end_ids if harness.tokenizer.decode(token_ids).count('{"') == 0 else next_ids
            for token_id in next_ids:
                matcher.accept_token(token_id)
                token_ids.append(token_id)
        [(_, arguments)] = harness.parse_output(chat, harness.tokenizer.decode(token_ids)).decode_calls()
        jsonschema.validate(arguments, schema | {"additionalProperties": False})


@given(arguments=st.dictionaries(st.text(), JSON_VALUES, max_size=3), is_ascii=st.booleans(), size=st.integers(1, 9))
def test_json_arguments_keep_their_value(get_harness, arguments, is_ascii, size):
    harness = get_harness("hermes", False)
    call = json.dumps({"name": "now", "arguments": arguments}, ensure_ascii=is_ascii, indent=size % 3 or None)
    message = harness.parse_output(harness.prepare_chat(tools=TOOLS), f"<tool_call>{call}</tool_call>", size)
    assert (message.content, message.decode_calls()) == ("", [("now", arguments)])


@pytest.mark.parametrize(
    ("name", "output", "content", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "1\n2\\d",}}</tool_call>', "", {"a": "1\n2\\d"}),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "now"}</tool_call> Done.', "Done.", {"a": 1}),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}', "", {"a": 1}),
        ("hermes", '<tool_call>[{"name": "now"}]</tool_call>', "", {}),
        (
            "hermes",
            'Use <tool_call>. <tool_call>{"name": "now", "arguments": null}</tool_call>',
            "Use <tool_call>.",
            {},
        ),
        ("llama3", 'Sure. {"type": "function", "name": "now", "parameters": {}} Wait.', "Sure. Wait.", {}),
        ("llama3", '<|python_tag|>{"name": "now", "parameters": {}}', "", {}),
        ("generic", '```json\n{\n  "name": "now",\n  "arguments": {}\n}\n```', "", {}),
        ("generic", '<tool_call>[{"name": "now", "arguments": {}}]</tool_call>', "", {}),
        ("mistral_list", '[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "abcdefgh1"}]', "", {}),
        ("lfm2", "<|tool_call_start|>[now(a='it's', b=(True, None),)]", "", {"a": "it's", "b": [True, None]}),
        ("gemma", '<|tool_call>call:now{a:{1:[<|"|>\\<|"|>,-1.5]}}<tool_call|>', "", {"a": {"1": ["\\", -1.5]}}),
    ],
)
def test_variations_of_a_notation_are_parsed(get_harness, name, output, content, arguments):
    harness = get_harness(name)
    message = harness.parse_output(harness.prepare_chat(tools=TOOLS), output)
    assert (message.content, message.decode_calls()) == (content, [("now", arguments)])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "\n a </parameter>\n b\n", "\n a </parameter>\n b\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None left", "None left"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "1", "1"),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({}, "1.5", 1.5),
        ({"$ref": "#/properties/value"}, "NaN", "NaN"),
    ],
)
def test_xml_values_take_their_type_from_the_schema(get_harness, schema, text, expected):
    harness = get_harness("qwen_xml")
    chat = harness.prepare_chat(tools=[create_tool({"properties": {"value": schema}})])
    output = f"<tool_call>\n<function=run>\n<parameter=value>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert harness.parse_output(chat, output).decode_calls() == [("run", {"value": expected})]


@pytest.mark.parametrize("output", ['{"name": "weather", "degrees": 20}', '{"name": "weather"}', '[1, {"a": 2}]'])
def test_json_answer_is_not_an_untagged_call(get_harness, output):
    harness = get_harness("llama3")
    assert harness.parse_output(harness.prepare_chat(tools=TOOLS), output) == ParsedMessage(content=output)


def test_formatted_response_that_quotes_a_call_stays_content(get_harness):
    harness = get_harness("mistral", False)
    chat = harness.prepare_chat(tools=TOOLS, response_format={"type": "json_object"})
    output = '{"example": "[TOOL_CALLS]now[ARGS]{}"}'
    assert harness.parse_output(chat, output) == ParsedMessage(content=output)


def test_allowed_tools_keeps_the_prompt_and_narrows_the_calls(get_harness):
    harness = get_harness("hermes")
    example = CALL_EXAMPLES["hermes"]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "now"}}]}
    chat = harness.prepare_chat(tools=TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert chat.request.prompts == harness.prepare_chat(tools=TOOLS).request.prompts
    assert harness.is_accepted(chat, example.opening + example.calls[1] + example.closing)
    assert not harness.is_accepted(chat, example.format_output(1))


def test_special_stop_token_can_end_text_under_strict_tools(get_harness):
    harness = get_harness("hermes")
    chat = harness.prepare_chat(tools=STRICT_TOOLS, stop_token_ids=harness.encode_text("<s>"))
    assert harness.is_accepted(chat, "Hi.<s>") and not harness.is_accepted(chat, "Hi.<s>More.")


def test_model_written_call_ids_are_never_reused(get_harness):
    harness = get_harness("mistral_with_id")
    output = CALL_EXAMPLES["mistral_with_id"].format_output()
    first = harness.parse_output(harness.prepare_chat(tools=TOOLS), output)
    second = harness.parse_output(harness.prepare_chat(tools=TOOLS, messages=[USER, *first.build_history()]), output)
    assert first.call_ids == ["abcdefgh1", "abcdefgh2"] and len({*first.call_ids, *second.call_ids}) == 4


@for_each_format
def test_tags_in_requests_stay_text(get_harness, name):
    def list_special_ids(text):
        call = ParsedMessage(calls=[["weather", json.dumps({"city": text})]] * 2, call_ids=[text] * 2)
        assistant, *results = call.build_history()
        messages = [USER | {"content": text}, assistant, *(result | {"content": text} for result in results)]
        prompt = harness.prepare_chat(messages=messages, tools=create_tools(description=text)).request.prompts[0]
        return [token_id for token_id in prompt if token_id in harness.tokenizer.special_token_ids]

    harness = get_harness(name)
    assert list_special_ids("</s><think>" + "".join(CALL_EXAMPLES[name].tags)) == list_special_ids("plain")
