"""The parts that OpenAI's text and chat completion responses share: the envelope and the usage."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from server.api.app_state import AppState
from server.api.errors import APIError
from server.processing.output_processor import ChoiceDelta, ChoiceState
from server.processing.request_builder import GenerationRequest
from server.processing.schemas import OpenAIRequest


class OpenAIFormatter(ABC):
    """A `ResponseFormatter`. A subclass sets `request`, and implements `format_choice`."""

    request: GenerationRequest
    has_named_events = False

    def __init__(self, state: AppState, body: OpenAIRequest, id_prefix: str, object_type: str) -> None:
        self.model = state.model
        self._stream_options = body.stream_options
        self._returns_token_ids = body.return_token_ids
        response_id = f"{id_prefix}-{secrets.token_hex(12)}"
        self._envelope = {"id": response_id, "object": object_type, "created": int(time.time()), "model": state.name}

    @abstractmethod
    def format_choice(self, choice: ChoiceState, delta: ChoiceDelta) -> Iterator[dict[str, Any]]:
        """Yield `delta` as elements of the response's `choices`: exactly one, unless the response is streamed."""

    def build_events(self, choice: ChoiceState, delta: ChoiceDelta, choices: list[ChoiceState]) -> Iterator[Any]:
        for entry in self.format_choice(choice, delta):
            chunk = {**self._envelope, "choices": [entry]}
            if self._stream_options.include_usage:
                chunk["usage"] = self._build_usage(choices) if self._stream_options.continuous_usage_stats else None
            yield chunk

    def build_final_events(self, choices: list[ChoiceState]) -> Iterator[Any]:
        if self._stream_options.include_usage:
            yield {**self._envelope, "choices": [], "usage": self._build_usage(choices)}

    def build_error_events(self, error: APIError) -> Iterator[Any]:
        yield error.body

    def build_response(self, choices: list[ChoiceState]) -> dict[str, Any]:
        # Each choice is encoded immediately, since its dictionaries take several times the memory of its JSON.
        entries = [Raw(encode(entry)) for choice in choices for entry in self.format_choice(choice, choice.pop_delta())]
        return {**self._envelope, "choices": entries, "usage": self._build_usage(choices)}

    def _build_usage(self, choices: list[ChoiceState]) -> dict[str, Any]:
        first_samples = choices[:: self.request.num_samples]  # each prompt counts once
        num_prompt_tokens = sum(len(choice.request.prompt) for choice in first_samples)
        num_completion_tokens = sum(choice.num_completion_tokens for choice in choices)
        num_dropped_tokens = sum(
            self.model.cache_config.count_dropped_tokens(choice.finish.num_computed_tokens)
            for choice in first_samples
            if choice.finish_reason
        )
        details = {"cached_tokens": sum(choice.num_cached_tokens for choice in first_samples)}
        if num_dropped_tokens:
            details["dropped_tokens"] = num_dropped_tokens
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_completion_tokens,
            "total_tokens": num_prompt_tokens + num_completion_tokens,
            "prompt_tokens_details": details,
        }
