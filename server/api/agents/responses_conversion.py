"""Converts a request of OpenAI's Responses API to a `ChatRequest`."""

from collections.abc import Sequence
from typing import Any

from server.api.agents import conversion
from server.api.agents.conversion import ChatMessages
from server.api.agents.responses_schemas import (
    AllowedToolsChoice,
    FunctionCallItem,
    FunctionChoice,
    FunctionOutputItem,
    FunctionTool,
    InputItem,
    ItemMedia,
    ItemText,
    MessageItem,
    NamespaceTool,
    ReasoningItem,
    ResponsesRequest,
)
from server.processing.schemas import ChatRequest


def convert_responses_request(body: ResponsesRequest) -> ChatRequest:
    messages: ChatMessages = []
    if body.instructions:
        conversion.append_text(messages, "system", body.instructions)
    items = [MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    for item in items:
        _append_item(messages, item)
    fields = {
        "messages": messages,
        "max_tokens": body.max_output_tokens,
        "tools": _convert_tools(body),
        "tool_choice": _convert_tool_choice(body),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
    }
    return conversion.build_chat_request(body, fields)


def qualify_function_name(namespace: str | None, name: str) -> str:
    """Return the name that the model sees."""
    return f"{namespace}.{name}" if namespace else name


def _append_item(messages: ChatMessages, item: InputItem) -> None:
    match item:
        case MessageItem():
            role = "system" if item.role == "developer" else item.role
            conversion.append_text(messages, role, _join_texts(item.content))
        case ReasoningItem():
            conversion.append_reasoning(messages, _join_texts(item.content or item.summary))
        case FunctionCallItem():
            name = qualify_function_name(item.namespace, item.name)
            conversion.append_call(messages, item.call_id, name, item.arguments)
        case FunctionOutputItem():
            conversion.append_tool_result(messages, item.call_id, _join_texts(item.output))


def _join_texts(content: str | Sequence[ItemText | ItemMedia]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text if isinstance(part, ItemText) else conversion.OMITTED_MEDIA_TEXT for part in content)


def _convert_tools(body: ResponsesRequest) -> list[dict[str, Any]]:
    tools = []
    for tool in body.tools:
        if isinstance(tool, FunctionTool):
            tools.append(conversion.make_function_tool(tool.name, tool.description, tool.parameters, tool.strict))
        elif isinstance(tool, NamespaceTool):
            for index, function in enumerate(tool.tools):
                description = function.description
                if index == 0 and tool.description:  # templates have no namespaces, so its first function describes it
                    description = f"{tool.description}\n{description or ''}"
                name = qualify_function_name(tool.name, function.name)
                tools.append(conversion.make_function_tool(name, description, function.parameters, function.strict))
    return tools


def _convert_tool_choice(body: ResponsesRequest) -> str | dict[str, Any]:
    match body.tool_choice:
        case FunctionChoice(name=name):
            return {"type": "function", "function": {"name": name}}
        case AllowedToolsChoice(mode=mode, tools=tools):
            functions = [{"type": "function", "function": {"name": tool.name}} for tool in tools]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions}}
    return body.tool_choice
