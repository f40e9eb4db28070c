"""What both APIs need to convert a request body to a `ChatRequest`."""

from typing import Any

from pydantic import BeforeValidator, Field, ValidationError

from server.processing.errors import convert_validation_errors
from server.processing.schemas import MAX_MESSAGES, ChatRequest, GenerationFields, NamedSchema, SchemaFormat

ChatMessages = list[dict[str, Any]]  # in the form of `ChatRequest.messages`

# An agent sends a tool's result again in every later turn, so rejecting an image there would end its session.
OMITTED_MEDIA_TEXT = "[omitted: this model takes only text]"

_NESTED_LIST_KEYS = ("content", "output", "summary", "tools")


def _check_num_elements(value: Any) -> Any:
    """Reject a list that is too long, with the lists nested in it, before each element is validated."""
    pending = [value]
    num_elements = 0
    while pending:
        elements = pending.pop()
        if isinstance(elements, list):
            num_elements += len(elements)
            if num_elements > MAX_MESSAGES:
                raise ValueError(f"with their parts, there are more than {MAX_MESSAGES:,} elements")
            pending += [each.get(key) for each in elements if isinstance(each, dict) for key in _NESTED_LIST_KEYS]
    return value


LIMIT_ELEMENTS = BeforeValidator(_check_num_elements)
BY_TYPE = Field(discriminator="type")


class AgentRequest(GenerationFields):
    """Both APIs also take the sampling and cache fields of the other routes."""

    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")


def build_chat_request(body: AgentRequest, fields: dict[str, Any]) -> ChatRequest:
    """Return the converted `fields` that are not None, with the shared fields that `body` sets."""
    shared_fields = {name: getattr(body, name) for name in body.model_fields_set & AgentRequest.model_fields.keys()}
    fields = shared_fields | {name: value for name, value in fields.items() if value is not None}
    try:
        return ChatRequest.model_validate(fields)
    except ValidationError as error:
        raise convert_validation_errors(error.errors(), fields) from None


def make_function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def make_schema_format(schema: dict[str, Any]) -> SchemaFormat:
    return SchemaFormat(type="json_schema", json_schema=NamedSchema(schema=schema))


def append_text(messages: ChatMessages, role: str, text: str) -> None:
    _get_turn(messages, role)["content"].append({"type": "text", "text": text})


def append_reasoning(messages: ChatMessages, text: str) -> None:
    turn = _get_turn(messages, "assistant")
    turn["reasoning_content"] = turn.get("reasoning_content", "") + text


def append_call(messages: ChatMessages, call_id: str, name: str, arguments: str) -> None:
    call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
    _get_turn(messages, "assistant").setdefault("tool_calls", []).append(call)


def append_tool_result(messages: ChatMessages, call_id: str, text: str) -> None:
    messages.append({"role": "tool", "tool_call_id": call_id, "content": text})


def _get_turn(messages: ChatMessages, role: str) -> dict[str, Any]:
    """Return the last message if it has `role`, and otherwise a new one. Consecutive parts of a role form one turn."""
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": []})
    return messages[-1]
