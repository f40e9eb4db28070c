"""Rewrites a value that a model generates as standard JSON, while it streams.

The input is JSON, a Python literal, or Gemma's notation, which has unquoted keys and strings between `<|"|>` tags. Raw
control characters in strings, invalid escape sequences and trailing commas are repaired.
"""

import json
import re
import string
from collections.abc import Callable

from server.processing.text.text_reader import Parsing, TextReader

GEMMA_QUOTE = '<|"|>'

Writer = Callable[[str], object]

_WORD = re.compile(r"""[^\s,:=\[\]{}()"'<]*""")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_OPENING_BRACKETS = {"{": "{", "[": "[", "(": "["}
_CLOSING_BRACKETS = {"}": "}", "]": "]", ")": "]"}
_UNESCAPED_TEXT = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_VALUE_TERMINATORS = frozenset(",:)]}")
_SINGLE_ESCAPES = frozenset('"\\/bfnrt')
_HEX_DIGITS = frozenset(string.hexdigits)
_NUM_ESCAPE_DIGITS = 4

_encode_string = json.JSONEncoder(ensure_ascii=False).encode


def escape_json_text(text: str) -> str:
    """Return `text` as the inside of a JSON string."""
    return _encode_string(text)[1:-1]


def transcode_value(reader: TextReader, write: Writer, depth: int = 0) -> Parsing[bool]:
    """Read one value, or the rest of `depth` open brackets, and `write` it. Return whether it was complete."""
    has_pending_comma = False
    while True:
        yield from reader.read_whitespace()
        character = yield from reader.peek_character()
        if character == "," and depth > 0:
            reader.advance(1)
            has_pending_comma = True
            continue
        if character and has_pending_comma and character not in _CLOSING_BRACKETS:
            write(", ")
        has_pending_comma = False

        if character in _OPENING_BRACKETS:
            write(_OPENING_BRACKETS[reader.advance(1)])
            depth += 1
        elif character in _CLOSING_BRACKETS and depth > 0:
            write(_CLOSING_BRACKETS[reader.advance(1)])
            depth -= 1
        elif character == ":" and depth > 0:
            write(reader.advance(1) + " ")
        elif not (yield from _transcode_scalar(reader, write)):
            return False
        if depth == 0:
            return True


def _transcode_scalar(reader: TextReader, write: Writer) -> Parsing[bool]:
    if (yield from reader.peek_character()) in _UNESCAPED_TEXT:
        return (yield from _transcode_quoted_string(reader, write, quote=reader.advance(1)))
    if (yield from reader.read_literal(GEMMA_QUOTE)):
        write('"')
        while text := (yield from reader.read_chunk_before(GEMMA_QUOTE)):
            write(escape_json_text(text))
        is_closed = yield from reader.read_literal(GEMMA_QUOTE)
        if is_closed:
            write('"')
        return is_closed

    word = yield from reader.read_match(_WORD)
    if not word:
        return False
    yield from reader.read_whitespace()
    is_key = yield from reader.starts_with(":")
    scalar = PYTHON_CONSTANTS.get(word, word)
    write(scalar if _JSON_SCALAR.fullmatch(scalar) and not is_key else _encode_string(word))
    return True


def _transcode_quoted_string(reader: TextReader, write: Writer, quote: str) -> Parsing[bool]:
    """The opening `quote` has been read."""
    write('"')
    while True:
        while text := (yield from reader.read_chunk(_UNESCAPED_TEXT[quote])):
            write(escape_json_text(text))
        character = reader.advance(1)
        if not character:
            return False
        if character == "\\":
            write((yield from _read_escape_sequence(reader)))
            continue
        if quote == "'":  # some templates don't escape apostrophes, so neither do their models
            whitespace = yield from reader.read_whitespace()
            next_character = yield from reader.peek_character()
            if next_character and next_character not in _VALUE_TERMINATORS:
                write(escape_json_text(quote + whitespace))
                continue
        write('"')
        return True


def _read_escape_sequence(reader: TextReader) -> Parsing[str]:
    """Read what follows a backslash, and return JSON. A backslash that starts no valid sequence stands for itself."""
    character = yield from reader.peek_character()
    if character in _SINGLE_ESCAPES:
        return "\\" + reader.advance(1)
    if character == "'":
        return reader.advance(1)
    if not (yield from reader.read_literal("u")):
        return "\\\\"
    digits = ""
    while len(digits) < _NUM_ESCAPE_DIGITS and (yield from reader.peek_character()) in _HEX_DIGITS:
        digits += reader.advance(1)
    return f"\\u{digits}" if len(digits) == _NUM_ESCAPE_DIGITS else f"\\\\u{digits}"
