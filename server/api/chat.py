"""POST /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response

from server.api.app_state import AppState
from server.api.json_body import JsonRoute, make_body_parameter
from server.api.openai_format import OpenAIFormatter
from server.api.response_stream import handle_generation
from server.engine.messages import TokenLogprobs
from server.processing.chat_parser import ChatParser
from server.processing.chat_request import preprocess_chat_request
from server.processing.output_processor import ChoiceDelta, ChoiceState
from server.processing.schemas import ChatRequest
from server.processing.text.output_events import CallArguments, CallStart, ContentText, OutputEvent, ReasoningText

_EXAMPLE = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_completion_tokens": 32}

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(
    request: Request, body: Annotated[ChatRequest, make_body_parameter(_EXAMPLE)]
) -> Response:
    """OpenAI's chat completions, with the checkpoint's chat template."""
    return await handle_generation(request, body, lambda state: ChatFormatter(state, body))


class ChatFormatter(OpenAIFormatter):
    def __init__(self, state: AppState, body: ChatRequest) -> None:
        super().__init__(state, body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        self._is_stream = body.stream
        self._tokenizer = self.model.require_tokenizer("messages")
        self._chat = preprocess_chat_request(self.model, body)
        self.request = self._chat.request
        self._parsers: dict[int, ChatParser] = {}  # by choice index
        self._num_calls: defaultdict[int, int] = defaultdict(int)  # by choice index
        self._has_pending_prompt_ids = body.return_token_ids

    def build_events(self, choice: ChoiceState, delta: ChoiceDelta, choices: list[ChoiceState]) -> Iterator[Any]:
        return map(self._add_prompt_ids, super().build_events(choice, delta, choices))

    def build_response(self, choices: list[ChoiceState]) -> dict[str, Any]:
        return self._add_prompt_ids(super().build_response(choices))

    def format_choice(self, choice: ChoiceState, delta: ChoiceDelta) -> Iterator[dict[str, Any]]:
        if choice.index not in self._parsers:
            self._parsers[choice.index] = self._chat.create_parser()
            if self._is_stream:
                role_delta = {"role": "assistant", "content": ""}
                yield {"index": choice.index, "delta": role_delta, "logprobs": None, "finish_reason": None}

        parser = self._parsers[choice.index]
        message = self._format_message(choice.index, parser.parse_delta(delta))
        entry: dict[str, Any] = {"index": choice.index}
        if self._is_stream:
            entry["delta"] = message
        else:
            entry["message"] = {"role": "assistant", **message, "refusal": None}
        entry["logprobs"] = None
        if self.request.logprobs is not None:
            entry["logprobs"] = {"content": [self._format_logprobs(each) for each in delta.logprobs], "refusal": None}
        entry["finish_reason"] = parser.finish_reason
        if self._returns_token_ids:
            entry["token_ids"] = delta.token_ids
        yield entry

    def _add_prompt_ids(self, response: dict[str, Any]) -> dict[str, Any]:
        """Only a stream's first chunk has the prompt's ids."""
        if self._has_pending_prompt_ids:
            self._has_pending_prompt_ids = False
            response["prompt_token_ids"] = self.request.prompts[0]
        return response

    def _build_usage(self, choices: list[ChoiceState]) -> dict[str, Any]:
        num_reasoning_tokens = sum(parser.num_reasoning_tokens for parser in self._parsers.values())
        return super()._build_usage(choices) | {"completion_tokens_details": {"reasoning_tokens": num_reasoning_tokens}}

    def _format_message(self, choice_index: int, events: list[OutputEvent]) -> dict[str, Any]:
        """Return the fields of a whole message, or of a chunk's delta."""
        message: dict[str, Any] = {}
        contents = []
        calls: list[dict[str, Any]] = []
        for event in events:
            match event:
                case ContentText(text):
                    contents.append(text)
                case ReasoningText(text):
                    message["reasoning"] = text
                    message["reasoning_content"] = text
                case CallStart(id=call_id, name=name):
                    self._num_calls[choice_index] += 1
                    calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}})
                case CallArguments(text):
                    calls = calls or [{"function": {}}]  # the call started in an earlier chunk
                    calls[-1]["function"]["arguments"] = text
        if calls and self._is_stream:
            first_index = self._num_calls[choice_index] - len(calls)
            calls = [{"index": index, **call} for index, call in enumerate(calls, first_index)]
        if calls:
            message["tool_calls"] = calls
        has_null_content = calls or (self._is_stream and message)
        return {"content": "".join(contents) or (None if has_null_content else ""), **message}

    def _format_logprobs(self, entry: TokenLogprobs) -> dict[str, Any]:
        top_logprobs = [self._format_token(token_id, logprob) for token_id, logprob in entry.top]
        return self._format_token(entry.id, entry.logprob) | {"top_logprobs": top_logprobs}

    def _format_token(self, token_id: int, logprob: float) -> dict[str, Any]:
        token_bytes = self._tokenizer.get_token_bytes(token_id)
        return {"token": self.model.format_token(token_id), "logprob": logprob, "bytes": list(token_bytes)}
