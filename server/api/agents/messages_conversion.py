"""Converts a request of Anthropic's Messages API to a `ChatRequest`."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from server.api.agents import conversion
from server.api.agents.conversion import ChatMessages
from server.api.agents.messages_schemas import (
    Cacheable,
    ClientTool,
    MessagesRequest,
    TextBlock,
    ThinkingBlock,
    ToolByDefinition,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from server.processing.retention import parse_retention_seconds
from server.processing.schemas import ChatRequest
from server.processing.text.reasoning import ReasoningEffort

# Claude Code starts `system` with this line for Anthropic's billing. Its value varies, which would prevent prefix hits.
_BILLING_PREFIX = "x-anthropic-billing-header:"


def convert_messages_request(body: MessagesRequest) -> ChatRequest:
    messages: ChatMessages = []
    for system_block in _to_blocks(body.system):
        if isinstance(system_block, TextBlock) and not system_block.text.startswith(_BILLING_PREFIX):
            conversion.append_text(messages, "system", system_block.text)
    for message in body.messages:
        for block in _to_blocks(message.content):
            _append_block(messages, message.role, block)
    is_prefill = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    fields = {
        "messages": messages,
        "continue_final_message": is_prefill,
        "stop": body.stop_sequences,
        "tools": [
            conversion.make_function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in _list_tools(body)
        ],
        "tool_choice": _convert_tool_choice(body),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "reasoning_effort": _get_reasoning_effort(body),
        "prompt_cache_retention": _get_retention(body),
    }
    return conversion.build_chat_request(body, fields)


def _to_blocks(content: str | Sequence[Cacheable]) -> Sequence[Cacheable]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content


def _iter_message_blocks(body: MessagesRequest) -> Iterator[Cacheable]:
    for message in body.messages:
        for block in _to_blocks(message.content):
            yield block
            if isinstance(block, ToolResultBlock):
                yield from _to_blocks(block.content)


def _append_block(messages: ChatMessages, role: str, block: Cacheable) -> None:
    match block:
        case TextBlock():
            conversion.append_text(messages, role, block.text)
        case ThinkingBlock():
            conversion.append_reasoning(messages, block.thinking)
        case ToolUseBlock():
            conversion.append_call(messages, block.id, block.name, to_json(block.input).decode())
        case ToolResultBlock():
            text = "\n".join(map(_get_result_text, _to_blocks(block.content)))
            conversion.append_tool_result(messages, block.tool_use_id, f"Error: {text}" if block.is_error else text)


def _get_result_text(block: Cacheable) -> str:
    match block:
        case TextBlock():
            return block.text
        case ToolReferenceBlock():
            return block.tool_name
    return conversion.OMITTED_MEDIA_TEXT


def _list_tools(body: MessagesRequest) -> list[ClientTool]:
    """Return the tools that are available after the additions and removals in the system messages."""
    tools = {tool.name: tool for tool in body.tools}
    removed_names: set[str] = set()
    for block in _iter_message_blocks(body):
        if not isinstance(block, ToolChangeBlock):
            continue
        if isinstance(block.tool, ToolByDefinition):
            name = block.tool.definition.name
            tools[name] = block.tool.definition
        else:
            name = block.tool.name
        if block.type == "tool_removal":
            removed_names.add(name)
        else:
            removed_names.discard(name)
    return [tool for name, tool in tools.items() if name not in removed_names]


def _convert_tool_choice(body: MessagesRequest) -> str | dict[str, Any]:
    choice = body.tool_choice
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type


def _get_reasoning_effort(body: MessagesRequest) -> ReasoningEffort:
    """In this API, a model reasons only on request."""
    if body.thinking is None or body.thinking.type == "disabled":
        return "none"
    return body.output_config.effort or "medium"


def _get_retention(body: MessagesRequest) -> str | None:
    """Return the longest `ttl` of any `cache_control`, unless `prompt_cache_retention` is given."""
    if "prompt_cache_retention" in body.model_fields_set:
        return None
    parts: list[Cacheable | MessagesRequest] = [
        body,
        *body.tools,
        *_to_blocks(body.system),
        *_iter_message_blocks(body),
    ]
    durations = {part.cache_control.ttl for part in parts if part.cache_control}
    return max(durations, key=parse_retention_seconds, default=None)
