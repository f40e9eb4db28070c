"""Reads the file of the option --chat-template."""

import json
from pathlib import Path

from cache.common.errors import UserError

MAX_TEMPLATE_BYTES = 1 << 20


def read_template_file(path: str) -> str:
    """Return the Jinja source in the file at `path`, with newlines as Jinja renders them."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(content) > MAX_TEMPLATE_BYTES:
            raise UserError(f"--chat-template {path} is larger than the limit of {MAX_TEMPLATE_BYTES:,} bytes")
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"can't read --chat-template {path[:200]}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UserError(f"--chat-template {path} is not UTF-8 text: {error}") from None
