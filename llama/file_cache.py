"""Files that only save time at start. Each is a SHA-256 digest followed by the payload, so damage is a cache miss."""

import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

DIGEST_BYTES = sha256().digest_size


def read_cache_file(relative_path: Path) -> bytes | None:
    """Return the payload, or None if the file is missing, unreadable or corrupt."""
    try:
        content = (_get_cache_directory() / relative_path).read_bytes()
    except (OSError, RuntimeError):
        return None
    payload = content[DIGEST_BYTES:]
    return payload if sha256(payload).digest() == content[:DIGEST_BYTES] else None


def write_cache_file(relative_path: Path, payload: bytes) -> None:
    """Concurrent readers see the whole file or none. Unlike `tempfile`, it lets the umask admit other users.

    Raises `OSError`, or `RuntimeError` if the user has no home directory and XDG_CACHE_HOME is not set.
    """
    path = _get_cache_directory() / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(sha256(payload).digest() + payload)
        temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stateserve"
