"""Reads a trace from a JSON Lines or CSV file: Mooncake's, Azure's, BurstGPT's or the user's own."""

import re
from collections.abc import Iterator
from datetime import datetime
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from cache.common.errors import UserError
from cache.common.math import ceil_div
from server.tools.input_files import Table, iter_json_values, read_text
from server.tools.traces import fields
from server.tools.traces.tokens import estimate_token_ids
from server.tools.traces.trace import MAX_DURATION_SECONDS, Trace, TraceRequest

TimeUnit = Literal["auto", "s", "ms"]

MAX_REQUESTS = 2_000_000
HASH_BLOCK_TOKENS = 512  # Mooncake's
#: A Unix time since 2001 is at least the first value, when its unit is the second value in seconds.
UNIX_TIME_UNITS = ((1e18, 1e-9), (1e15, 1e-6), (1e12, 1e-3), (1e9, 1.0))

_JSON_START = re.compile(r"\s*(\{|\[\s*[{\]])")
_REQUIRED_FIELDS = "timestamp, input_length (or prompt) and output_length"


def read_trace(path: Path, max_requests: int | None = None, time_unit: TimeUnit = "auto") -> Trace:
    """Read the first `max_requests` requests of the file, or all, and sort them by their arrival."""
    text = read_text(path)
    parser = _RowParser(time_unit)
    requests: list[TraceRequest] = []
    num_skipped_rows = 0
    try:
        for line_number, row in parser.iter_rows(text):
            try:
                request = parser.parse_row(row)
            except UserError as error:
                raise UserError(f"line {line_number}: {error}") from None
            if not (request.num_prompt_tokens and request.num_output_tokens):
                num_skipped_rows += 1
                continue
            if len(requests) == MAX_REQUESTS:
                raise UserError(f"a trace has at most {MAX_REQUESTS:,} requests; take the first ones with --requests")
            requests.append(request)
            if len(requests) == max_requests:
                break
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if not requests:
        raise UserError(f"{path} contains no requests with a prompt and an output")
    requests.sort(key=attrgetter("arrival_seconds"))
    if start_seconds := requests[0].arrival_seconds:
        requests = [request._replace(arrival_seconds=request.arrival_seconds - start_seconds) for request in requests]
    _split_sessions(requests)
    return Trace(name=path.name, requests=requests, num_skipped_rows=num_skipped_rows)


class _RowParser:
    """The first row sets the origin and the unit of the timestamps."""

    def __init__(self, time_unit: TimeUnit) -> None:
        self._time_unit = time_unit
        self._has_decimal_comma = False
        self._origin: float | datetime | None = None
        self._unit_seconds = 1.0

    def iter_rows(self, text: str) -> Iterator[tuple[int, Any]]:
        """The content decides between JSON and CSV, whatever the file's suffix is."""
        if _JSON_START.match(text) or not text.strip():
            yield from iter_json_values(text, is_record=lambda _: False)
            return
        table = Table(
            text,
            is_header=lambda names: not fields.list_missing_fields(fields.match_fields(tuple(names))),
            missing_header_message=f"no header names the columns {_REQUIRED_FIELDS}",
        )
        self._has_decimal_comma = table.delimiter == ";"
        columns = [(name, table.find_column(name)) for name in fields.match_fields(tuple(table.names)).values()]
        for line_number, cells in table.iter_rows():
            yield line_number, {name: cells[index] for name, index in columns}

    def parse_row(self, row: Any) -> TraceRequest:
        if not isinstance(row, dict):
            raise UserError(f"a row must be an object with {_REQUIRED_FIELDS}")
        columns = fields.match_fields(tuple(name for name, value in row.items() if value not in (None, "")))
        if missing_fields := fields.list_missing_fields(columns):
            raise UserError(f"there is no value for {' or '.join(missing_fields)}")
        arrival_seconds = self._parse_arrival(row, columns)
        num_output_tokens = self._parse_length(row, columns["output_length"])
        if "prompt" in columns and "hash_ids" not in columns:
            prompt = fields.parse_prompt(row[columns["prompt"]])
            return TraceRequest(arrival_seconds, len(estimate_token_ids(prompt)), num_output_tokens, prompt=prompt)
        if "input_length" not in columns:
            raise UserError("hash_ids needs input_length")
        num_prompt_tokens = self._parse_length(row, columns["input_length"])
        span_ids, span_ends = self._parse_spans(row, columns, num_prompt_tokens)
        return TraceRequest(arrival_seconds, num_prompt_tokens, num_output_tokens, span_ids, span_ends)

    def _parse_arrival(self, row: dict[str, Any], columns: dict[str, str]) -> float:
        """Return the seconds since the first row's timestamp."""
        name = columns["timestamp"]
        timestamp = fields.parse_timestamp(name, row[name], self._has_decimal_comma)
        if self._origin is None:
            self._origin = timestamp
            if isinstance(timestamp, float):
                self._unit_seconds = self._choose_unit_seconds(timestamp, columns)
        if isinstance(timestamp, datetime) and isinstance(self._origin, datetime):
            seconds = (timestamp - self._origin).total_seconds()
        elif isinstance(timestamp, float) and isinstance(self._origin, float):
            seconds = (timestamp - self._origin) * self._unit_seconds
        else:
            raise UserError(f"{name!r} must be a date in every row or a number in every row, and is {row[name]!r}")
        if abs(seconds) > MAX_DURATION_SECONDS:
            raise UserError(f"{name!r} is {row[name]!r}, more than {MAX_DURATION_SECONDS:,.0f} s from the first row's")
        return seconds

    def _choose_unit_seconds(self, first_timestamp: float, columns: dict[str, str]) -> float:
        name = fields.normalize_name(columns["timestamp"])
        if self._time_unit != "auto":
            return 1e-3 if self._time_unit == "ms" else 1.0
        if name in ("timestampms", "timestamps"):
            return 1e-3 if name == "timestampms" else 1.0
        for minimum, unit_seconds in UNIX_TIME_UNITS:
            if first_timestamp >= minimum:
                return unit_seconds
        is_mooncake = name == "timestamp" and fields.normalize_name(columns.get("input_length", "")) == "inputlength"
        return 1e-3 if is_mooncake else 1.0

    def _parse_length(self, row: dict[str, Any], name: str) -> int:
        return fields.parse_length(name, row[name], self._has_decimal_comma)

    def _parse_spans(
        self, row: dict[str, Any], columns: dict[str, str], num_prompt_tokens: int
    ) -> tuple[tuple[int | str, ...], tuple[int, ...]]:
        """Return the `span_ids` and the `span_ends` of a request."""
        if name := columns.get("hash_ids"):
            hash_ids = fields.parse_hash_ids(name, row[name])
            num_blocks = ceil_div(num_prompt_tokens, HASH_BLOCK_TOKENS)
            if len(hash_ids) > num_blocks > 0:
                raise UserError(
                    f"{name!r} has {len(hash_ids):,} ids, but with one for each {HASH_BLOCK_TOKENS} tokens, a prompt "
                    f"of {num_prompt_tokens:,} has at most {num_blocks:,}"
                )
            block_ends = (*range(HASH_BLOCK_TOKENS, num_prompt_tokens, HASH_BLOCK_TOKENS), num_prompt_tokens)
            return hash_ids, block_ends[: len(hash_ids)]
        span_ids = []
        span_ends = []
        if name := columns.get("prefix_id"):
            if "prefix_length" not in columns:
                raise UserError(f"{name!r} needs prefix_length")
            span_ids.append(f"prefix {fields.parse_id(name, row[name])}")
            span_ends.append(min(num_prompt_tokens, self._parse_length(row, columns["prefix_length"])))
        if name := columns.get("session_id"):
            span_ids.append(f"session {fields.parse_id(name, row[name])}")
            span_ends.append(num_prompt_tokens)
        return tuple(span_ids), tuple(span_ends)


def _split_sessions(requests: list[TraceRequest]) -> None:
    """A prompt that is shorter than its session's previous one can't extend it, so it starts a new span."""
    sessions: dict[str, tuple[int, int]] = {}  # the index of the span's first request, and the latest length
    for index, request in enumerate(requests):
        span_id = request.span_ids[-1] if request.span_ids else None
        if not (isinstance(span_id, str) and span_id.startswith("session ")):
            continue
        first_index, length = sessions.get(span_id, (index, 0))
        if request.num_prompt_tokens < length:
            first_index = index
        sessions[span_id] = (first_index, request.num_prompt_tokens)
        requests[index] = request._replace(span_ids=(*request.span_ids[:-1], f"session from {first_index}"))
