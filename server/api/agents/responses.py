"""POST /v1/responses."""

import itertools
import time
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response

from server.api.agents.block_formatter import Block, BlockFormatter, Events
from server.api.agents.responses_conversion import convert_responses_request, qualify_function_name
from server.api.agents.responses_schemas import NamespaceTool, ResponsesRequest
from server.api.app_state import AppState
from server.api.errors import RESPONSES_PATH, APIError
from server.api.json_body import JsonRoute, make_body_parameter
from server.api.response_stream import handle_generation
from server.processing.output_processor import ChoiceState

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_PREFIXES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED_FIELDS = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
_ECHOED_FIELDS |= {"reasoning", "text", "metadata"}
_EXAMPLE = {"input": "What is the capital of France?", "max_output_tokens": 32}

router = APIRouter(route_class=JsonRoute)


@router.post(RESPONSES_PATH)
async def create_response(
    request: Request, body: Annotated[ResponsesRequest, make_body_parameter(_EXAMPLE)]
) -> Response:
    """OpenAI's Responses API, without stored state."""
    return await handle_generation(request, body, lambda state: ResponsesFormatter(state, body))


class ResponsesFormatter(BlockFormatter):
    def __init__(self, state: AppState, body: ResponsesRequest) -> None:
        super().__init__(state, convert_responses_request(body))
        self._sequence_numbers = itertools.count()
        self._namespaced_functions = {
            qualify_function_name(tool.name, function.name): {"namespace": tool.name, "name": function.name}
            for tool in body.tools
            if isinstance(tool, NamespaceTool)
            for function in tool.tools
        }
        self._initial_response = {
            "id": f"resp_{self.id_suffix}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **body.model_dump(include=_ECHOED_FIELDS, by_alias=True),
        }

    def format_response(self, choice: ChoiceState) -> dict[str, Any]:
        num_prompt_tokens = len(choice.request.prompt)
        response = self._initial_response | {
            "status": "completed",
            "output": [self._format_finished_item(block) for block in self.blocks],
            "usage": {
                "input_tokens": num_prompt_tokens,
                "input_tokens_details": {"cached_tokens": choice.num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": choice.num_completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.parser.num_reasoning_tokens},
                "total_tokens": num_prompt_tokens + choice.num_completion_tokens,
            },
        }
        if self.parser.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def format_stream_start(self, choice: ChoiceState) -> Events:
        yield self._make_event("created", response=self._initial_response)
        yield self._make_event("in_progress", response=self._initial_response)

    def format_block_start(self, block: Block) -> Events:
        item = self._format_item(block, "in_progress", parts=[])
        yield self._make_event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._make_block_event("content_part.added", block, part=_format_part(block))

    def format_block_delta(self, block: Block, text: str) -> Events:
        yield self._make_text_event("delta", block, delta=text)

    def format_block_end(self, block: Block) -> Events:
        if block.kind == "call":
            yield self._make_text_event("done", block, arguments=block.text, **self._format_function_name(block))
        else:
            yield self._make_text_event("done", block, text=block.text)
            yield self._make_block_event("content_part.done", block, part=_format_part(block))
        yield self._make_event("output_item.done", output_index=block.index, item=self._format_finished_item(block))

    def format_stream_end(self, choice: ChoiceState) -> Events:
        response = self.format_response(choice)
        yield self._make_event(response["status"], response=response)

    def build_error_events(self, error: APIError) -> Events:
        yield error.build_responses_event(next(self._sequence_numbers))
        code = "server_error" if error.status_code >= 500 else "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": error.detail}}
        yield self._make_event("failed", response=self._initial_response | failure)

    def _make_event(self, name: str, /, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}

    def _make_block_event(self, name: str, block: Block, /, **fields: Any) -> dict[str, Any]:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._make_event(name, item_id=self._get_item_id(block), output_index=block.index, **fields)

    def _make_text_event(self, suffix: str, block: Block, /, **fields: Any) -> dict[str, Any]:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._make_block_event(f"{_EVENT_PREFIXES[block.kind]}.{suffix}", block, **fields)

    def _get_item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id_suffix}{block.index}"

    def _format_function_name(self, block: Block) -> dict[str, str]:
        return self._namespaced_functions.get(block.function_name, {"name": block.function_name})

    def _format_finished_item(self, block: Block) -> dict[str, Any]:
        is_truncated = self.parser.finish_reason == "length" and block is self.blocks[-1]
        return self._format_item(block, "incomplete" if is_truncated else "completed", parts=[_format_part(block)])

    def _format_item(self, block: Block, status: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
        """A call has no `parts`."""
        item = {"id": self._get_item_id(block), "status": status}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": parts}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": parts}
        name = self._format_function_name(block)
        return {**item, "type": "function_call", "call_id": block.call_id, **name, "arguments": block.text}


def _format_part(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
