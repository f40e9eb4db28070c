"""Encodes server-sent events."""

from collections.abc import Iterable
from typing import Any

from msgspec.json import encode


def encode_events(events: Iterable[Any], *, has_names: bool, is_last: bool) -> bytes:
    """With `has_names`, each event is named after its "type". Without it, `[DONE]` follows a stream's last event."""
    if has_names:
        return b"".join([b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event)) for event in events])
    content = b"".join([b"data: %b\n\n" % encode(event) for event in events])
    return content + b"data: [DONE]\n\n" if is_last else content
