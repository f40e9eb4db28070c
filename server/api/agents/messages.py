"""POST /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response

from server.api.agents.block_formatter import Block, BlockFormatter, Events
from server.api.agents.messages_conversion import convert_messages_request
from server.api.agents.messages_schemas import MessagesRequest
from server.api.app_state import AppState, get_app_state
from server.api.errors import MESSAGES_PATH, APIError
from server.api.json_body import JsonRoute, has_large_body, make_body_parameter
from server.api.response_stream import handle_generation
from server.processing.output_processor import ChoiceState
from server.processing.preprocessing import encode_chat, parse_arguments

_SIGNATURE = "unsigned"  # clients send a thinking block back only if it has a signature
_DELTA_FIELDS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_EXAMPLE = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 32}

Body = Annotated[MessagesRequest, make_body_parameter(_EXAMPLE)]

router = APIRouter(route_class=JsonRoute)


@router.post(MESSAGES_PATH)
async def create_message(request: Request, body: Body) -> Response:
    """Anthropic's Messages API."""
    return await handle_generation(request, body, lambda state: MessagesFormatter(state, body))


@router.post(MESSAGES_PATH + "/count_tokens")
async def count_tokens(request: Request, body: Body) -> dict[str, int]:
    """The prompt tokens of a request to /v1/messages."""
    state = get_app_state(request)
    state.check_model_name(body.model)
    token_ids = await state.run_in_executor_if_large(
        lambda: encode_chat(state.model, convert_messages_request(body)), has_large_body(request)
    )
    return {"input_tokens": len(token_ids)}


class MessagesFormatter(BlockFormatter):
    def __init__(self, state: AppState, body: MessagesRequest) -> None:
        super().__init__(state, convert_messages_request(body))
        self._max_tokens = body.max_tokens
        if body.max_tokens:  # in this API it is an upper bound, which need not fit the context
            self.request.body = self.request.body.model_copy(update={"max_tokens": None})
            self.request.default_max_tokens = body.max_tokens

    def format_response(self, choice: ChoiceState) -> dict[str, Any]:
        content = [_format_block(block) for block in self.blocks]
        return self._format_empty_message(choice) | {"content": content} | self._format_stop(choice)

    def format_stream_start(self, choice: ChoiceState) -> Events:
        yield {"type": "message_start", "message": self._format_empty_message(choice)}

    def format_block_start(self, block: Block) -> Events:
        content_block = _format_block(block)
        if block.kind == "reasoning":
            content_block["signature"] = ""
        yield {"type": "content_block_start", "index": block.index, "content_block": content_block}

    def format_block_delta(self, block: Block, text: str) -> Events:
        delta_type, key = _DELTA_FIELDS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": delta_type, key: text}}

    def format_block_end(self, block: Block) -> Events:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def format_stream_end(self, choice: ChoiceState) -> Events:
        yield {"type": "message_delta", "delta": self._format_stop(choice), "usage": self._format_usage(choice)}
        yield {"type": "message_stop"}

    def build_error_events(self, error: APIError) -> Events:
        yield error.build_anthropic_body()

    def _format_empty_message(self, choice: ChoiceState) -> dict[str, Any]:
        return {
            "id": f"msg_{self.id_suffix}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._format_usage(choice),
        }

    def _format_stop(self, choice: ChoiceState) -> dict[str, str | None]:
        stop_sequence = None
        if self.parser.finish_reason == "tool_calls":
            reason = "tool_use"
        elif self.parser.finish_reason == "length":
            has_reached_limit = choice.num_completion_tokens == self._max_tokens
            reason = "max_tokens" if has_reached_limit else "model_context_window_exceeded"
        else:
            stop_sequence = choice.matched_stop_string
            reason = "stop_sequence" if stop_sequence else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _format_usage(self, choice: ChoiceState) -> dict[str, Any]:
        """The three input counts add up to the prompt."""
        return {
            "input_tokens": len(choice.request.prompt) - choice.num_cached_tokens,
            "cache_read_input_tokens": choice.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": choice.num_completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.parser.num_reasoning_tokens},
        }


def _format_block(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.function_name, "input": parse_arguments(block.text)}
