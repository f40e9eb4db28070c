"""The notations in which models write tool calls. Parsing, grammars and rendering all follow these records."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from server.processing.text.json_transcoder import GEMMA_QUOTE

CALL_ID_CHARACTERS = 9  # Mistral's templates accept no other length
CALL_ID_PATTERN = re.compile(f"[a-zA-Z0-9]{{{CALL_ID_CHARACTERS}}}")
TAG_PATTERN = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]")
XML_PARAMETER_START = "<parameter="
XML_PARAMETER_END = "</parameter>"

_JSON_CALL_PREFIX = '{"name": "'


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """The defaults describe a JSON object with a name and arguments.

    block = start + padding + calls + padding + end
    call  = call_prefix + NAME + [id_prefix + ID] + name_suffix + ARGUMENTS + call_suffix
    """

    start: str  # empty if nothing marks a call
    end: str = ""
    padding: str = ""
    #: Whether a block has one call, a list of calls in square brackets, or a sequence of calls.
    grouping: Literal["single", "list", "sequence"] = "single"
    separator: str = ""  # between two calls, in one block or in two
    call_prefix: str = _JSON_CALL_PREFIX
    id_prefix: str = ""
    name_suffix: str = '", "arguments": '
    argument_syntax: Literal["json", "gemma", "python", "xml"] = "json"
    call_suffix: str = "}"
    #: For a format with no `start`: the pairs of delimiters that models put around a call anyway.
    optional_delimiters: tuple[tuple[str, str], ...] = ()
    #: The strings that identify this format in a template that renders no calls, or as added tokens.
    markers: tuple[str, ...] = ()

    @property
    def is_json_object(self) -> bool:
        return self.call_prefix == _JSON_CALL_PREFIX

    @property
    def opening(self) -> str:
        """The text between `start` and a block's first call."""
        return self.padding + ("[" if self.grouping == "list" else "")

    @property
    def closing(self) -> str:
        """The text after a block's last call."""
        return ("]" if self.grouping == "list" else "") + self.padding + self.end

    @property
    def tags(self) -> list[str]:
        """The parts of the notation that a vocabulary may have as special tokens."""
        parts = [self.start, self.end, self.call_prefix, self.id_prefix, self.name_suffix, self.call_suffix]
        parts += [delimiter for pair in self.optional_delimiters for delimiter in pair]
        if self.argument_syntax == "gemma":
            parts.append(GEMMA_QUOTE)
        return TAG_PATTERN.findall(" ".join(parts))

    def format_calls(self, functions: list[dict[str, Any]]) -> str:
        """Write calls as a model would. Each of `functions` has a name and an object of arguments."""
        calls = [
            f"{self.call_prefix}{each['name']}{self.name_suffix}{self._format_arguments(each['arguments'])}"
            + self.call_suffix
            for each in functions
        ]
        if self.grouping != "single":
            calls = [self.separator.join(calls)]
        return self.separator.join(self.start + self.opening + text + self.closing for text in calls)

    def _format_arguments(self, arguments: dict[str, Any]) -> str:
        """The parser reads a JSON object under every syntax."""
        if self.argument_syntax != "python":
            return json.dumps(arguments, ensure_ascii=False)
        return ", ".join(
            f"{key}={value if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False)}"
            for key, value in arguments.items()
        )


GENERIC = CallFormat(
    start="",
    separator="\n",
    optional_delimiters=(("<tool_call>", "</tool_call>"), ("```json", "```"), ("[", "]")),
)
LLAMA3 = CallFormat(
    start="",
    separator="; ",
    name_suffix='", "parameters": ',
    optional_delimiters=(("<|python_tag|>", ""), ("[", "]")),
    markers=("ipython", '"parameters"'),
)
HERMES = CallFormat(start="<tool_call>", end="</tool_call>", padding="\n", separator="\n", markers=("<tool_call>",))
QWEN_XML = replace(
    HERMES,
    call_prefix="<function=",
    name_suffix=">\n",
    argument_syntax="xml",
    call_suffix="</function>",
    markers=("<tool_call>", "<function="),
)
GEMMA = CallFormat(
    start="<|tool_call>",
    end="<tool_call|>",
    call_prefix="call:",
    name_suffix="",
    argument_syntax="gemma",
    call_suffix="",
    markers=("<|tool_call>",),
)
LFM2 = CallFormat(
    start="<|tool_call_start|>",
    end="<|tool_call_end|>",
    grouping="list",
    separator=", ",
    call_prefix="",
    name_suffix="(",
    argument_syntax="python",
    call_suffix=")",
    markers=("<|tool_call_start|>",),
)
MISTRAL_LIST = CallFormat(start="[TOOL_CALLS]", grouping="list", separator=", ", markers=("[TOOL_CALLS]",))
MISTRAL = CallFormat(
    start="[TOOL_CALLS]", call_prefix="", name_suffix="[ARGS]", call_suffix="", markers=("[TOOL_CALLS]", "[ARGS]")
)
MISTRAL_WITH_ID = replace(MISTRAL, id_prefix="[CALL_ID]", markers=())
NEMOTRON = replace(MISTRAL_LIST, start="<TOOLCALL>", end="</TOOLCALL>", markers=("<TOOLCALL>",))
GRANITE3 = replace(MISTRAL_LIST, start="<|tool_call|>", markers=("<|tool_call|>",))
PHI4 = replace(GRANITE3, end="<|/tool_call|>", markers=("<|/tool_call|>",))
DEEPSEEK_V3_1 = CallFormat(
    start="<｜tool▁calls▁begin｜>",
    end="<｜tool▁calls▁end｜>",
    grouping="sequence",
    call_prefix="<｜tool▁call▁begin｜>",
    name_suffix="<｜tool▁sep｜>",
    call_suffix="<｜tool▁call▁end｜>",
    markers=("<｜tool▁calls▁begin｜>",),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    separator="\n",
    call_prefix="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    name_suffix="\n```json\n",
    call_suffix="\n```<｜tool▁call▁end｜>",
    markers=("<｜tool▁calls▁begin｜>", "```json"),
)

#: A format precedes those whose markers or headers it would match too.
CALL_FORMATS = (
    QWEN_XML,
    HERMES,
    GEMMA,
    LFM2,
    MISTRAL_WITH_ID,
    MISTRAL,
    MISTRAL_LIST,
    NEMOTRON,
    PHI4,
    GRANITE3,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    LLAMA3,
    GENERIC,
)


def find_rendered_format(text: str, function_name: str) -> CallFormat | None:
    """Return the format in which a template's output, `text`, has a call to `function_name`."""
    compact_text = "".join(text.split())
    for each in CALL_FORMATS:
        header = each.start + each.opening + each.call_prefix + function_name + (each.id_prefix or each.name_suffix)
        if "".join(header.split()) in compact_text and each.end in text:
            return each
    return None


def find_marked_format(strings: Collection[str]) -> CallFormat | None:
    """Return the format whose markers are all in `strings`, which is a template's source or a set of tokens."""
    for call_format in CALL_FORMATS:
        if call_format.markers and all(marker in strings for marker in call_format.markers):
            return call_format
    return None
