"""Writes results, and names the directory when that fails."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from cache.common.errors import UserError


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Turn an `OSError` into a `UserError` that names `directory`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"can't write to {directory}: {error.strerror}") from None


def create_output_directory(directory: Path) -> None:
    """Create `directory` and check that it is writable. Call it before measuring, so a bad path loses no result."""
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()


def write_text(path: Path, text: str) -> None:
    with translate_write_errors(path.parent):
        path.write_text(text, encoding="utf-8", errors="replace", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")
