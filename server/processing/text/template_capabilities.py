"""Renders probe chats to learn which parts of a chat a template would drop or reject, and how it writes tool calls."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cache.common.errors import UserError
from server.processing.text.call_formats import GENERIC, CallFormat, find_marked_format, find_rendered_format
from server.processing.text.reasoning import THINK

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

_UNKNOWN_ROLE = "probe_role"
_FUNCTION_NAME = "probe_function"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_ID = "probe0001"  # Mistral's templates require 9 alphanumeric characters
_LONG_CALL_ID = "call_probe_0123456789"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOL = {"type": "function", "function": {"name": _FUNCTION_NAME, "description": "Runs.", "parameters": _PARAMETERS}}
_FUNCTION_CALL = {"name": _FUNCTION_NAME, "arguments": {"key": "probe_argument"}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "reasoning_content": "probe_reasoning",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _FUNCTION_CALL}],
}
_RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": _CALL_ID, "name": _FUNCTION_NAME}
_SYSTEM = {"role": "system", "content": "probe_first_system"}
_SECOND_SYSTEM = {"role": "system", "content": "probe_second_system"}
_USER = {"role": "user", "content": "probe_first_user"}
_SECOND_USER = {"role": "user", "content": "probe_second_user"}
_ASSISTANT = {"role": "assistant", "content": "probe_assistant", "reasoning_content": "probe_reasoning"}
_INLINE_REASONING = {
    "role": "assistant",
    "content": THINK.format_reasoning("probe_inline") + "probe_assistant",
}


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a chat template renders. With the defaults, `adapt_chat` changes nothing."""

    accepts_tools: bool = True  # False if it raises an error on tool definitions
    renders_tools: bool = True
    renders_tool_calls: bool = True
    renders_parallel_calls: bool = True
    renders_content_with_calls: bool = True
    implies_call_format: bool = True  # False if the model must be told how to write a call
    requires_short_call_ids: bool = False
    reasoning_key: str | None = "reasoning_content"  # the field of an assistant message that is rendered as reasoning
    renders_inline_reasoning: bool = False  # whether reasoning in an earlier message's content is kept
    accepts_empty_assistant: bool = True
    accepts_user_after_result: bool = True
    accepts_assistant_first: bool = True
    has_tool_role: bool = True
    has_system_role: bool = True
    requires_final_user_for_system: bool = False
    renders_repeated_system: bool = True
    renders_later_system: bool = True
    requires_alternation: bool = False
    #: The concatenated renderings of the probe chats.
    probe_text: str = ""


def detect_capabilities(render_chat: Callable[[list[Message], Tools], str], has_tools: bool) -> TemplateCapabilities:
    """Probe a template for chats with or without tools. `render_chat` raises UserError if the template fails."""
    renderings = []

    def render_probe(*messages: Message) -> str:
        """Return an empty string if the template fails."""
        try:
            renderings.append(render_chat(list(messages), tools))
        except UserError:
            return ""
        return renderings[-1]

    def is_fully_rendered(*messages: Message) -> bool:
        text = render_probe(*messages)
        return all(message["content"] in text for message in messages)

    tools = [_TOOL] if has_tools else None
    accepts_tools = is_fully_rendered(_USER)
    if not accepts_tools:
        tools = None
        if not is_fully_rendered(_USER):  # the template needs variables that only a request can give
            return TemplateCapabilities()

    renders_tools = _FUNCTION_NAME in render_probe(_USER) + render_probe(_SYSTEM, _USER)
    renders_calls = any("probe_argument" in render_probe(_USER, _CALL, last) for last in (_RESULT, _SECOND_USER))
    call = _CALL if renders_calls else _ASSISTANT
    result_text = render_probe(_USER, call, _RESULT).lower()
    unknown_role_text = render_probe(_USER, call, _RESULT | {"role": _UNKNOWN_ROLE}).lower()
    # A template that prints any role's name shows that its model knows "tool" only by also rendering tools or calls.
    is_generic_role = unknown_role_text.replace(_UNKNOWN_ROLE, "tool") == result_text
    if is_generic_role and not has_tools:
        is_generic_role = not detect_capabilities(render_chat, has_tools=True).has_tool_role
    has_tool_role = _RESULT["content"] in result_text and (renders_tools or renders_calls or not is_generic_role)

    result = _RESULT if has_tool_role else _SECOND_USER
    long_id_call = _CALL | {"tool_calls": [_CALL["tool_calls"][0] | {"id": _LONG_CALL_ID}]}
    parallel_text = render_probe(_USER, _CALL | {"tool_calls": _CALL["tool_calls"] * 2}, result)
    reasoning_fields = {key: f"probe_{key}_field" for key in _REASONING_KEYS}
    reasoning_text = render_probe(_USER, call | reasoning_fields, result) + render_probe(
        _USER, _ASSISTANT | reasoning_fields
    )
    long_id_text = render_probe(_USER, long_id_call, result | {"tool_call_id": _LONG_CALL_ID})
    return TemplateCapabilities(
        accepts_tools=accepts_tools,
        renders_tools=renders_tools,
        renders_tool_calls=renders_calls,
        renders_parallel_calls=parallel_text.count("probe_argument") > 1,
        renders_content_with_calls=_ASSISTANT["content"] in render_probe(_USER, _CALL | _ASSISTANT, result),
        requires_short_call_ids=renders_calls and not long_id_text,
        reasoning_key=next((key for key, text in reasoning_fields.items() if text in reasoning_text), None),
        renders_inline_reasoning="probe_inline" in render_probe(_USER, _INLINE_REASONING, _SECOND_USER),
        accepts_empty_assistant=bool(render_probe(_USER, {"role": "assistant", "content": ""}, _SECOND_USER)),
        accepts_user_after_result=not has_tool_role or bool(render_probe(_USER, call, _RESULT, _SECOND_USER)),
        accepts_assistant_first=bool(render_probe(_ASSISTANT, _USER)),
        has_tool_role=has_tool_role,
        has_system_role=is_fully_rendered(_SYSTEM, _USER),
        requires_final_user_for_system=_SYSTEM["content"] not in render_probe(_SYSTEM, _USER, _ASSISTANT),
        renders_repeated_system=is_fully_rendered(_SYSTEM, _SECOND_SYSTEM, _USER),
        renders_later_system=is_fully_rendered(_SYSTEM, _USER, _ASSISTANT, _SECOND_SYSTEM, _SECOND_USER),
        requires_alternation=not is_fully_rendered(_USER, _SECOND_USER),
        probe_text="".join(renderings),
    )


def select_call_format(
    capabilities: TemplateCapabilities, source: str, added_tokens: set[str]
) -> tuple[CallFormat, TemplateCapabilities]:
    """Return the format of tool calls, and `capabilities` for chats with tools, adjusted to prompt for that format."""
    if capabilities.renders_tool_calls:
        if call_format := find_rendered_format(capabilities.probe_text, _FUNCTION_NAME):
            return call_format, capabilities
        # The template's own notation has no parser, so the model must not see it.
        return GENERIC, replace(
            capabilities, accepts_tools=False, renders_tools=False, renders_tool_calls=False, has_tool_role=False
        )
    if call_format := find_marked_format(source) or find_marked_format(added_tokens):
        return call_format, capabilities
    return GENERIC, replace(capabilities, implies_call_format=False)
