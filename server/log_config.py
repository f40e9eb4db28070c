"""Configures `logging` for the command line. As a library, stateserve leaves that to the application."""

import json
import logging
import re
import select
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

PACKAGE_LOGGERS = ("server", "llama", "cache")
_LIBRARY_LOGGERS = ("uvicorn", "asyncio")  # these report uncaught exceptions, and keep their own levels
_STDERR_DESCRIPTOR = 2
_UNQUOTED_VALUE = re.compile(r"[\w./:{}+-]+", re.ASCII)


def _format_time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


def _format_value(value: Any) -> str:
    return text if _UNQUOTED_VALUE.fullmatch(text := str(value)) else json.dumps(text)


class _TextFormatter(logging.Formatter):
    """Formats the message alone. A record with `extra={"fields": ...}` also gets its time and `key=value` pairs."""

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        if not hasattr(record, "fields"):
            return message
        pairs = [f"{key}={_format_value(value)}" for key, value in record.fields.items() if value is not None]
        return " ".join([_format_time(record), message, *pairs])


class _JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON, which includes its `fields` and its traceback."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _format_time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": super().format(record),
        }
        return json.dumps(entry | getattr(record, "fields", {}))


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, so that a later redirection applies.

    While standard error is a full pipe, records are dropped and counted, because a write would block every stream.
    """

    _num_dropped_records = 0

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a full disk or a closed pipe must not fail the code that logs
            _, writable, _ = select.select([], [_STDERR_DESCRIPTOR], [], 0)
            if not writable:
                self._num_dropped_records += 1
                return
            text = self.format(record) + "\n"
            if self._num_dropped_records:
                message = f"warning: {self._num_dropped_records} log records were dropped; standard error was not read"
                notice = logging.LogRecord(__name__, logging.WARNING, __file__, 0, message, None, None)
                text = self.format(notice) + "\n" + text
                self._num_dropped_records = 0
            sys.stderr.write(text)
            sys.stderr.flush()


_HANDLER = _StderrHandler()


def configure_logging(level: str = "info", log_format: str = "text") -> None:
    """Print the messages of our packages' loggers to standard error. It can be called repeatedly."""
    _HANDLER.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    for name in (*PACKAGE_LOGGERS, *_LIBRARY_LOGGERS):
        logging.getLogger(name).addHandler(_HANDLER)
    for name in PACKAGE_LOGGERS:
        logging.getLogger(name).setLevel(level.upper())
