"""The parts of an assistant's message, in the order in which a parser finds them."""

from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class ReasoningText:
    text: str


@dataclass(frozen=True)
class ContentText:
    text: str


@dataclass(frozen=True, kw_only=True)
class CallStart:
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """More of the JSON arguments of the latest `CallStart`."""

    text: str


OutputEvent = ReasoningText | ContentText | CallStart | CallArguments


def merge_events(events: list[OutputEvent]) -> list[OutputEvent]:
    """Join consecutive text events of one type, and drop the empty ones."""
    merged: list[OutputEvent] = []
    nonempty_events = (event for event in events if isinstance(event, CallStart) or event.text)
    for event_type, group in groupby(nonempty_events, key=type):
        if event_type is CallStart:
            merged += group
        else:
            merged.append(event_type("".join(event.text for event in group)))  # type: ignore[union-attr]
    return merged
