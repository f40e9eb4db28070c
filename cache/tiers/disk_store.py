"""Format 1 of the disk cache, which docs/caching.md specifies: a file for each block, and a count of their bytes.

The file system is the index, so nothing is loaded at start, and no damage affects more than one block. Several
processes can use one directory: they change it only while they hold a lock on the usage file, and read without one.
"""

import fcntl
import logging
import os
import re
import shutil
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

from cache.common.math import ceil_div
from cache.tiers.victims import StoredBlock, list_victims

logger = logging.getLogger(__name__)

FORMAT_DIRECTORY = "blocks-v1"
MAGIC = b"stblock1"
DEFAULT_MAX_BUDGET_BYTES = 16 << 30
FILE_SYSTEM_BLOCK_BYTES = 4096
OVERHEAD_BYTES = 4 * FILE_SYSTEM_BLOCK_BYTES  # the usage file and the directories

_HEADER = struct.Struct("<8sQ16s")  # the magic, the payload's length and the checksum
_USAGE = struct.Struct("<QQ")  # the bytes of all block files, and that value's checksum
_NAME = re.compile(r"[0-9a-f]{32}")


def compute_file_bytes(payload_bytes: int) -> int:
    """Return what a block counts against the budget."""
    return _round_to_file_system_blocks(_HEADER.size + payload_bytes)


class DamagedFileError(OSError):
    pass


class DiskStore:
    """Every method may block, and raise `OSError`. Only `get_path` and `read` are thread-safe."""

    def __init__(self, directory: Path, budget_bytes: int | None) -> None:
        """Without `budget_bytes`, `start` chooses a budget."""
        self.budget_bytes = budget_bytes or DEFAULT_MAX_BUDGET_BYTES
        self.used_bytes = 0  # as of the last change by this process
        self._has_default_budget = budget_bytes is None
        self._root = directory / FORMAT_DIRECTORY
        self._victims: deque[StoredBlock] = deque()
        directory.parent.mkdir(parents=True, exist_ok=True)
        self._create_root()

    def start(self) -> None:
        """Count the files, and evict down to the budget."""
        with self._lock_usage(should_scan=True):
            if self._has_default_budget:
                available_bytes = shutil.disk_usage(self._root).free + self.used_bytes
                self.budget_bytes = min(DEFAULT_MAX_BUDGET_BYTES, available_bytes // 2)
            self._make_space(0)

    def get_path(self, tenant: bytes, key: bytes) -> str:
        return f"{self._root}/{_hash_name(b'tenant' + tenant)}/{_hash_name(key)}"

    def read(self, path: str, payload: np.ndarray) -> None:
        """Fill the contiguous bytes `payload`. Raises `DamagedFileError` if the file is not valid."""
        header = bytearray(_HEADER.size)
        with _open_descriptor(path, os.O_RDONLY) as descriptor:
            num_read = os.readv(descriptor, [header, payload.data])
        if num_read != len(header) + payload.nbytes or header != _build_header(path, payload):
            raise DamagedFileError(f"{path} is damaged")

    def touch(self, path: str, timestamp: int) -> bool:
        """Raise a file's modification time to `timestamp`. Returns whether the file exists."""
        try:
            if os.stat(path).st_mtime_ns < timestamp:
                os.utime(path, ns=(timestamp, timestamp))
        except FileNotFoundError:
            return False
        return True

    def write(self, path: str, payload: np.ndarray, timestamp: int) -> None:
        header = _build_header(path, payload)
        file_bytes = compute_file_bytes(payload.nbytes)
        temporary_path = self._root / "partial"
        with self._lock_usage() as usage_descriptor:
            if self.touch(path, timestamp) or not self._make_space(file_bytes):
                return
            _write_usage(usage_descriptor, self.used_bytes + file_bytes)  # first, so that a crash can't undercount
            try:
                with open(temporary_path, "wb", opener=_open_private) as file:
                    file.write(header)
                    file.write(payload.data)
                os.utime(temporary_path, ns=(timestamp, timestamp))
                Path(path).parent.mkdir(0o700, exist_ok=True)
                temporary_path.replace(path)
            except OSError:
                temporary_path.unlink(missing_ok=True)
                raise
            self.used_bytes += file_bytes

    def delete(self, paths: Iterable[str]) -> None:
        with self._lock_usage():
            for path in paths:
                self._delete_file(path)

    def clear(self, tenant: bytes) -> None:
        """Delete the files of `tenant`, for every model."""
        with self._lock_usage():
            (self._root / "partial").unlink(missing_ok=True)
            for block in list(_scan_directory(os.path.dirname(self.get_path(tenant, b"")))):
                self._delete_file(str(block.id))

    def _delete_file(self, path: str, timestamp: int | None = None) -> None:
        """With a `timestamp`, the file is deleted only if that is still its modification time."""
        with suppress(FileNotFoundError):
            status = os.lstat(path)
            if timestamp in (None, status.st_mtime_ns):
                os.unlink(path)
                self.used_bytes -= _round_to_file_system_blocks(status.st_size)

    def _create_root(self) -> None:
        self._root.parent.mkdir(0o700, exist_ok=True)
        self._root.mkdir(0o700, exist_ok=True)
        if self._root.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self._root} belongs to another user")
        self._root.chmod(0o700)

    @contextmanager
    def _lock_usage(self, should_scan: bool = False) -> Iterator[int]:
        """Read `used_bytes` under the lock, and write it back afterwards. Yields the usage file's descriptor."""
        if not self._root.exists():
            logger.warning("The disk cache %s has vanished, and starts again empty", self._root)
            self._create_root()
        with _open_descriptor(self._root / "usage", os.O_RDWR | os.O_CREAT) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            content = os.pread(descriptor, _USAGE.size, 0)
            used_bytes = int.from_bytes(content[:8], "little")
            if should_scan or content != _pack_usage(used_bytes):
                self._scan()
            else:
                self.used_bytes = used_bytes
            try:
                yield descriptor
            finally:
                _write_usage(descriptor, max(0, self.used_bytes))

    def _scan(self) -> None:
        blocks: list[StoredBlock] = []
        (self._root / "partial").unlink(missing_ok=True)
        for directory in self._root.iterdir():
            if _NAME.fullmatch(directory.name):
                blocks += _scan_directory(str(directory))
        self.used_bytes = sum(block.num_bytes for block in blocks)
        self._victims = list_victims(blocks, max(0, self.budget_bytes - OVERHEAD_BYTES))

    def _make_space(self, num_bytes: int) -> bool:
        """Evict until `num_bytes` more fit the budget. Returns False if they never can."""
        while self.used_bytes + num_bytes > self.budget_bytes - OVERHEAD_BYTES:
            if not self._victims:
                self._scan()
                if not self._victims:
                    return num_bytes <= self.budget_bytes - OVERHEAD_BYTES
                continue
            victim = self._victims.popleft()
            self._delete_file(str(victim.id), victim.timestamp)
        return True


def _scan_directory(directory: str) -> Iterator[StoredBlock]:
    tenant = os.path.basename(directory).encode()
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    num_bytes = _round_to_file_system_blocks(status.st_size)
                    yield StoredBlock(id=entry.path, tenant=tenant, num_bytes=num_bytes, timestamp=status.st_mtime_ns)


def _round_to_file_system_blocks(num_bytes: int) -> int:
    return max(1, ceil_div(num_bytes, FILE_SYSTEM_BLOCK_BYTES)) * FILE_SYSTEM_BLOCK_BYTES


def _hash_name(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]


def _build_header(path: str, payload: np.ndarray) -> bytes:
    """The checksum covers the file's name, so that a valid file under another block's name is rejected."""
    checksum = xxh3_128(os.path.basename(path).encode())
    checksum.update(payload.data)
    return _HEADER.pack(MAGIC, payload.nbytes, checksum.digest())


def _pack_usage(used_bytes: int) -> bytes:
    return _USAGE.pack(used_bytes, xxh3_64_intdigest(used_bytes.to_bytes(8, "little")))


def _write_usage(descriptor: int, used_bytes: int) -> None:
    os.pwrite(descriptor, _pack_usage(used_bytes), 0)


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


@contextmanager
def _open_descriptor(path: str | Path, flags: int) -> Iterator[int]:
    descriptor = _open_private(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
