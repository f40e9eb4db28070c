"""Converts a request's prompt, chat and response format to token ids and a grammar, checked against the model."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import from_json

from server.processing.errors import RequestError, make_context_length_error
from server.processing.schemas import (
    ChatFields,
    Message,
    NamedSchema,
    RegexFormat,
    SamplingFields,
    SchemaFormat,
    StructuredOutputs,
    TextFormat,
    ToolFields,
)
from server.processing.served_model import ServedModel
from server.processing.text.structured_output import (
    build_choice_grammar,
    build_ebnf_grammar,
    build_json_grammar,
    build_regex_grammar,
    check_grammar,
)
from server.processing.text.tokenizer import Tokenizer

NUM_PROMPT_END_TOKENS = 32


def check_token_ids(model: ServedModel, token_ids: Collection[int], field: str) -> None:
    if not token_ids:
        return
    for token_id in (min(token_ids), max(token_ids)):
        if not 0 <= token_id < model.vocab_size:
            shown_id = token_id if abs(token_id) < 10**30 else "given"
            raise RequestError(f"{field}: the token id {shown_id} is not from 0 to {model.vocab_size - 1}", param=field)


def _check_text_length(model: ServedModel, text: str) -> None:
    """Reject a `text` that can't fit in the context, before seconds are spent on encoding it."""
    min_tokens = len(text) // model.require_tokenizer("text").max_token_characters
    if min_tokens > model.info.max_context:
        raise make_context_length_error(
            f"this model's maximum context length is {model.info.max_context} tokens, "
            f"and the prompt's {len(text)} characters are at least {min_tokens}"
        )


def preprocess_prompt(
    model: ServedModel, prompt: str | list[int], add_special_tokens: bool, field: str = "prompt"
) -> list[int]:
    """Return the validated token ids of `prompt`. Errors name `field`."""
    if isinstance(prompt, str):
        tokenizer = model.require_tokenizer(f"a text {field}")
        _check_text_length(model, prompt)
        prompt = tokenizer.encode(prompt, add_special_tokens)
    if not prompt:
        raise RequestError(f"{field} has no tokens", param=field)
    check_token_ids(model, prompt, field)
    return prompt


def preprocess_chat(model: ServedModel, chat: ChatFields) -> list[int]:
    """Return the validated token ids of `chat`."""
    token_ids = encode_chat(model, chat, partial(_check_text_length, model))
    return preprocess_prompt(model, token_ids, add_special_tokens=False, field="messages")


def encode_chat(
    model: ServedModel, chat: ChatFields, check_text: Callable[[str], None] = lambda text: None
) -> list[int]:
    """Return the token ids of `chat`, with its tools if it has any. `check_text` can reject the rendered text."""
    tokenizer = model.require_tokenizer("messages")
    tools = build_template_tools(chat)
    template = tokenizer.get_chat_template(tools)
    variables = chat.chat_template_kwargs
    if chat.reasoning_effort and variables.keys().isdisjoint(("enable_thinking", "thinking", "reasoning_effort")):
        variables = template.get_effort_variables(chat.reasoning_effort) | variables
    elif chat.reasoning_effort:
        variables = {"reasoning_effort": chat.reasoning_effort} | variables
    add_generation_prompt = chat.add_generation_prompt and not chat.continue_final_message
    token_ids = template.encode_chat(
        [_to_template_message(message) for message in chat.messages or ()],
        tools,
        variables,
        check_text,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=chat.continue_final_message,
    )
    tags = template.reasoning_format
    is_reasoning_disabled = chat.reasoning_effort == "none" and not variables.get("enable_thinking")
    if (
        tags
        and is_reasoning_disabled
        and add_generation_prompt
        and decode_prompt_end(tokenizer, token_ids).endswith(tags.start)
    ):
        # This template opens the reasoning whatever its variables say.
        token_ids += tokenizer.encode(tags.closing, add_special_tokens=False)
    return token_ids


def decode_prompt_end(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    """Return enough of a prompt's end to show a reasoning tag, without trailing whitespace."""
    return tokenizer.decode(token_ids[-NUM_PROMPT_END_TOKENS:]).rstrip()


def build_template_tools(chat: ChatFields) -> list[dict[str, Any]] | None:
    if not isinstance(chat, ToolFields) or chat.tool_choice == "none":
        return None
    return [tool.model_dump(exclude_none=True) for tool in chat.tools] or None


def parse_arguments(text: str) -> dict[str, Any]:
    """Return the object in a call's arguments, or as much of it as `text` has. Other text goes under "arguments"."""
    with suppress(ValueError):
        arguments = from_json(text.strip() or "{}", allow_inf_nan=False, allow_partial="trailing-strings")
        if isinstance(arguments, dict):
            return arguments
    return {"arguments": text}


def _to_template_message(message: Message) -> dict[str, Any]:
    """Templates expect a string as the content, and an object as a tool call's arguments."""
    fields = message.model_dump(exclude_none=True, include={"role", "name", "tool_call_id"})
    fields["content"] = message.text
    if message.role == "developer":
        fields["role"] = "system"
    if reasoning := message.reasoning_content or message.reasoning:
        fields["reasoning_content"] = reasoning
    for call in message.tool_calls:
        function = {"name": call.function.name, "arguments": parse_arguments(call.function.arguments)}
        fields.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return fields


def build_response_grammar(model: ServedModel, body: SamplingFields) -> str | None:
    """Return the grammar for `response_format` or `structured_outputs`, or None if the text is unconstrained."""
    match body.structured_outputs or body.response_format:
        case SchemaFormat(json_schema=NamedSchema(schema_=schema)) | StructuredOutputs(json_=dict(schema)):
            grammar = build_json_grammar(schema)
        case RegexFormat(regex=pattern) | StructuredOutputs(regex=str(pattern)):
            grammar = build_regex_grammar(pattern)
        case TextFormat(type="json_object") | StructuredOutputs(json_object=True):
            grammar = build_json_grammar({"type": "object"})
        case StructuredOutputs(choice=list(choices)):
            grammar = build_choice_grammar(choices)
        case StructuredOutputs(grammar=str(source)):
            grammar = build_ebnf_grammar(source)
        case _:
            return None
    field = "structured_outputs" if body.structured_outputs else "response_format"
    model.require_tokenizer(field)
    check_grammar(grammar, field)
    return grammar
