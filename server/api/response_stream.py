"""Runs the requests of every generation route, and sends each response whole or as server-sent events."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from server.api.app_state import AppState, get_app_state
from server.api.errors import APIError
from server.api.json_body import has_large_body
from server.api.sse import encode_events
from server.engine.messages import RequestGroup, RequestOutput
from server.processing.output_processor import ChoiceDelta, ChoiceState, create_choices
from server.processing.request_builder import GenerationRequest, build_request_group
from server.processing.schemas import GenerationFields

MAX_INLINE_LOGPROBS = 256  # more than this are formatted in a thread
MAX_EXTRA_PREPROCESSING = 64  # requests beyond --max-queue that may wait to be tokenized
STREAM_SEND_TIMEOUT_SECONDS = 10  # counted from when the socket's buffers are full
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ResponseFormatter(Protocol):
    """The route-specific part of one request. Its methods return values that msgspec can encode as JSON."""

    request: GenerationRequest
    has_named_events: bool  # whether each event has an `event:` line, in which case no `[DONE]` ends the stream

    def build_events(self, choice: ChoiceState, delta: ChoiceDelta, choices: list[ChoiceState]) -> Iterator[Any]:
        """Yield the stream's events for a `delta` of `choice`, which is one of the request's `choices`."""

    def build_final_events(self, choices: list[ChoiceState]) -> Iterator[Any]:
        """Yield the events that follow the last delta of a successful stream."""

    def build_error_events(self, error: APIError) -> Iterator[Any]:
        """Yield the events that end a stream which has failed."""

    def build_response(self, choices: list[ChoiceState]) -> Any:
        """Return the body of a response that is not streamed."""


async def handle_generation(
    request: Request, body: GenerationFields, create_formatter: Callable[[AppState], ResponseFormatter]
) -> Response:
    """Validate and preprocess a request. `create_formatter` tokenizes it, and may be called in a thread."""
    state = get_app_state(request)
    state.check_model_name(body.model)
    if state.engine.failure:
        raise APIError(503, state.engine.failure)
    max_queue = state.options.max_queue
    if state.engine.stats.num_waiting >= max_queue or state.num_preprocessing >= max_queue + MAX_EXTRA_PREPROCESSING:
        raise _reject_for_full_queue(state)

    def prepare_request() -> tuple[ResponseFormatter, RequestGroup]:
        formatter = create_formatter(state)
        return formatter, build_request_group(state.model, formatter.request, request.scope.get("tenant", b""))

    has_grammar = bool(body.response_format or body.structured_outputs or getattr(body, "tools", None))
    state.num_preprocessing += 1
    try:
        formatter, group = await state.run_in_executor_if_large(prepare_request, has_grammar or has_large_body(request))
    finally:
        state.num_preprocessing -= 1
    return GenerationResponse(state, formatter, group, request.scope["arrival_time"])


def _reject_for_full_queue(state: AppState) -> APIError:
    state.metrics.rejected.inc()
    return APIError(429, f"the queue is full (--max-queue {state.options.max_queue}); try again shortly")


class GenerationResponse(Response):
    """Submits a request's choices to the engine, and aborts them if the client disconnects or stops reading."""

    def __init__(self, state: AppState, formatter: ResponseFormatter, group: RequestGroup, arrival_time: float) -> None:
        self.background = None
        self._state = state
        self._formatter = formatter
        self._group = group
        self._is_stream = formatter.request.body.stream
        self.num_samples = group.num_samples
        self.choices = create_choices(state.model, formatter.request, group, arrival_time, state.metrics)
        self._unfinished_choices = {choice.request.id: choice for choice in self.choices}
        self._pending_choices: dict[int, ChoiceState] = {}  # those with a delta to stream, by request id
        self._wake_event = asyncio.Event()
        self._send_start_time: float | None = None  # set while a send is in progress
        self.error: APIError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["generation"] = self  # for the request log
        state = self._state
        disconnect_task = asyncio.create_task(self._watch_disconnect(receive))
        try:
            if not await state.engine.submit(self._group, self._on_engine_output, state.options.max_queue):
                self._abort_request(_reject_for_full_queue(state))
            if self._is_stream and self._formatter.request.grammar:
                await self._wake_event.wait()  # only the engine can check the grammar against the vocabulary
            if self._is_stream and not self.error:
                await self._send_stream(send)
            else:
                response = await self._wait_for_response()
                await response(scope, receive, send)
        finally:
            disconnect_task.cancel()
            if self._unfinished_choices:
                self._abort_request(APIError(503, "the request was canceled"))
            state.metrics.observe_request(self.choices)

    async def _watch_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if self._unfinished_choices:
            self._abort_request(APIError(499, "the client has disconnected"))

    def _abort_request(self, error: APIError) -> None:
        if self.error is None:
            self.error = error
            for request_id in self._unfinished_choices:
                self._state.engine.abort(request_id)
            self._wake_event.set()

    def _on_engine_output(self, output: RequestOutput) -> None:
        engine = self._state.engine
        choice = self._unfinished_choices[output.id]
        choice.add_output(output)
        if output.finish:
            del self._unfinished_choices[output.id]
            if choice.finish_reason == "error":
                status = 500 if output.finish.is_model_fault else 400
                self._abort_request(APIError(503 if engine.failure else status, output.finish.error or ""))
        elif choice.has_matched_stop_string:
            engine.abort(output.id)
        if self._send_start_time and time.monotonic() - self._send_start_time > STREAM_SEND_TIMEOUT_SECONDS:
            self._abort_request(APIError(408, f"the stream went unread for {STREAM_SEND_TIMEOUT_SECONDS} seconds"))
        if self._is_stream:
            if choice.has_delta:
                self._pending_choices[output.id] = choice
            self._wake_event.set()
        elif not self._unfinished_choices:
            self._wake_event.set()

    async def _wait_for_response(self) -> Response:
        while self._unfinished_choices and not self.error:
            await self._wake_event.wait()
            self._wake_event.clear()
        if self.error:
            return self.error.to_response()
        is_large = sum(choice.num_pending_logprobs for choice in self.choices) > MAX_INLINE_LOGPROBS
        content = await self._state.run_in_executor_if_large(
            lambda: encode(self._formatter.build_response(self.choices)), is_large
        )
        return Response(content, media_type="application/json")

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        has_more = True
        while has_more:
            await self._wake_event.wait()
            self._wake_event.clear()
            choices = self._pending_choices.values()
            self._pending_choices = {}
            is_large = sum(choice.num_pending_logprobs for choice in choices) > MAX_INLINE_LOGPROBS
            deltas = [(each, each.pop_delta()) for each in choices if each.finish_reason not in ("abort", "error")]
            has_more = bool(self._unfinished_choices) and not self.error
            if deltas or not has_more:
                encode_deltas = partial(self._encode_events, deltas, has_more)
                content = await self._state.run_in_executor_if_large(encode_deltas, is_large)
                self._send_start_time = time.monotonic()
                await send({"type": "http.response.body", "body": content, "more_body": has_more})
                self._send_start_time = None

    def _encode_events(self, deltas: list[tuple[ChoiceState, ChoiceDelta]], has_more: bool) -> bytes:
        events: list[Any] = []
        for choice, delta in deltas:
            events += self._formatter.build_events(choice, delta, self.choices)
        if not has_more and self.error:
            events += self._formatter.build_error_events(self.error)
        elif not has_more:
            events += self._formatter.build_final_events(self.choices)
        return encode_events(events, has_names=self._formatter.has_named_events, is_last=not has_more)
