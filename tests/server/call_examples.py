"""A small chat template and a model's output for each notation of tool calls, written without the server's tables."""

from dataclasses import dataclass

ARGUMENTS = {"city": 'Zü "rich"\n</tool_call> }', "days": 2, "options": {"metric": True, "hours": [6, None]}}
OPTIONS_JSON = '{"metric": true, "hours": [6, null]}'
CITY_JSON = r'"Zü \"rich\"\n</tool_call> }"'
ARGUMENTS_JSON = f'{{"city": {CITY_JSON}, "days": 2, "options": {OPTIONS_JSON}}}'
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "maximum": 5},
        "options": {"type": "object"},
    },
    "required": ["city", "days"],
}
EXPECTED_CALLS = [("weather", ARGUMENTS), ("now", {})]


def create_tools(**fields):
    functions = [{"name": "weather", "parameters": PARAMETERS}, {"name": "now"}]
    return [{"type": "function", "function": function | fields} for function in functions]


@dataclass(kw_only=True)
class CallExample:
    """`calls` are the outputs for `EXPECTED_CALLS`; `call_template` renders a `call`. Both omit the block's text."""

    calls: tuple[str, str]
    call_template: str = ""  # empty if the template renders no calls
    opening: str = ""
    separator: str = ""
    closing: str = ""
    tags: tuple[str, ...] = ()
    comment: str = ""

    def format_output(self, num_calls=2):
        return self.opening + self.separator.join(self.calls[:num_calls]) + self.closing

    @property
    def template(self):
        calls = ""
        if self.call_template:
            calls = (
                f"{{% if message.tool_calls %}}{{{{ {self.opening!r} }}}}{{% for each in message.tool_calls %}}"
                f"{{% set call = each.function %}}{self.call_template}{{{{ {self.separator!r} if not loop.last }}}}"
                f"{{% endfor %}}{{{{ {self.closing!r} }}}}{{% endif %}}"
            )
        return (
            f"{{# {self.comment} #}}{{{{ tools | tojson if tools }}}}{{% for message in messages %}}"
            "<s>{{ message.role }}:{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>"
            f"{{% endif %}}{{{{ message.content }}}}{calls}</s>{{% endfor %}}"
            "{% if add_generation_prompt %}<s>assistant:{% endif %}"
        )


_JSON_CALLS = (f'{{"name": "weather", "arguments": {ARGUMENTS_JSON}}}', '{"name": "now", "arguments": {}}')
_JSON_TEMPLATE = "{{ call | tojson }}"
_HERMES_BLOCKS = {
    "opening": "<tool_call>\n",
    "separator": "\n</tool_call>\n<tool_call>\n",
    "closing": "\n</tool_call>",
    "tags": ("<tool_call>",),
}
_DEEPSEEK_BLOCK = {
    "opening": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
    "closing": "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "tags": tuple(f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")),
}
_MISTRAL_BLOCKS = {
    "opening": "[TOOL_CALLS]",
    "separator": "[TOOL_CALLS]",
    "tags": ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
}

CALL_EXAMPLES = {
    "generic": CallExample(calls=_JSON_CALLS, separator="\n"),
    "hermes": CallExample(calls=_JSON_CALLS, call_template=_JSON_TEMPLATE, **_HERMES_BLOCKS),
    "qwen_xml": CallExample(
        calls=(
            f"<function=weather>\n<parameter=city>\n{ARGUMENTS['city']}\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
            f"<parameter=options>\n{OPTIONS_JSON}\n</parameter>\n</function>",
            "<function=now>\n</function>",
        ),
        call_template="<function={{ call.name }}>\n"
        "{% for key, value in call.arguments | items %}<parameter={{ key }}>\n"
        "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>",
        **_HERMES_BLOCKS,
    ),
    "llama3": CallExample(
        calls=tuple(call.replace("arguments", "parameters") for call in _JSON_CALLS),
        call_template="{{ raise_exception('one call') if loop.length > 1 }}"
        "{{ {'name': call.name, 'parameters': call.arguments} | tojson }}",
        separator="; ",
    ),
    "mistral_list": CallExample(
        calls=_JSON_CALLS,
        call_template=_JSON_TEMPLATE,
        opening="[TOOL_CALLS][",
        separator=", ",
        closing="]",
        tags=("[TOOL_CALLS]",),
    ),
    "mistral": CallExample(
        calls=(f"weather[ARGS]{ARGUMENTS_JSON}", "now[ARGS]{}"),
        call_template="{{ call.name }}[ARGS]{{ call.arguments | tojson }}",
        **_MISTRAL_BLOCKS,
    ),
    "mistral_with_id": CallExample(
        calls=(f"weather[CALL_ID]abcdefgh1[ARGS]{ARGUMENTS_JSON}", "now[CALL_ID]abcdefgh2[ARGS]{}"),
        call_template="{{ raise_exception('long id') if each.id | length != 9 }}"
        "{{ call.name }}[CALL_ID]{{ each.id }}[ARGS]{{ call.arguments | tojson }}",
        **_MISTRAL_BLOCKS,
    ),
    "gemma": CallExample(
        calls=(f'weather{{city:<|"|>{ARGUMENTS["city"]}<|"|>,days:2,options:{OPTIONS_JSON}}}', "now{}"),
        call_template="{{ call.name }}{{ '{' }}{% for key, value in call.arguments | items %}{{ key }}:"
        """{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value | tojson }}"""
        "{{ ',' if not loop.last }}{% endfor %}}",
        opening="<|tool_call>call:",
        separator="<tool_call|><|tool_call>call:",
        closing="<tool_call|>",
        tags=("<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    "lfm2": CallExample(
        calls=(f"weather(city={CITY_JSON}, days=2, options={OPTIONS_JSON})", "now()"),
        opening="<|tool_call_start|>[",
        separator=", ",
        closing="]<|tool_call_end|>",
        tags=("<|tool_call_start|>", "<|tool_call_end|>"),
        comment="<|tool_call_start|>",
    ),
    "nemotron": CallExample(
        calls=_JSON_CALLS, call_template=_JSON_TEMPLATE, opening="<TOOLCALL>[", separator=", ", closing="]</TOOLCALL>"
    ),
    "granite3": CallExample(
        calls=_JSON_CALLS,
        opening="<|tool_call|>[",
        separator=", ",
        closing="]",
        tags=("<|tool_call|>",),
        comment="<|tool_call|>",
    ),
    "phi4": CallExample(
        calls=_JSON_CALLS,
        opening="<|tool_call|>[",
        separator=", ",
        closing="]<|/tool_call|>",
        tags=("<|tool_call|>", "<|/tool_call|>"),
        comment="<|/tool_call|>",
    ),
    "deepseek_v3": CallExample(
        calls=(
            f"function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS_JSON}\n```",
            "function<｜tool▁sep｜>now\n```json\n{}\n```",
        ),
        # This concatenation fails on an object, so the server writes the calls.
        call_template="{{ 'function<｜tool▁sep｜>' + call.name + '\n```json\n' + call.arguments + '\n```' }}",
        separator="<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>",
        **_DEEPSEEK_BLOCK,
    ),
    "deepseek_v3_1": CallExample(
        calls=(f"weather<｜tool▁sep｜>{ARGUMENTS_JSON}", "now<｜tool▁sep｜>{}"),
        call_template="{{ call.name }}<｜tool▁sep｜>{{ call.arguments | tojson }}",
        separator="<｜tool▁call▁end｜><｜tool▁call▁begin｜>",
        **_DEEPSEEK_BLOCK,
    ),
}
