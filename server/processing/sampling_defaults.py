"""The default sampling values that a checkpoint gives in generation_config.json, or in a GGUF file's metadata."""

import logging
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cache.common.errors import UserError
from llama.checkpoint.download import read_json
from llama.checkpoint.gguf_names import is_gguf
from server.options import GenerationConfigName
from server.processing.schemas import SamplingFields

logger = logging.getLogger(__name__)

SAMPLING_KEYS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_GGUF_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}  # those that GGUF names differently


def load_sampling_defaults(directory: Path, generation_config: GenerationConfigName) -> dict[str, float]:
    """Return and log the defaults that apply under the option `generation_config`."""
    if generation_config == "none":
        return {}
    defaults = read_sampling_defaults(directory)
    if defaults:
        values = ", ".join(f"{key} {value:g}" for key, value in defaults.items())
        source = directory.name if is_gguf(directory) else "generation_config.json"
        logger.info("Sampling defaults from %s: %s. --generation-config none ignores them.", source, values)
    return defaults


def read_sampling_defaults(directory: Path) -> dict[str, float]:
    """Return values for the request fields of the same names. `"do_sample": false` is a temperature of 0."""
    path = directory if is_gguf(directory) else directory / "generation_config.json"
    if not path.exists():
        return {}
    config = _read_gguf_sampling_values(path) if is_gguf(path) else read_json(path)
    defaults = {key: config[key] for key in SAMPLING_KEYS if config.get(key) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    try:
        fields = SamplingFields.model_validate(defaults, strict=False)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(
            f"{path}: {detail['loc'][0]} is {detail['input']!r}: {detail['msg']}; "
            "--generation-config none ignores the file's sampling values"
        ) from None
    return {key: getattr(fields, key) for key in defaults}


def _read_gguf_sampling_values(path: Path) -> dict[str, Any]:
    from llama.checkpoint.gguf_file import read_gguf  # other checkpoints don't need the gguf package

    metadata = read_gguf(path).metadata.values
    return {key: metadata.get(f"general.sampling.{_GGUF_KEYS.get(key, key)}") for key in SAMPLING_KEYS}
