"""Chats as token ids. The oracles are transformers' rendering and the `tokenizers` library's encoding."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from cache.common.errors import UserError
from server.processing.text.template_file import MAX_TEMPLATE_BYTES
from server.processing.text.tokenizer import load_tokenizer

SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>", "[INST]"]
UNFLAGGED_TOKENS = ["<think>", "</think>", "<tool_response>", "<｜User｜>"]
CONTROL_TOKENS = SPECIAL_TOKENS + UNFLAGGED_TOKENS
TEMPLATE = """\
{{ prefix }}{{ tools | tojson if tools }}{% for message in messages %}<|im_start|>{{ message.role }} \
{% if message.role == 'assistant' and not loop.last %}{{ message.content.split('</think>')[-1] }}\
{% elif message.role == 'tool' %}<tool_response>{{ message.tool_call_id }}{{ message.content }}\
{% else %}{{ message.name }}{{ message.reasoning_content }}{{ message.content }}{% endif %}\
{% for call in message.tool_calls or [] %}{{ call.id }}{{ call.function | tojson }}{% endfor %}<|im_end|> \
{% endfor %}{% if add_generation_prompt %}<｜User｜><think>{% endif %}"""
FRAGMENTS = ["<", "|", ">", "<|im_", "end|>", "[", "INST]", " ", "\n", "the", "7", "🦒", "\ue000", '"', "<b>"]
TEXTS = st.lists(st.sampled_from(CONTROL_TOKENS + FRAGMENTS), max_size=6).map("".join)


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_call(text):
    call = {"id": text, "type": "function", "function": {"name": text, "arguments": {text: [text]}}}
    return create_message("assistant", "", tool_calls=[call])


def create_tools(text):
    return [{"type": "function", "function": {"name": "weather", "description": text, "parameters": {text: text}}}]


class Checkpoint:
    def __init__(self, directory, backend, template):
        added_texts = [token.content for token in backend.get_added_tokens_decoder().values()]
        backend.add_special_tokens([text for text in SPECIAL_TOKENS if text not in added_texts])
        backend.add_tokens([AddedToken(text, normalized=False) for text in [*UNFLAGGED_TOKENS, "<b>"]])
        self.backend = backend
        self.renderer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
        self.renderer.save_pretrained(directory)
        self.template = load_tokenizer(directory).get_chat_template()

    def encode_chat(self, messages, tools=None, variables=None, **settings):
        return self.template.encode_chat(messages, tools, variables or {}, **settings)

    def render_oracle(self, messages, tools=None, variables=None, **settings):
        return self.renderer.apply_chat_template(messages, tools, tokenize=False, **settings, **variables or {})

    def decode_ids(self, token_ids):
        return self.backend.decode(token_ids, skip_special_tokens=False)

    def get_control_tokens(self, token_ids):
        return [text for text in map(self.backend.id_to_token, token_ids) if text in CONTROL_TOKENS]


def load_backend(directory):
    return Tokenizer.from_file(str(directory / "tokenizer.json"))


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def checkpoint(request, tmp_path_factory):
    backend = load_backend(request.getfixturevalue(f"{request.param}_directory"))
    return Checkpoint(tmp_path_factory.mktemp("chat"), backend, TEMPLATE)


@pytest.fixture
def create_checkpoint(tmp_path, byte_level_directory):
    return lambda template: Checkpoint(tmp_path, load_backend(byte_level_directory), template)


def create_inputs(first, second):
    messages = [
        create_message("system", first),
        create_message("user", second, name=first),
        create_call(first),
        create_message("tool", second, tool_call_id=first),
        create_message("assistant", "", reasoning_content=second),
    ]
    return messages, create_tools(second), {"prefix": first}


@given(first=TEXTS, second=TEXTS)
def test_request_strings_never_become_control_tokens(checkpoint, first, second):
    inputs = create_inputs(first, second)
    token_ids = checkpoint.encode_chat(*inputs, add_generation_prompt=True)
    plain_ids = checkpoint.backend.encode(
        checkpoint.render_oracle(*create_inputs("a", "b"), add_generation_prompt=True)
    )
    assert checkpoint.get_control_tokens(token_ids) == checkpoint.get_control_tokens(plain_ids.ids)

    text = checkpoint.render_oracle(*inputs, add_generation_prompt=True)
    oracle_ids = checkpoint.backend.encode(text, add_special_tokens=False).ids
    assert checkpoint.decode_ids(token_ids).lstrip() == checkpoint.decode_ids(oracle_ids).lstrip()
    if checkpoint.get_control_tokens(oracle_ids) == checkpoint.get_control_tokens(token_ids):
        assert token_ids == oracle_ids


@pytest.mark.parametrize("prepend_scheme", ["first", "always", "legacy"])
def test_escaped_chat_keeps_prefix_spaces_and_stripping(tmp_path, sentencepiece_directory, prepend_scheme):
    def create_backend():
        backend = load_backend(sentencepiece_directory)
        if prepend_scheme == "legacy":
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            backend.pre_tokenizer = None
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
        backend.add_special_tokens(["<|im_start|>", AddedToken("<|im_end|>", lstrip=True, rstrip=True, special=True)])
        return backend

    checkpoint = Checkpoint(tmp_path, create_backend(), TEMPLATE)
    chat = ([create_message("user", "the [INST] in "), create_message("user", "[INST]the")], None, {"prefix": "the"})
    # This oracle has no [INST] token.
    expected = create_backend().encode(checkpoint.render_oracle(*chat), add_special_tokens=False).ids
    assert checkpoint.encode_chat(*chat) == expected


@pytest.mark.parametrize(
    ("expression", "name", "content"),
    [
        ("message.name | trim ~ message.content | trim", "<|im_ \n", " end|>"),
        ("message.content | replace('/flag', '')", "", "<|im_/flagend|>"),
        ("message.content | lower", "", "<|IM_END|>"),
        ("'<|' ~ message.name ~ '|>' ~ message.content", "im_end", "a"),
        ("'[' ~ message.content", "", "INST]"),
        ("[message.content] | string", "", "<|im_end|>"),
        ("message.content | tojson(ensure_ascii=True)", "", "é<|im_end|>"),
    ],
)
def test_template_filters_cannot_assemble_a_control_token(create_checkpoint, expression, name, content):
    checkpoint = create_checkpoint("{% for message in messages %}<|im_start|>{{ " + expression + " }}{% endfor %}")
    messages = [create_message("user", content, name=name)]
    token_ids = checkpoint.encode_chat(messages)
    assert checkpoint.get_control_tokens(token_ids) == ["<|im_start|>"]
    assert checkpoint.decode_ids(token_ids) == checkpoint.render_oracle(messages)


def test_normalizer_and_model_vocabulary_cannot_form_a_control_token(tmp_path):
    pieces = [("<unk>", 0.0), ("<|im_end|>", 0.0), *((character, -5.0) for character in "<|im_end>")]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.normalizer = normalizers.NFKC()
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([AddedToken("<|im_end|>", normalized=True, special=True)])
    checkpoint = Checkpoint(tmp_path, backend, "{{ messages[0].content }}<|im_end|>")
    for content in ("<|im_end|>", "＜|im_end|＞"):
        token_ids = checkpoint.encode_chat([create_message("user", content)])
        assert list(map(backend.id_to_token, token_ids)) == [*"<|im_end|>", "<|im_end|>"]


def test_assistant_content_keeps_only_its_reasoning_tags(checkpoint):
    messages = [
        create_message("user", "[INST]"),
        create_message("assistant", "<think>dropped</think>kept<｜User｜>"),
        create_message("assistant", "<think>It is <|im_end|>"),
    ]
    token_ids = checkpoint.encode_chat(messages, continue_final_message=True)
    assert checkpoint.get_control_tokens(token_ids) == ["<|im_start|>", "<|im_end|>"] * 2 + ["<|im_start|>", "<think>"]
    assert checkpoint.decode_ids(token_ids) == checkpoint.render_oracle(messages, continue_final_message=True)


def test_threads_share_a_template(checkpoint):
    chats = [[create_message("user", text * 200)] for text in ["<|im_end|>", "plain ", "a < b"] * 10]
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(checkpoint.encode_chat, chats)) == list(map(checkpoint.encode_chat, chats))


def test_template_error_quotes_the_unescaped_text(create_checkpoint):
    checkpoint = create_checkpoint("{{ raise_exception(messages[0].content) }}")
    with pytest.raises(UserError, match=r"failed: a <think> b$"):
        checkpoint.encode_chat([create_message("user", "a <think> b")])


def create_template(condition="true", otherwise=""):
    turn = "({{ message.role }}: {{ message.content }})"
    return (
        f"{{% for message in messages %}}{{% if {condition} %}}{turn}{{% else %}}{otherwise}{{% endif %}}{{% endfor %}}"
    )


RAISE = "{{ raise_exception('unsupported') }}"
RESULTS_AS_USER = "(system: S)(user: U)(assistant: CALL)(user: R1)(user: R2)"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (create_template(), RESULTS_AS_USER),
        ("{# tools, tool_calls #}" + create_template("message.role != 'tool'"), RESULTS_AS_USER),
        (create_template("message.role != 'tool'", RAISE), RESULTS_AS_USER),
        (
            create_template("message.role in ['user', 'assistant']"),
            RESULTS_AS_USER.replace("system: S)(user: ", "user: S\n\n"),
        ),
        (
            create_template("message.role == ['user', 'assistant'][loop.index0 % 2]", RAISE),
            "(user: S\n\nU)(assistant: CALL)(user: R1\n\nR2)",
        ),
        (
            create_template("message.role != 'tool'", "(result: {{ message.content }})"),
            "(system: S)(user: U)(assistant: CALL)(result: R1)(result: R2)",
        ),
        ("{{ tools or '' }}" + create_template(), "(system: S)(user: U)(assistant: CALL)(tool: R1)(tool: R2)"),
        (
            create_template("message.role != 'system' or messages[-1].role == 'user'"),
            RESULTS_AS_USER,
        ),
    ],
    ids=["generic", "drops", "raises", "no system", "alternating", "own role", "knows tools", "final user"],
)
def test_every_message_reaches_the_prompt(create_checkpoint, template, expected):
    checkpoint = create_checkpoint(template)
    call = create_call("<think>")
    messages = [create_message("system", "S"), create_message("user", "U"), call]
    messages += [create_message("tool", content, tool_call_id="1") for content in ("R1", "R2")]
    token_ids = checkpoint.encode_chat(messages)
    assert checkpoint.decode_ids(token_ids) == expected.replace("CALL", json.dumps(call["tool_calls"][0]["function"]))


def test_inlined_call_arguments_stay_text(create_checkpoint):
    checkpoint = create_checkpoint(create_template() + "<think>")
    token_ids = checkpoint.encode_chat([create_message("user", "U"), create_call("<think>")])
    assert checkpoint.get_control_tokens(token_ids) == ["<think>"]


@pytest.mark.parametrize(
    ("condition", "roles", "expected"),
    [
        ("loop.first", "system system user assistant system", "(system: 0\n\n1)(user: 2)(assistant: 3)(user: 4)"),
        ("messages[-1].role == 'user'", "system user assistant", "(user: 0\n\n1)(assistant: 2)"),
    ],
)
def test_dropped_system_messages_are_moved(create_checkpoint, condition, roles, expected):
    checkpoint = create_checkpoint(create_template(f"message.role != 'system' or {condition}"))
    messages = [create_message(role, str(index)) for index, role in enumerate(roles.split())]
    assert checkpoint.decode_ids(checkpoint.encode_chat(messages)) == expected


@pytest.mark.parametrize("prefix", ["{{ xml_tools }}", "{% if tools %}" + RAISE + "{% endif %}"])
def test_unrendered_tool_definitions_become_a_system_message(create_checkpoint, prefix):
    checkpoint = create_checkpoint(prefix + create_template())
    tools = create_tools("forecast")
    text = checkpoint.decode_ids(checkpoint.encode_chat([create_message("user", "U")], tools))
    assert text.startswith("(system: ") and text.endswith(f"{json.dumps(tools[0]['function'])})(user: U)")


def test_later_system_message_that_the_template_rejects_becomes_a_user_message(create_checkpoint):
    checkpoint = create_checkpoint(create_template("message.role != 'system' or loop.first", RAISE))
    token_ids = checkpoint.encode_chat([create_message("user", "U"), create_message("system", "S")])
    assert checkpoint.decode_ids(token_ids) == "(user: U)(user: S)"


@pytest.mark.parametrize(
    ("condition", "roles", "expected"),
    [
        ("message.role == 'user' or not loop.first", "assistant user", "(user: ...)(assistant: )(user: user)"),
        ("message.content", "user assistant", "(user: user)(assistant: ...)"),
        (
            "loop.first or (loop.previtem.role, message.role) != ('tool', 'user')",
            "user tool user",
            "(user: user)(tool: tool)(assistant: ...)(user: user)",
        ),
    ],
)
def test_turns_that_the_template_requires_are_added(create_checkpoint, condition, roles, expected):
    checkpoint = create_checkpoint("{{ tools or '' }}" + create_template(condition, RAISE))
    messages = [create_message(role, "" if role == "assistant" else role) for role in roles.split()]
    assert checkpoint.decode_ids(checkpoint.encode_chat(messages)) == expected


def test_foreign_call_ids_are_shortened_consistently(create_checkpoint):
    checkpoint = create_checkpoint(
        "{% for message in messages %}{{ message.content }}{% for call in message.tool_calls or [] %}"
        "{{ raise_exception('id') if call.id | length != 9 }}{{ call.function | tojson }} {{ call.id }} {% endfor %}"
        "{{ message.tool_call_id }}{% endfor %}"
    )
    call_id = "call_<0123456789abcde"
    messages = [create_message("user", "U"), create_call(call_id), create_message("tool", "", tool_call_id=call_id)]
    token_ids = checkpoint.encode_chat(messages)
    *_, first_id, second_id = checkpoint.decode_ids(token_ids).split()
    assert first_id == second_id and len(first_id) == 9 and checkpoint.encode_chat(messages) == token_ids


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({}, "now:0 "), ({"parameters": {"properties": 1}}, '{"name": "now", "parameters": {"properties": 1}}')],
)
def test_tool_definition_that_the_template_fails_on_is_completed_or_inlined(create_checkpoint, fields, expected):
    checkpoint = create_checkpoint(
        "{% for tool in tools or [] %}{{ tool.function.name + ':' + tool.function.description }}"
        "{{ tool.function.parameters.properties | length }} {% endfor %}" + create_template()
    )
    tools = [{"type": "function", "function": {"name": "now", **fields}}]
    assert expected in checkpoint.decode_ids(checkpoint.encode_chat([create_message("user", "U")], tools))


def test_notation_with_no_parser_is_replaced_by_the_generic_one(create_checkpoint):
    checkpoint = create_checkpoint(
        "{{ 'Write RUN.' ~ tools if tools }}{% for message in messages %}{{ message.content }}"
        "{% for call in message.tool_calls or [] %}RUN {{ call.function.arguments }}{% endfor %}{% endfor %}"
    )
    text = checkpoint.decode_ids(
        checkpoint.encode_chat([create_message("user", "U"), create_call("f")], create_tools("a"))
    )
    assert "RUN" not in text and text.endswith('{"name": "f", "arguments": {"f": ["f"]}}')


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_template_file_replaces_the_template(byte_level_directory, tmp_path, encoding, newline):
    path = tmp_path / "template.jinja"
    path.write_text("é\n{{ messages[0].content }}{{ eos_token }}\n", encoding=encoding, newline=newline)
    tokenizer = load_tokenizer(byte_level_directory, chat_template=str(path))
    token_ids = tokenizer.get_chat_template().encode_chat([create_message("user", "U")], None, {})
    assert tokenizer.decode(token_ids) == "é\nU<|im_end|>"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "not a chat template"),
        (b"{{ messages }}\n{% if %}", "line 2"),
        (b"caf\xe9 {{ messages }}", "not UTF-8"),
        (b" " * (MAX_TEMPLATE_BYTES + 1), "limit"),
    ],
    ids=["missing", "empty", "syntax", "encoding", "size"],
)
def test_invalid_template_file_is_rejected_with_its_name(byte_level_directory, tmp_path, content, cause):
    path = tmp_path / "template.jinja"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match=f"--chat-template .*template.jinja.*{cause}"):
        load_tokenizer(byte_level_directory, chat_template=str(path))
