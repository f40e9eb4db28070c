"""Sends streamed requests to an OpenAI-compatible server, and records the arrival time of each event."""

import json
import ssl
import time
from array import array
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import certifi
import msgspec
from yarl import URL

from cache.common.errors import UserError

PROBE_TIMEOUT_SECONDS = 10.0  # for a connection attempt, and for a whole GET request
MAX_MESSAGE_LENGTH = 300
CONNECTION_ERRORS = (aiohttp.ClientError, TimeoutError)


@dataclass(slots=True, kw_only=True)
class RequestRecord:
    """The timing and the outcome of one request. Times are values of `time.perf_counter`."""

    arrival_time: float  # as scheduled; every latency is measured from here
    conversation_index: int = 0
    turn_index: int = 0
    send_time: float = 0.0
    event_times: array = field(default_factory=lambda: array("d"))  # of the events that carry tokens
    end_time: float = 0.0
    num_prompt_tokens: int = 0
    num_cached_tokens: int | None = None
    num_output_tokens: int = 0
    error: str | None = None
    has_connection_error: bool = False


@dataclass(frozen=True, kw_only=True)
class HttpResponse:
    status: int
    reason: str
    text: str


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_tokens(self) -> bool:
        """A chat's first event has only the role. A completion's `text` is empty if the server has no tokenizer."""
        return self.delta is None or any(msgspec.structs.astuple(self.delta)) or bool(self.finish_reason)


class _PromptTokensDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptTokensDetails | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class Client:
    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600) -> None:
        self._base_url = _parse_base_url(url)
        self.url = str(self._base_url.with_user(None).with_query(None)).rstrip("/")  # has no credentials
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise UserError("--api-key must be printable ASCII, with no space around it")
        self._headers = {"Accept-Encoding": "identity"}
        # Credentials in the URL use the Authorization header too.
        if api_key and not (self._base_url.user or self._base_url.password):
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._post_timeout = aiohttp.ClientTimeout(sock_connect=min(timeout, PROBE_TIMEOUT_SECONDS), sock_read=timeout)
        self._ssl_context = ssl.create_default_context()
        self._ssl_context.load_verify_locations(certifi.where())

    @asynccontextmanager
    async def request(self, path: str, body: dict[str, Any] | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST `body`, or GET without one. Each request opens a connection, because llama.cpp drops reused ones."""
        url = self._base_url.with_path(self._base_url.raw_path.rstrip("/") + path, encoded=True, keep_query=True)
        method = "POST" if body else "GET"
        timeout = self._post_timeout if body else aiohttp.ClientTimeout(total=PROBE_TIMEOUT_SECONDS)
        async with (
            aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session,
            session.request(method, url, json=body, ssl=self._ssl_context, allow_redirects=False) as response,
        ):
            yield response

    async def get(self, path: str) -> HttpResponse:
        """Raises `UserError` if the server is unreachable."""
        try:
            async with self.request(path) as response:
                return await _read_response(response)
        except CONNECTION_ERRORS as error:
            raise UserError(f"can't reach {self.url}: {_format_connection_error(error)}") from None

    async def describe_model(self, model: str | None) -> dict[str, Any]:
        """Return the entry of /v1/models for `model`, or the first entry if `model` is None."""
        response = await self.get("/v1/models")
        if response.status in (401, 403):
            raise UserError(f"{self.url} needs a valid --api-key ({_format_http_error(response)})")
        try:
            entries = {str(entry["id"]): entry for entry in json.loads(response.text)["data"]}
            return entries.get(model, {"id": model}) if model else next(iter(entries.values()))
        except (ValueError, LookupError, TypeError, StopIteration):
            if model:
                return {"id": model}
            cause = _format_http_error(response)
            raise UserError(f"{self.url}/v1/models lists no model ({cause}); name one with --model") from None

    async def stream_completion(self, body: dict[str, Any], record: RequestRecord) -> str:
        """Fill in `record`, and return the completion's text. A failure sets `record.error` and is not raised."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        stream_fields = {"stream": True, "stream_options": {"include_usage": True}}
        text = ""
        record.send_time = time.perf_counter()
        try:
            async with self.request(path, body | stream_fields) as response:
                text = await _read_completion(response, record)
        except UserError as error:
            record.error = str(error)
        except msgspec.DecodeError as error:
            record.error = f"an event is malformed: {_format_one_line(error)}"
        except CONNECTION_ERRORS as error:
            record.error = _format_connection_error(error)
            record.has_connection_error = True
        record.end_time = time.perf_counter()
        return text


async def iter_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yield the data of each server-sent event. Unlike aiohttp's line reader, this has no limit on the length."""
    if response.status != 200:
        raise UserError(_format_http_error(await _read_response(response)))
    partial_line = b""
    async for chunk in response.content.iter_any():
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) not in (b"", b"[DONE]"):
                yield data


async def _read_response(response: aiohttp.ClientResponse) -> HttpResponse:
    text = await response.text(errors="replace")
    return HttpResponse(status=response.status, reason=response.reason or "", text=text)


async def _read_completion(response: aiohttp.ClientResponse, record: RequestRecord) -> str:
    text_deltas = []
    usage = None
    is_finished = False
    async for data in iter_events(response):
        now = time.perf_counter()
        event = _decode_event(data)
        if event.error:
            raise UserError(f"the stream reported an error: {_extract_error_message(event.error)}")
        usage = event.usage or usage
        for choice in event.choices or ():
            if choice.has_tokens and not is_finished:
                record.event_times.append(now)
            text_deltas.append((choice.delta.content if choice.delta else choice.text) or "")
            if choice.finish_reason:
                is_finished = True
    if not is_finished:
        raise UserError("the stream ended before a finish_reason" if record.event_times else "the stream has no events")
    if usage is None:
        raise UserError("the stream has no usage, so its tokens can't be counted")
    record.num_prompt_tokens = usage.prompt_tokens
    record.num_output_tokens = usage.completion_tokens
    if usage.prompt_tokens_details:
        record.num_cached_tokens = usage.prompt_tokens_details.cached_tokens
    return "".join(text_deltas)


def _parse_base_url(url: str) -> URL:
    try:
        parsed = URL(url if "://" in url else f"http://{url}")
        if parsed.scheme not in ("http", "https") or not parsed.host or parsed.explicit_port == 0:
            raise ValueError(url)
    except ValueError:
        raise UserError(f"{url!r} is not a server's address, such as http://127.0.0.1:8000") from None
    path = parsed.raw_path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return parsed.with_path(path, encoded=True, keep_query=True)


def _format_connection_error(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no response before the timeout"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"no connection ({_format_one_line(error.os_error)})"
    # The text of a ClientResponseError includes the URL, which may contain credentials.
    cause = error.message if isinstance(error, aiohttp.ClientResponseError) else error
    return f"the connection broke ({_format_one_line(cause) or type(error).__name__})"


def _format_http_error(response: HttpResponse) -> str:
    try:
        return f"HTTP {response.status}: {_extract_error_message(json.loads(response.text))}"
    except ValueError:
        return f"HTTP {response.status}: {_format_one_line(response.text or response.reason)}"


def _extract_error_message(error: Any) -> str:
    for key in ("error", "message", "detail"):
        if isinstance(error, dict) and key in error:
            error = error[key]
    return _format_one_line(error)


def _format_one_line(text: object) -> str:
    """Truncate `text` and remove its control characters, so that a server's message is safe to print."""
    printable = (character if character.isprintable() else " " for character in str(text)[:MAX_MESSAGE_LENGTH])
    return " ".join("".join(printable).split())
