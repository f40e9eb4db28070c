"""llama.cpp's conventions for the names of GGUF files."""

import re
from collections.abc import Iterable
from pathlib import Path

from cache.common.errors import UserError

_SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_AUXILIARY_FILES = re.compile("imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-")  # calibration data, encoders, drafters


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def list_gguf_splits(path: Path) -> list[Path]:
    """Return all files of the model that `path` is a part of, in order. The first has the metadata."""
    match = _SPLIT_SUFFIX.search(path.name)
    if match is None:
        return [path]
    return [
        path.with_name(_SPLIT_SUFFIX.sub(f"-{index:05}-of-{match[2]}", path.name))
        for index in range(1, max(1, int(match[2])) + 1)
    ]


def list_gguf_models(file_names: Iterable[str]) -> list[Path]:
    """Return the first file of each model among `file_names`, with the shortest names first."""
    paths = [path for path in map(Path, file_names) if path.suffix == ".gguf"]
    models = {list_gguf_splits(path)[0] for path in paths if not _AUXILIARY_FILES.search(path.name)}
    return sorted(models, key=lambda path: (len(path.name), path))


def select_gguf_model(file_names: Iterable[str], quantization: str) -> Path:
    """Return the model whose name has `quantization` as a whole word in any case, so that F16 doesn't select BF16."""
    models = list_gguf_models(file_names)
    pattern = re.compile(rf"(^|[-./]){re.escape(quantization)}[-.]", re.IGNORECASE)
    for path in models:
        if pattern.search(path.as_posix()):
            return path
    available = ", ".join(path.as_posix() for path in models) or "none"
    raise UserError(f"no GGUF file matches {quantization!r}; the repository's GGUF models are: {available}")
