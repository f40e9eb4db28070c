"""The fields of a trace's rows: their names in each format, and the parsing of their values."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from cache.common.errors import UserError
from server.tools.traces.trace import MAX_REQUEST_TOKENS, Prompt

#: The names of each field, in the order of preference. Case, spaces, hyphens and underscores are ignored.
FIELD_NAMES = {
    "timestamp": ("timestamp", "timestamp_ms", "timestamp_s", "arrival_time", "arrived_at", "time"),
    "input_length": ("input_length", "prompt_tokens", "input_tokens", "ContextTokens", "Request tokens"),
    "output_length": (
        "output_length",
        "output_tokens",
        "completion_tokens",
        "GeneratedTokens",
        "Response tokens",
        "max_tokens",
    ),
    "hash_ids": ("hash_ids",),
    "prefix_id": ("prefix_id",),
    "prefix_length": ("prefix_length", "prefix_tokens"),
    "session_id": ("session_id", "conversation_id"),
    "prompt": ("prompt", "messages"),
}
MAX_TIME_LENGTH = 64
MAX_TIMESTAMP = 1e19  # nanoseconds since 1970 stay below this

_IGNORED_IN_NAMES = re.compile(r"[\s_-]")
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f]\d{3})+([,.]\d+)?")
_DATE_AND_TIME = re.compile(r"(.+?),?[ T]+(\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?) ?([AP]M)?", re.IGNORECASE)
_DATE_FORMATS = (
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%m/%d/%Y",
    "%d/%m/%Y",
    "%m/%d/%y",
    "%d/%m/%y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
)
_HASH_ID = re.compile(r"[^\s,;\[\]\"']+")


def normalize_name(name: str) -> str:
    return _IGNORED_IN_NAMES.sub("", name).casefold()


@lru_cache(64)
def match_fields(names: tuple[str, ...]) -> dict[str, str]:
    """Map each field that a row with these column `names` has to its column's name."""
    names_by_key = {normalize_name(name): name for name in names}
    columns = {}
    for field, aliases in FIELD_NAMES.items():
        if key := next((key for key in map(normalize_name, aliases) if key in names_by_key), None):
            columns[field] = names_by_key[key]
    return columns


def list_missing_fields(fields: Iterable[str]) -> list[str]:
    present = set(fields)
    if "prompt" in present:
        present.add("input_length")
    return [field for field in ("timestamp", "input_length", "output_length") if field not in present]


def parse_length(name: str, value: Any, has_decimal_comma: bool) -> int:
    """Errors name the column `name`."""
    number = _parse_number(value, has_decimal_comma)
    if number is None or not 0 <= number <= MAX_REQUEST_TOKENS or number % 1:
        raise _build_value_error(name, f"a whole number from 0 to {MAX_REQUEST_TOKENS:,}", value)
    return int(number)


def parse_timestamp(name: str, value: Any, has_decimal_comma: bool) -> float | datetime:
    """A date and time without a zone is in UTC, so that no interval spans a change of the local offset."""
    number = _parse_number(value, has_decimal_comma)
    if number is not None and abs(number) <= MAX_TIMESTAMP:
        return float(number)
    if isinstance(value, str):
        with suppress(ValueError):
            time = datetime.fromisoformat(value)
            return time if time.tzinfo else time.replace(tzinfo=UTC)
        if spreadsheet_time := _parse_spreadsheet_time(value):
            return spreadsheet_time
    raise _build_value_error(name, "a number, or an unambiguous date and time such as 2025-01-31 18:15:46.68", value)


def parse_hash_ids(name: str, value: Any) -> tuple[int | str, ...]:
    """In a CSV cell, the ids are separated by spaces, commas or semicolons, and may be in brackets."""
    if isinstance(value, str):
        return tuple(_HASH_ID.findall(value))
    if type(value) is int:
        return (value,)
    if not isinstance(value, list) or not set(map(type, value)) <= {int, float, str}:
        raise _build_value_error(name, "a list of integers or strings", value)
    return tuple(map(_convert_whole_float, value))


def parse_id(name: str, value: Any) -> str:
    value = _convert_whole_float(value)
    if type(value) not in (int, str):
        raise _build_value_error(name, "an integer or a string", value)
    return str(value)


def parse_prompt(value: Any) -> Prompt:
    if is_messages(value):
        # The server generates the final assistant message, so a transcript's own is removed.
        return value[:-1] if len(value) > 1 and value[-1]["role"] == "assistant" else value
    if is_token_ids(value) or (isinstance(value, str) and value):
        return value
    raise UserError(f"a prompt is text, a list of token ids or a list of messages, not {json.dumps(value)[:80]}")


def is_token_ids(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(type(element) is int and 0 <= element < 2**31 for element in value)
    )


def is_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(element, dict) and "role" in element for element in value)
    )


def _parse_number(value: Any, has_decimal_comma: bool) -> float | None:
    """Text may have thousands separators. `has_decimal_comma` decides whether "1,024" or "1.024" is a fraction."""
    if not isinstance(value, str):
        return value if type(value) in (int, float) else None
    if not value.isdecimal():
        if _GROUPED_NUMBER.fullmatch(value):
            value = re.sub(r"[^\d,]" if has_decimal_comma else r"[^\d.]", "", value)
        if has_decimal_comma:
            value = value.replace(",", ".")
    try:
        return float(value)
    except ValueError:
        return None


def _parse_spreadsheet_time(text: str) -> datetime | None:
    """Parse a time such as 11/16/2023 6:15:46 PM. Returns None if its day and month could be exchanged."""
    match = _DATE_AND_TIME.fullmatch(text[:MAX_TIME_LENGTH])
    if not match or len(dates := _list_possible_dates(match[1])) != 1:
        return None
    hours, minutes, seconds = (*map(float, match[2].replace(",", ".").split(":")), 0.0)[:3]
    if match[3]:
        hours = hours % 12 + (12 if match[3].upper() == "PM" else 0)
    return dates[0] + timedelta(hours=hours, minutes=minutes, seconds=seconds)


@lru_cache(64)
def _list_possible_dates(text: str) -> list[datetime]:
    dates = set()
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            dates.add(datetime.strptime(text, date_format).replace(tzinfo=UTC))
    return list(dates)


def _convert_whole_float(value: Any) -> Any:
    """Data frames write the integers of a column with missing values as 7.0."""
    return int(value) if type(value) is float and value.is_integer() else value


def _build_value_error(name: str, expected: str, value: Any) -> UserError:
    return UserError(f"{name!r} must be {expected}, not {json.dumps(value)[:80]}")
