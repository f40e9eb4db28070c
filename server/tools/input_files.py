"""Reads the rows of a user's CSV or JSON Lines file, each with its line number."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cache.common.errors import UserError
from cache.common.units import format_size

MAX_FILE_BYTES = 256 << 20
DELIMITERS = ",;\t|"
MAX_HEADER_LINE_NUMBER = 50  # a spreadsheet may have a title above its table
_NOT_SPACE = re.compile(r"\S")
_ARRAY_SEPARATOR = re.compile(r"\s*([,\]]?)\s*")


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as CSV UTF-8)")
    if len(text) > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}; take a sample of it")
    return text


class Table:
    """A CSV text. Its header is the first line whose case-folded cells satisfy `is_header`."""

    def __init__(self, text: str, is_header: Callable[[list[str]], bool], missing_header_message: str) -> None:
        csv.field_size_limit(MAX_FILE_BYTES)
        self._lines = io.StringIO(text)
        first_line = ""
        for line_number, line in zip(range(1, MAX_HEADER_LINE_NUMBER + 1), self._lines, strict=False):
            first_line = first_line or line.strip()
            for delimiter in DELIMITERS:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                names = [cell.strip().casefold() for cell in cells]
                if is_header(names):
                    self.header_line_number = line_number
                    self.delimiter = delimiter
                    self.names = names
                    return
        raise UserError(f"{missing_header_message}. The file begins {first_line[:80]!r}")

    def find_column(self, name: str) -> int:
        """Return the index of the column `name`, which the header has."""
        if self.names.count(name) > 1:
            raise UserError(f"line {self.header_line_number} names the column {name!r} more than once")
        return self.names.index(name)

    def iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number and one cell for each column. Empty rows and repeated headers are skipped."""
        num_columns = len(self.names)
        # In a single-column file, commas and semicolons are part of the cell.
        delimiter = self.delimiter if num_columns > 1 else "\0"
        rows = csv.reader(self._lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        line_number = self.header_line_number + 1
        try:
            for row in rows:
                cells = list(map(str.strip, row))
                if any(cells[num_columns:]):
                    raise UserError(
                        f"line {line_number} has more cells than the header; quote text that contains {delimiter!r}"
                    )
                if any(cells) and list(map(str.casefold, cells)) != self.names:
                    yield line_number, cells + [""] * (num_columns - len(cells))
                line_number = self.header_line_number + rows.line_num + 1
        except csv.Error:
            raise UserError(f'line {line_number} has an unmatched quote; within a quoted cell, write " as ""') from None


def iter_json_values(text: str, is_record: Callable[[list[Any]], bool]) -> Iterator[tuple[int, Any]]:
    """Yield each of the concatenated JSON values in `text`, after the number of the line on which it starts.

    An array is replaced by its elements, unless `is_record` returns True for it.
    """
    decoder = json.JSONDecoder()
    line_number = 1
    counted_end = 0
    end = 0
    while match := _NOT_SPACE.search(text, end):
        start = match.start()
        line_number += text.count("\n", counted_end, start)
        counted_end = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if text[start] == "{" and error.colno == 1 and text[error.pos : error.pos + 1] in ("{", ""):
                raise UserError(f"line {line_number} is not valid JSON: its object is not closed") from None
            raise UserError(f"line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"line {line_number}: {error}") from None
        if not isinstance(value, list) or is_record(value):
            yield line_number, value
            continue
        # The decoder gives no positions inside a value, so each element is decoded again to find its end.
        element_end = start + 1
        for element in value:
            separator = _ARRAY_SEPARATOR.match(text, element_end)
            assert separator
            line_number += text.count("\n", counted_end, separator.end())
            counted_end = separator.end()
            yield line_number, element
            element_end = decoder.raw_decode(text, counted_end)[1]
