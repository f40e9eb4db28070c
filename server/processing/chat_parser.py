"""Turns the deltas of one chat completion into reasoning, content and tool calls, for every chat API."""

from bisect import bisect_left

from server.processing.output_processor import ChoiceDelta
from server.processing.text.output_events import OutputEvent
from server.processing.text.output_parser import OutputParser, OutputSyntax


class ChatParser:
    def __init__(self, syntax: OutputSyntax) -> None:
        #: None until the last delta. Then the engine's reason, or "tool_calls" if the model stopped after whole calls.
        self.finish_reason: str | None = None
        self._parser = OutputParser(syntax)
        self._text_offsets: list[int] = []  # of each token, until the reasoning's length is known

    @property
    def num_reasoning_tokens(self) -> int:
        """The tokens of the reasoning so far, with its tags."""
        if self._parser.reasoning_length is not None:
            return bisect_left(self._text_offsets, self._parser.reasoning_length)
        return len(self._text_offsets) if self._parser.is_in_reasoning else 0

    def parse_delta(self, delta: ChoiceDelta) -> list[OutputEvent]:
        """Return the events of `delta` in order. None is empty, and consecutive texts of one type are joined."""
        parser = self._parser
        if parser.reasoning_length is None:
            self._text_offsets += delta.text_offsets
        events = parser.parse_text(delta.text, is_final=delta.finish_reason is not None)
        self.finish_reason = delta.finish_reason
        if delta.finish_reason == "stop" and parser.num_calls and not parser.has_incomplete_call:
            self.finish_reason = "tool_calls"
        return events
