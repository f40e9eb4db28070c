"""Rewrites the parts of a chat that its template would drop or reject. The inputs are left unmodified."""

import json
from hashlib import sha256
from typing import Any

from server.processing.text.call_formats import CALL_ID_CHARACTERS, CALL_ID_PATTERN, CallFormat
from server.processing.text.reasoning import ReasoningFormat
from server.processing.text.template_capabilities import Message, TemplateCapabilities, Tools

_EXAMPLE_CALL = {"name": "function_name", "arguments": {"parameter_name": "value"}}
_PLACEHOLDER_TEXT = "..."  # for a turn that the template requires and the chat lacks


def adapt_chat(
    messages: list[Message],
    tools: Tools,
    capabilities: TemplateCapabilities,
    call_format: CallFormat,
    reasoning_format: ReasoningFormat | None,
) -> tuple[list[Message], Tools]:
    """Return the messages and tools to render in place of `messages` and `tools`."""
    messages = [
        _convert_calls_to_text(each, call_format) if _loses_calls(each, capabilities) else each for each in messages
    ]
    messages = [_move_reasoning(message, capabilities, reasoning_format) for message in messages]
    if not capabilities.has_tool_role:
        messages = _convert_to_user(messages, "tool")
    if tools and not (capabilities.renders_tools and capabilities.implies_call_format):
        messages = _add_tool_instruction(messages, [] if capabilities.renders_tools else tools, call_format)

    num_system = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
    system_messages = messages[:num_system]
    turns = messages[num_system:]
    if not capabilities.renders_repeated_system:
        system_messages = _merge_repeated_roles(system_messages)
    if not (capabilities.renders_later_system and capabilities.has_system_role):
        turns = _convert_to_user(turns, "system")
    lacks_final_user = capabilities.requires_final_user_for_system and not (turns and turns[-1]["role"] == "user")
    if system_messages and (lacks_final_user or not capabilities.has_system_role):
        turns = _merge_repeated_roles(_convert_to_user(system_messages, "system") + turns[:1]) + turns[1:]
        system_messages = []
    if capabilities.requires_alternation:
        turns = _merge_repeated_roles(turns)
    return system_messages + _add_required_turns(turns, capabilities), tools if capabilities.accepts_tools else None


def shorten_call_ids(messages: list[Message]) -> list[Message]:
    """Replace each call id that doesn't match `CALL_ID_PATTERN` with a hash of it."""

    def shorten_id(call_id: str) -> str:
        return (
            call_id if CALL_ID_PATTERN.fullmatch(call_id) else sha256(call_id.encode()).hexdigest()[:CALL_ID_CHARACTERS]
        )

    messages = [dict(message) for message in messages]
    for message in messages:
        if message["role"] == "tool":
            message["tool_call_id"] = shorten_id(message.get("tool_call_id", ""))
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": shorten_id(call["id"])} for call in message["tool_calls"]]
    return messages


def fill_tool_defaults(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give every function a description and parameters with properties."""
    filled_tools = []
    for tool in tools:
        function = tool["function"]
        parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
        filled_fields = {"description": function.get("description", ""), "parameters": parameters}
        filled_tools.append(tool | {"function": function | filled_fields})
    return filled_tools


def _loses_calls(message: Message, capabilities: TemplateCapabilities) -> bool:
    """Return whether the template would drop or reject the calls of `message`, or the content beside them."""
    num_calls = len(message.get("tool_calls", ()))
    if num_calls == 0:
        return False
    if not capabilities.renders_tool_calls or (num_calls > 1 and not capabilities.renders_parallel_calls):
        return True
    # A template that checks ids matches results with calls, so it needs the calls themselves.
    return bool(message["content"]) and not (
        capabilities.renders_content_with_calls or capabilities.requires_short_call_ids
    )


def _convert_calls_to_text(message: Message, call_format: CallFormat) -> Message:
    calls_text = call_format.format_calls([call["function"] for call in message["tool_calls"]])
    fields = {name: value for name, value in message.items() if name != "tool_calls"}
    return fields | {"content": "\n".join(filter(None, [message["content"], calls_text]))}


def _move_reasoning(
    message: Message, capabilities: TemplateCapabilities, reasoning_format: ReasoningFormat | None
) -> Message:
    """Put the reasoning in the field that the template reads, or else in the content if the template keeps it there."""
    reasoning = message.get("reasoning_content")
    if not reasoning or message["role"] != "assistant":
        return message
    if capabilities.reasoning_key:
        return message | {capabilities.reasoning_key: reasoning}
    if reasoning_format and capabilities.renders_inline_reasoning:
        return message | {"content": reasoning_format.format_reasoning(reasoning) + message["content"]}
    return message


def _add_tool_instruction(
    messages: list[Message], tools: list[dict[str, Any]], call_format: CallFormat
) -> list[Message]:
    """Append `call_format` and the definitions of `tools` to the system message."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    lines = [f"To call a function, write:\n{call_format.format_calls([_EXAMPLE_CALL])}"]
    if tools:
        lines += [
            "These functions are available:",
            *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        ]
    instruction = "\n".join(lines)
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instruction}".lstrip()}, *messages[1:]]


def _add_required_turns(turns: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    completed_turns = []
    previous_role = None
    for message in turns:
        role = message["role"]
        if (previous_role, role) == (None, "assistant") and not capabilities.accepts_assistant_first:
            completed_turns.append({"role": "user", "content": _PLACEHOLDER_TEXT})
        if (previous_role, role) == ("tool", "user") and not capabilities.accepts_user_after_result:
            completed_turns.append({"role": "assistant", "content": _PLACEHOLDER_TEXT})
        is_empty = role == "assistant" and not message["content"] and "tool_calls" not in message
        if is_empty and not capabilities.accepts_empty_assistant:
            completed_turns.append(message | {"content": _PLACEHOLDER_TEXT})
        else:
            completed_turns.append(message)
        previous_role = role
    return completed_turns


def _convert_to_user(messages: list[Message], role: str) -> list[Message]:
    return [{"role": "user", "content": each["content"]} if each["role"] == role else each for each in messages]


def _merge_repeated_roles(messages: list[Message]) -> list[Message]:
    """Join consecutive messages of one role with a blank line. Tool calls and tool results stay separate."""
    groups: list[list[Message]] = []
    for message in messages:
        previous = groups[-1][-1] if groups else {}
        if message["role"] == previous.get("role") != "tool" and "tool_calls" not in previous:
            groups[-1].append(message)
        else:
            groups.append([message])
    return [group[-1] | {"content": "\n\n".join(filter(None, [each["content"] for each in group]))} for group in groups]
