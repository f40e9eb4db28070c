"""Reasoning: its separation from the content, its position in grammars, and `reasoning_effort`."""

import pytest

from tests.utils.chat import ChatHarness, ParsedMessage

JSON_FORMAT = {"type": "json_object"}


def create_template(generation_suffix="", comment="</think>"):
    return (
        f"{{# {comment} #}}{{% for message in messages %}}<s>{{{{ message.role }}}}:{{{{ message.content }}}}</s>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<s>assistant:{generation_suffix}{{% endif %}}"
    )


@pytest.mark.parametrize("is_opened", [False, True])
@pytest.mark.parametrize("token_kind", ["special_tags", "tags", None])
@pytest.mark.parametrize(
    ("start", "end", "tags"),
    [
        ("<think>", "</think>", ["<think>", "</think>"]),
        ("[THINK]", "[/THINK]", ["[THINK]", "[/THINK]"]),
        ("<|channel>thought", "<channel|>", ["<|channel>", "<channel|>"]),
    ],
)
def test_reasoning_is_separated_and_the_grammar_starts_after_it(tmp_path, start, end, tags, token_kind, is_opened):
    template = create_template(f"{start}\n" if is_opened else "", comment=end)
    harness = ChatHarness(tmp_path, template, **({token_kind: tags} if token_kind else {}))
    reasoning = ("" if is_opened else f"{start}\n") + f"Is 1 < [2]?\nYes.\n{end}"
    output = reasoning + '\n\n{"a": 1}'
    constrained = harness.prepare_chat(response_format=JSON_FORMAT)
    for chat in (harness.prepare_chat(), constrained):
        for chunk_size in (1, 5, 100):
            message = harness.parse_output(chat, output, chunk_size)
            assert message == ParsedMessage(reasoning="Is 1 < [2]?\nYes.", content='{"a": 1}')
            assert message.num_reasoning_tokens == len(harness.encode_text(reasoning))
    assert harness.is_accepted(constrained, output)
    assert not harness.is_accepted(constrained, reasoning + "No.")
    assert harness.is_accepted(constrained, '{"a": 1}') != is_opened


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("\n Hello <think>a</think> ", ParsedMessage(content="\n Hello <think>a</think> ")),
        ("<thin", ParsedMessage(content="<thin")),
        ("\n<think>a </thin", ParsedMessage(reasoning="a </thin")),
        ("<think>\n\n</think>\n\n  a", ParsedMessage(content="  a")),
    ],
)
def test_only_a_leading_block_is_reasoning(tmp_path, output, expected):
    harness = ChatHarness(tmp_path, create_template(comment=""))
    assert harness.parse_output(harness.prepare_chat(), output) == expected


@pytest.mark.parametrize("template", [create_template(comment=""), create_template("<think></think>")])
def test_grammar_has_no_reasoning_if_the_template_has_none_or_closes_it(tmp_path, template):
    harness = ChatHarness(tmp_path, template)
    assert not harness.is_accepted(harness.prepare_chat(response_format=JSON_FORMAT), "<think>a</think>{}")


@pytest.mark.parametrize(
    ("role", "expected"), [("assistant", ParsedMessage("a", "b")), ("user", ParsedMessage(content="a</think>b"))]
)
def test_only_the_assistant_can_leave_reasoning_open(tmp_path, role, expected):
    harness = ChatHarness(tmp_path, create_template())
    messages = [{"role": role, "content": "<think>"}]
    chat = harness.prepare_chat(messages=messages, continue_final_message=role == "assistant")
    assert harness.parse_output(chat, "a</think>b") == expected


def test_reasoning_effort_sets_the_nearest_level_that_the_template_accepts(tmp_path):
    check = "{{ raise_exception('level') if reasoning_effort | default('low') not in ['low', 'high'] }}"
    harness = ChatHarness(tmp_path, create_template(check + "{{ enable_thinking }} {{ reasoning_effort }}"))
    levels = [None, "none", "minimal", "low", "medium", "max"]
    suffixes = [harness.render_chat(reasoning_effort=level).rpartition(":")[2] for level in levels]
    assert suffixes == [" ", "False ", "True low", "True low", "True high", "True high"]
    assert harness.render_chat(reasoning_effort="low", chat_template_kwargs={"enable_thinking": 0}).endswith("0 low")


def test_reasoning_effort_none_closes_a_block_that_the_template_always_opens(tmp_path):
    harness = ChatHarness(tmp_path, create_template("<think>\n"))
    assert harness.render_chat(reasoning_effort="none").endswith("<think>\n\n</think>\n\n")
    assert harness.parse_output(harness.prepare_chat(reasoning_effort="none"), "a") == ParsedMessage(content="a")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (create_template(), "<think>\nR\n</think>\n\nC"),
        (create_template().replace("message.content", "message.thinking ~ message.content"), "RC"),
        (create_template().replace("message.content", "message.content.split('</think>')[-1]"), "C"),
        (create_template(comment=""), "C"),
    ],
)
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_that_is_sent_back_goes_where_the_template_reads_it(tmp_path, template, expected, field):
    messages = [{"role": "user", "content": "U"}, {"role": "assistant", "content": "C", field: "R"}]
    assert f"<s>assistant:{expected}</s>" in ChatHarness(tmp_path, template).render_chat(messages=messages)
