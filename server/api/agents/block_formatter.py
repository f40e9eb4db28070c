"""Both APIs return a list of blocks, and stream each block as a start, deltas and an end."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from server.api.app_state import AppState
from server.processing.chat_request import preprocess_chat_request
from server.processing.output_processor import ChoiceDelta, ChoiceState
from server.processing.schemas import ChatRequest
from server.processing.text.output_events import CallArguments, CallStart, ContentText, OutputEvent, ReasoningText

BlockKind = Literal["reasoning", "text", "call"]
Events = Iterator[dict[str, Any]]

_KINDS_BY_EVENT_TYPE: dict[type, BlockKind] = {ReasoningText: "reasoning", ContentText: "text", CallArguments: "call"}


@dataclass(kw_only=True)
class Block:
    index: int
    kind: BlockKind
    call_id: str = ""
    function_name: str = ""
    fragments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.fragments)


class BlockFormatter(ABC):
    """A `ResponseFormatter` for one choice. A subclass gives the JSON of its API."""

    has_named_events = True

    def __init__(self, state: AppState, chat: ChatRequest) -> None:
        prepared = preprocess_chat_request(state.model, chat)
        self.request = prepared.request
        self.parser = prepared.create_parser()
        self.blocks: list[Block] = []
        self.model_name = state.name
        self.id_suffix = secrets.token_hex(12)
        self.has_started = False

    @abstractmethod
    def format_response(self, choice: ChoiceState) -> dict[str, Any]:
        """Return the whole response, once `choice` has finished."""

    @abstractmethod
    def format_stream_start(self, choice: ChoiceState) -> Events: ...

    @abstractmethod
    def format_block_start(self, block: Block) -> Events: ...

    @abstractmethod
    def format_block_delta(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def format_block_end(self, block: Block) -> Events: ...

    @abstractmethod
    def format_stream_end(self, choice: ChoiceState) -> Events: ...

    def build_events(self, choice: ChoiceState, delta: ChoiceDelta, choices: list[ChoiceState]) -> Events:
        if not self.has_started:
            self.has_started = True
            yield from self.format_stream_start(choice)
        for event in self.parser.parse_delta(delta):
            if self._start_block_if_needed(event):
                if len(self.blocks) > 1:
                    yield from self.format_block_end(self.blocks[-2])
                yield from self.format_block_start(self.blocks[-1])
            if not isinstance(event, CallStart):
                self.blocks[-1].fragments.append(event.text)
                yield from self.format_block_delta(self.blocks[-1], event.text)

    def build_final_events(self, choices: list[ChoiceState]) -> Events:
        if self.blocks:
            yield from self.format_block_end(self.blocks[-1])
        yield from self.format_stream_end(choices[0])

    def build_response(self, choices: list[ChoiceState]) -> dict[str, Any]:
        for event in self.parser.parse_delta(choices[0].pop_delta()):
            self._start_block_if_needed(event)
            if not isinstance(event, CallStart):
                self.blocks[-1].fragments.append(event.text)
        return self.format_response(choices[0])

    def _start_block_if_needed(self, event: OutputEvent) -> bool:
        """Append an empty block unless `event` continues the last one, and return whether one was appended."""
        index = len(self.blocks)
        if isinstance(event, CallStart):
            self.blocks.append(Block(index=index, kind="call", call_id=event.id, function_name=event.name))
            return True
        kind = _KINDS_BY_EVENT_TYPE[type(event)]
        if self.blocks and self.blocks[-1].kind == kind:
            return False
        self.blocks.append(Block(index=index, kind=kind))
        return True
