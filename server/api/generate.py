"""POST /generate, whose response also reports the request's cache usage and timing."""

from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response

from server.api.app_state import AppState
from server.api.errors import APIError
from server.api.json_body import JsonRoute, make_body_parameter
from server.api.response_stream import handle_generation
from server.processing.generate_output import GenerateOutput, build_generate_delta, build_generate_output
from server.processing.output_processor import ChoiceDelta, ChoiceState
from server.processing.request_builder import preprocess_generate_request
from server.processing.schemas import GenerateRequest

_EXAMPLE = {"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0, "logprobs": 0}

router = APIRouter(route_class=JsonRoute)


@router.post("/generate")
async def generate(request: Request, body: Annotated[GenerateRequest, make_body_parameter(_EXAMPLE)]) -> Response:
    """Continue a prompt or a chat. The response has the sequence's cache bytes, and the formula's."""
    return await handle_generation(request, body, lambda state: GenerateFormatter(state, body))


class GenerateFormatter:
    has_named_events = False

    def __init__(self, state: AppState, body: GenerateRequest) -> None:
        self._cache_config = state.model.cache_config
        self.request = preprocess_generate_request(state.model, body)

    def build_events(self, choice: ChoiceState, delta: ChoiceDelta, choices: list[ChoiceState]) -> Iterator[Any]:
        if delta.finish_reason:
            yield build_generate_output(self._cache_config, choice, delta)
        else:
            yield build_generate_delta(choice, delta)

    def build_final_events(self, choices: list[ChoiceState]) -> Iterator[Any]:
        yield from ()

    def build_error_events(self, error: APIError) -> Iterator[Any]:
        yield error.body

    def build_response(self, choices: list[ChoiceState]) -> GenerateOutput:
        return build_generate_output(self._cache_config, choices[0], choices[0].pop_delta())
