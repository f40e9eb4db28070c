"""Finds a checkpoint's files, and downloads those that are missing."""

import fnmatch
import glob
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from cache.common.errors import UserError
from llama.checkpoint import hub
from llama.checkpoint.gguf_names import is_gguf, list_gguf_models, list_gguf_splits, select_gguf_model

CONFIG_FILES = ["config.json", "generation_config.json", "hf_quant_config.json"]
SLOW_TOKENIZER_FILES = ["tokenizer.model", "vocab.json", "merges.txt"]  # tokenizer.json supersedes these
TOKENIZER_FILES = [
    "tokenizer.json",
    *SLOW_TOKENIZER_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
CHAT_TEMPLATES_PATTERN = "additional_chat_templates/*.jinja"
WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]  # in order of preference; each may be sharded


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode_special_float)
    except OSError as error:
        raise UserError(f"can't read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object")
    return content


def _decode_special_float(mapping: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(mapping["__float__"])) if mapping.keys() == {"__float__"} else mapping


def list_weight_files(directory: Path) -> list[Path]:
    """Return the files that should contain the weights, or none if `directory` has no weight file and no index."""
    if is_gguf(directory):
        return list_gguf_splits(directory)
    for name in WEIGHT_FILES:
        if (directory / name).exists():
            return [directory / name]
        if (index := directory / f"{name}.index.json").exists():
            shards = read_json(index).get("weight_map")
            if not isinstance(shards, dict) or not all(
                isinstance(shard, str) and shard == Path(shard).name for shard in shards.values()
            ):
                raise UserError(f"{index} must have a weight_map that names files in its own directory")
            return [directory / shard for shard in sorted(set(shards.values()))]
    return []


def fetch_checkpoint(
    model: str, *, revision: str | None = None, weights: bool = False, tokenizer: bool = False
) -> Path:
    """Return a checkpoint's directory, with its configs and the requested parts. A local path is returned as is.

    A hub repository must have a config.json, unless only `tokenizer` is set. A complete cached snapshot is returned
    without network access, and a partial one is completed. `revision` is a branch, a tag or a commit.
    For REPO:QUANT the result is a GGUF file, which has all parts.
    """
    path = Path(model).expanduser()
    if path.exists():
        if revision:
            raise UserError(f"--revision {revision} applies to a hub repository, and {model} is a local path")
        return path
    repository, separator, quantization = model.partition(":")
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or is_gguf(Path(repository)):
        raise UserError(f"{model} does not exist")
    if separator:
        return _fetch_gguf(repository, quantization, revision)

    patterns = CONFIG_FILES + ([*TOKENIZER_FILES, CHAT_TEMPLATES_PATTERN] if tokenizer else [])
    needs_config = weights or not tokenizer
    cached = hub.find_cached_snapshot(model, revision)
    if cached and not _has_required_files(cached, needs_config, weights):
        cached = None
    if cached and _list_missing_files(model, cached, patterns) == []:
        return cached
    try:
        directory = hub.download_snapshot(model, patterns, cached.name if cached else revision)
    except UserError:
        # Other clients cache files without the repository's listing. Offline, such a snapshot can't be verified.
        if cached is None or _list_missing_files(model, cached, patterns) is not None:
            raise
        if tokenizer and not any((cached / name).exists() for name in ("tokenizer.json", *SLOW_TOKENIZER_FILES)):
            raise
        return cached
    if needs_config and not (directory / "config.json").exists():
        gguf_models = list_gguf_models(hub.list_cached_repository(model, directory.name) or [])
        advice = f"; select a GGUF file as {model}:QUANT: {', '.join(map(str, gguf_models))}" if gguf_models else ""
        raise UserError(f"the hub repository {model} has no config.json{advice}")
    if weights and not _has_weights(directory):
        _download_weights(model, directory)
    return directory


def _fetch_gguf(repository: str, quantization: str, revision: str | None) -> Path:
    """Return the first split of the model. If all its splits are cached, this makes no network request."""
    if cached := hub.find_cached_snapshot(repository, revision):
        with suppress(UserError):
            path = cached / select_gguf_model(_list_repository_files(repository, cached), quantization)
            if all(split.exists() for split in list_gguf_splits(path)):
                return path
    directory = hub.download_snapshot(repository, [], revision)
    try:
        relative_path = select_gguf_model(_list_repository_files(repository, directory), quantization)
    except UserError as error:
        raise UserError(f"{repository}: {error}") from None
    patterns = [glob.escape(split.as_posix()) for split in list_gguf_splits(relative_path)]
    return hub.download_snapshot(repository, patterns, directory.name) / relative_path


def _list_repository_files(repository: str, directory: Path) -> list[str]:
    """Return the names in the cached listing, or the cached GGUF files if another client left no listing."""
    names = hub.list_cached_repository(repository, directory.name)
    return names or [path.relative_to(directory).as_posix() for path in directory.rglob("*.gguf")]


def _has_weights(directory: Path) -> bool:
    files = list_weight_files(directory)
    return bool(files) and all(file.exists() for file in files)


def _has_required_files(directory: Path, needs_config: bool, needs_weights: bool) -> bool:
    if needs_config and not (directory / "config.json").exists():
        return False
    return not needs_weights or _has_weights(directory)


def _list_missing_files(model: str, directory: Path, patterns: list[str]) -> list[str] | None:
    """Return the repository's files that match `patterns` and are not in `directory`; None if no listing is cached."""
    names = hub.list_cached_repository(model, directory.name)
    if names is None:
        return None
    if "tokenizer.json" in names:
        patterns = [pattern for pattern in patterns if pattern not in SLOW_TOKENIZER_FILES]
    return [name for pattern in patterns for name in fnmatch.filter(names, pattern) if not (directory / name).exists()]


def _download_weights(model: str, directory: Path) -> None:
    """Download the preferred weight format that the repository has. The index, if any, names the shards."""
    commit = directory.name  # the branch may have moved since the config was downloaded
    candidates = [name + suffix for name in WEIGHT_FILES for suffix in ("", ".index.json")]
    names = hub.list_cached_repository(model, commit) or []
    if available := [name for name in candidates if name in names]:
        hub.download_snapshot(model, available[:1], commit)
        if shards := [glob.escape(file.name) for file in list_weight_files(directory) if not file.exists()]:
            hub.download_snapshot(model, shards, commit)
