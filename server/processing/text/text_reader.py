"""Lets a recursive-descent parser read text that arrives in chunks.

A parsing function is a generator that yields when it needs more text, and is called with `yield from`. Its result then
does not depend on where the chunks end. Nothing is read twice, so parsing takes linear time.
"""

import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]

_WHITESPACE = re.compile(r"[ \t\r\n]*")


class TextReader:
    """A position in the text. Every `pattern` is a repeated character class, such as `[a-z]*`."""

    def __init__(self) -> None:
        self._text = ""
        self._index = 0
        self._is_final = False
        self._recorded_texts: list[str] | None = None
        self.num_read_characters = 0

    def add_text(self, text: str, is_final: bool) -> None:
        self._text = self._text[self._index :] + text
        self._index = 0
        self._is_final = is_final

    def start_recording(self) -> None:
        self._recorded_texts = []

    def stop_recording(self) -> str:
        """Return the text that was read since `start_recording`, or an empty string if nothing is being recorded."""
        text = "".join(self._recorded_texts or ())
        self._recorded_texts = None
        return text

    def advance(self, num_characters: int) -> str:
        """Read `num_characters` that have already arrived."""
        text = self._text[self._index : self._index + num_characters]
        self._index += len(text)
        self.num_read_characters += len(text)
        if self._recorded_texts is not None:
            self._recorded_texts.append(text)
        return text

    def peek_character(self) -> Parsing[str]:
        """Return the next character without reading it, or an empty string at the end of the text."""
        while self._index == len(self._text) and not self._is_final:
            yield
        return self._text[self._index : self._index + 1]

    def starts_with(self, literal: str) -> Parsing[bool]:
        while len(self._text) - self._index < len(literal) and not self._is_final:
            if not literal.startswith(self._text[self._index :]):
                return False
            yield
        return self._text.startswith(literal, self._index)

    def read_literal(self, literal: str) -> Parsing[bool]:
        """Read `literal` if it is next, and return whether it was."""
        is_next = yield from self.starts_with(literal)
        if is_next:
            self.advance(len(literal))
        return is_next

    def read_symbols(self, symbols: str) -> Parsing[bool]:
        """Read the whitespace-separated `symbols`, each after any whitespace. Return False at the first mismatch."""
        for symbol in symbols.split():
            yield from self.read_whitespace()
            if not (yield from self.read_literal(symbol)):
                return False
        return True

    def read_chunk(self, pattern: re.Pattern[str]) -> Parsing[str]:
        """Wait for one character, then read as much of a match of `pattern` as has arrived."""
        yield from self.peek_character()
        match = pattern.match(self._text, self._index)
        return self.advance(match.end() - self._index) if match else ""

    def read_match(self, pattern: re.Pattern[str]) -> Parsing[str]:
        """Read a whole match of `pattern`."""
        chunks = []
        while chunk := (yield from self.read_chunk(pattern)):
            chunks.append(chunk)
        return "".join(chunks)

    def read_whitespace(self) -> Parsing[str]:
        return (yield from self.read_match(_WHITESPACE))

    def read_chunk_before(self, literal: str) -> Parsing[str]:
        """Read some of the text that precedes `literal`. The result is empty at `literal` and at the end."""
        if (yield from self.starts_with(literal)):
            return ""
        end = self._text.find(literal[0], self._index + 1)
        return self.advance((len(self._text) if end < 0 else end) - self._index)
