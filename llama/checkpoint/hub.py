"""Access to the Hugging Face Hub and its local cache. A snapshot's directory is named after its commit hash."""

import re
from pathlib import Path

import huggingface_hub  # imports its functions on first use, so a local checkpoint doesn't load the HTTP client
from huggingface_hub import constants

from cache.common.errors import UserError

MAX_TIMEOUT_SECONDS = 24 * 60 * 60


def limit_hub_timeouts() -> None:
    """Cap the hub client's timeouts for the whole process, including the downloads that transformers starts.

    A huge HF_HUB_ETAG_TIMEOUT or HF_HUB_DOWNLOAD_TIMEOUT means "no timeout", but the HTTP transport passes it to
    epoll, which raises OverflowError from 2**31 milliseconds on.
    """
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)


def get_snapshot_commit(path: Path) -> str | None:
    """Return the commit hash of the snapshot in a hub cache that `path` is or is within, if there is one."""
    for directory in (path, *path.parents):
        if directory.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", directory.name):
            return directory.name
    return None


def find_cached_snapshot(repository: str, revision: str | None = None) -> Path | None:
    """Return the cached snapshot of `revision` or the main branch, complete or not. Makes no network request."""
    try:
        return Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True)
        )
    except OSError:
        return None
    except ValueError:
        raise UserError(f"{repository!r} is neither a directory nor a hub name") from None


def list_cached_repository(repository: str, commit: str) -> list[str] | None:
    """Return all file names at `commit`, from the listing that `download_snapshot` caches; None if there is none."""
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return [file.path for file in huggingface_hub.get_cached_repo_tree(repository, revision=commit)]
    except CachedRepoTreeNotFoundError:
        return None


def download_snapshot(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    """Download the uncached files that match `patterns`, at `revision` or else at the head of the main branch."""
    try:
        # Raises if the hub is unreachable, where snapshot_download may return a partial cached snapshot.
        huggingface_hub.model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its own errors, its transport's and the disk's
        # The client reports some HTTP errors, such as 403, as a FileNotFoundError with generic text.
        cause = (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error
        reason = " ".join(str(cause).split())
        raise UserError(f"{repository} is not a directory, and downloading it from the hub failed: {reason}") from None
