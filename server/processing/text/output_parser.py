"""Splits a streamed completion into reasoning, content and tool calls."""

import re
import secrets
from dataclasses import dataclass, field
from functools import cached_property

from server.processing.text.call_formats import CALL_ID_CHARACTERS, CALL_ID_PATTERN, CallFormat
from server.processing.text.call_parser import CallParser
from server.processing.text.json_schema import Schema
from server.processing.text.output_events import (
    CallArguments,
    CallStart,
    ContentText,
    OutputEvent,
    ReasoningText,
    merge_events,
)
from server.processing.text.reasoning import ReasoningFormat
from server.processing.text.text_reader import Parsing, TextReader

_ANY_TEXT = re.compile(r".*", re.DOTALL)
_NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True, kw_only=True)
class OutputSyntax:
    """What the completions of one request can contain: reasoning first, then content and calls in any order."""

    reasoning_format: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # the prompt has the start tag
    call_format: CallFormat | None = None
    schemas: dict[str, Schema] = field(default_factory=dict)  # the parameters of each callable function, by name
    allows_content: bool = True
    allows_calls_after_content: bool = True
    allows_parallel_calls: bool = True  # otherwise, the calls after the first are dropped
    #: Whether a call is reported before it is complete. Otherwise, an incomplete call is content.
    streams_calls: bool = True
    used_call_ids: frozenset[str] = frozenset()

    @cached_property
    def call_delimiters(self) -> list[tuple[str, str]]:
        """The pairs of strings that can start and end a block of calls."""
        assert self.call_format
        return [*self.call_format.optional_delimiters, (self.call_format.start, self.call_format.end)]

    @cached_property
    def plain_text_pattern(self) -> re.Pattern[str]:
        """Matches text in which no block of calls can start."""
        first_characters = "".join(start[:1] or "{" for start, _ in self.call_delimiters)
        return re.compile(f"[^{re.escape(first_characters)}]*")


class OutputParser:
    """Parses one completion. The concatenated events don't depend on how its text is split into chunks.

    The whitespace around the reasoning and around calls is dropped, because templates write it themselves.
    """

    def __init__(self, syntax: OutputSyntax) -> None:
        self.num_calls = 0
        self.has_incomplete_call = False
        self.is_in_reasoning = syntax.starts_in_reasoning
        #: The number of characters up to the end of the reasoning's end tag, once that is known.
        self.reasoning_length: int | None = None
        self._syntax = syntax
        self._reader = TextReader()
        self._events: list[OutputEvent] = []
        self._withheld_whitespace: list[str] = []
        self._has_content = False
        self._follows_call = False
        self._call_events: list[OutputEvent] | None = None  # where the current call's events go
        self._call_ids: set[str] = set()
        self._parsing = self._parse_output()

    def parse_text(self, text: str, is_final: bool) -> list[OutputEvent]:
        """Return the events that the completion's next `text` determines."""
        self._reader.add_text(text, is_final)
        next(self._parsing, None)
        events = merge_events(self._events)
        self._events.clear()
        return events

    def start_call(self, name: str, call_id: str) -> None:
        # The model's own id is kept where possible, so that the next prompt has the same tokens.
        if not CALL_ID_PATTERN.fullmatch(call_id) or call_id in self._call_ids or call_id in self._syntax.used_call_ids:
            call_id = secrets.token_hex(CALL_ID_CHARACTERS)[:CALL_ID_CHARACTERS]
        self._call_ids.add(call_id)
        self._call_events = []
        if self._syntax.streams_calls:
            self._reader.stop_recording()
            if self._is_next_call_allowed:
                self._call_events = self._events
        self._call_events.append(CallStart(id=call_id, name=name))

    def add_arguments(self, text: str) -> None:
        assert self._call_events is not None
        self._call_events.append(CallArguments(text))

    @property
    def _is_next_call_allowed(self) -> bool:
        return self.num_calls == 0 or self._syntax.allows_parallel_calls

    def _parse_output(self) -> Parsing[None]:
        yield from self._parse_reasoning()
        if self._syntax.call_format:
            yield from self._parse_content_and_calls(self._syntax.call_format)
        if not self._follows_call:
            self._events.append(ContentText("".join(self._withheld_whitespace)))
        while text := (yield from self._reader.read_chunk(_ANY_TEXT)):
            self._events.append(ContentText(text))

    def _parse_reasoning(self) -> Parsing[None]:
        reader = self._reader
        tags = self._syntax.reasoning_format
        if tags:
            self._withheld_whitespace = [(yield from reader.read_whitespace())]
            # A model may repeat the start tag that its prompt ends with.
            self.is_in_reasoning |= yield from reader.read_literal(tags.start)
        if not (tags and self.is_in_reasoning):
            self.reasoning_length = 0
            return
        self._withheld_whitespace = []
        yield from reader.read_whitespace()
        while text := (yield from reader.read_chunk_before(tags.end)):
            self._add_text(ReasoningText, text)
        self._withheld_whitespace = []
        if (yield from reader.read_literal(tags.end)):
            self.is_in_reasoning = False
            self.reasoning_length = reader.num_read_characters
            yield from reader.read_match(_NEWLINES)

    def _parse_content_and_calls(self, call_format: CallFormat) -> Parsing[None]:
        reader = self._reader
        call_parser = CallParser(reader, call_format, self._syntax.schemas, self)
        while self._syntax.allows_calls_after_content or not self._has_content:
            if text := (yield from reader.read_chunk(self._syntax.plain_text_pattern)):
                self._add_content(text)
                continue
            for start, end in self._syntax.call_delimiters:
                if (yield from reader.starts_with(start or "{")):
                    reader.start_recording()
                    reader.advance(len(start))
                    yield from self._parse_block(call_parser, call_format, start, end)
                    break
            else:
                if not (character := reader.advance(1)):
                    return
                self._add_content(character)

    def _parse_block(self, call_parser: CallParser, call_format: CallFormat, start: str, end: str) -> Parsing[None]:
        """Parse the calls after `start`. The reader's recording becomes content if no call follows."""
        reader = self._reader
        is_list = start == "[" or (yield from reader.read_symbols("["))
        while (yield from self._parse_call(call_parser)):
            has_comma = is_list and (yield from reader.read_symbols(","))
            if is_list and not has_comma and end != "]":
                yield from reader.read_symbols("]")
            if end and (yield from reader.read_symbols(end)):
                break
            if not has_comma and call_format.grouping != "sequence":
                break
            reader.start_recording()
        else:
            return
        yield from reader.read_symbols(call_format.separator)
        yield from reader.read_whitespace()

    def _parse_call(self, call_parser: CallParser) -> Parsing[bool]:
        self._call_events = None
        is_complete = yield from call_parser.parse_call()
        text = self._reader.stop_recording()
        if self._call_events is None:
            self._add_content(text)
            return False
        if self._is_next_call_allowed:
            self.has_incomplete_call |= not is_complete
        if not is_complete and not self._syntax.streams_calls:
            self._add_content(text)
            return False
        if self._is_next_call_allowed:
            self.num_calls += 1
            if not self._syntax.streams_calls:
                self._events += self._call_events
        self._follows_call = True
        if not self._has_content:
            self._withheld_whitespace = []
        return is_complete

    def _add_content(self, text: str) -> None:
        if self._syntax.allows_content and self._add_text(ContentText, text):
            self._has_content = True
            self._follows_call = False

    def _add_text(self, event_type: type[ReasoningText | ContentText], text: str) -> bool:
        """Emit `text` without its trailing whitespace, which waits for more text. Return whether any was emitted."""
        stripped_text = text.rstrip()
        if stripped_text:
            self._events.append(event_type("".join([*self._withheld_whitespace, stripped_text])))
            self._withheld_whitespace = []
        self._withheld_whitespace.append(text[len(stripped_text) :])
        return bool(stripped_text)
