"""Reads the prompts of --prompts from a text, CSV or JSON Lines file."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cache.common.errors import UserError
from server.tools.input_files import Table, iter_json_values, read_text
from server.tools.traces import fields
from server.tools.traces.trace import Prompt

logger = logging.getLogger(__name__)

_DEFAULT_FIELDS = ("prompt", "messages", "conversations")
_TRACE_HINT = ", or pass a file of timestamps and lengths as --trace"
_SHAREGPT_ROLES = {"human": "user", "user": "user", "system": "system"}  # any other speaker is the assistant


def read_prompts(path: Path, column: str = "prompt") -> list[Prompt]:
    text = read_text(path)
    field_names: set[str] = set()
    try:
        match path.suffix.lower():
            case ".csv" | ".tsv":
                prompts = list(_parse_table(text, column, field_names))
            case ".jsonl" | ".ndjson" | ".json":
                prompts = list(_parse_json(text, column, field_names))
            case _:
                prompts = [line.strip() for line in text.split("\n") if line.strip()]
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if not prompts:
        raise UserError(f"{path} contains no prompts")
    _warn_about_trace_fields(path, field_names)
    return prompts


def _warn_about_trace_fields(path: Path, field_names: Iterable[str]) -> None:
    columns = fields.match_fields(tuple(sorted(field_names)))
    if ignored := [repr(columns[field]) for field in ("timestamp", "output_length") if field in columns]:
        logger.warning(
            "warning: --prompts ignores %s in %s; --trace replays a file's timestamps and output lengths",
            " and ".join(ignored),
            path,
        )


def _parse_table(text: str, column: str, field_names: set[str]) -> Iterator[Prompt]:
    """Adds the names of the columns to `field_names`."""
    table = Table(
        text,
        is_header=lambda names: column.casefold() in names,
        missing_header_message=f"no header names a column {column!r}; choose one with --column{_TRACE_HINT}",
    )
    field_names.update(table.names)
    column_index = table.find_column(column.casefold())
    return (cells[column_index] for _, cells in table.iter_rows() if cells[column_index])


def _parse_json(text: str, field: str, field_names: set[str]) -> Iterator[Prompt]:
    """Adds the names of the objects' fields to `field_names`."""
    for line_number, value in iter_json_values(
        text, lambda each: fields.is_token_ids(each) or fields.is_messages(each)
    ):
        try:
            if isinstance(value, dict):
                if field not in value and isinstance(value.get("body"), dict):  # a line of an OpenAI batch file
                    value = value["body"]
                field_names.update(value)
                name = _choose_field(value, field)
                if name == "conversations" and not value[name]:  # the ShareGPT data set has empty ones
                    continue
                value = _convert_sharegpt_turns(value[name])
            yield fields.parse_prompt(value)
        except UserError as error:
            raise UserError(f"line {line_number}: {error}") from None


def _choose_field(row: dict[str, Any], field: str) -> str:
    for name in _DEFAULT_FIELDS if field == "prompt" else (field,):
        if name in row:
            return name
    raise UserError(f"there is no field {field!r}; choose one of {list(row)[:10]} with --column{_TRACE_HINT}")


def _convert_sharegpt_turns(value: Any) -> Any:
    """Return a list of ShareGPT's turns as chat messages, and any other `value` as it is."""
    if not isinstance(value, list) or not all(
        isinstance(turn, dict) and {"from", "value"} <= set(turn) for turn in value
    ):
        return value
    return [{"role": _SHAREGPT_ROLES.get(str(turn["from"]), "assistant"), "content": turn["value"]} for turn in value]
