"""Identifies everything other than the tokens that the bytes of a cached block depend on.

The disk cache uses a block only under the fingerprint that it was written with. The release is not a part of it, so a
change to how a back end lays out or scales its state must change `STATE_FORMATS`.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from hashlib import file_digest, sha256
from pathlib import Path

import torch
from xxhash import xxh3_128

from cache.strategies import CacheStrategy, PagedKV
from llama.backends.op_specs import KVTransform
from llama.cache_config import NUM_CHECKED_POSITIONS, CacheConfig
from llama.checkpoint.download import list_weight_files
from llama.checkpoint.gguf_names import is_gguf
from llama.full_attention_layers import list_marked_layers
from llama.options import ModelOptions

STATE_FORMATS = {"reference": "reference-1", "cpu": "cpu-1", "cuda": "cuda-1"}


def list_checkpoint_files(directory: Path, options: ModelOptions) -> list[Path]:
    if is_gguf(directory):
        return list_weight_files(directory)
    config_file = directory / "config.json" if directory.is_dir() else directory
    return [config_file] if options.random_weights else [config_file, *sorted(list_weight_files(directory))]


def compute_fingerprint(
    files: list[Path],
    cache_config: CacheConfig,
    options: ModelOptions,
    device: torch.device,
    kv_transforms: Mapping[int, KVTransform],
) -> bytes:
    """`files` are hashed whole, since an edit need not change a file's size or modification time."""
    kv_mixers = cache_config.model_config.kv_mixers
    description: dict[str, object] = {
        "files": [hash_file(file) for file in files],
        "random_ssm": options.ssm if options.random_weights else None,
        "long_rope": any(mixer.rope and mixer.rope.uses_long_factor for mixer in kv_mixers),
        "weights": options.weights,
        "state_format": STATE_FORMATS["reference" if options.backend == "reference" else device.type],
        "processor": describe_processor(device),
        "page_bytes": cache_config.layout.page_bytes,
        "strategies": [_describe_strategy(strategy) for strategy in cache_config.layout.strategies],
    }
    # An optional key is absent where it doesn't apply, so that it changes no other fingerprint.
    if kv_transforms:
        description["kv_transforms"] = [_hash_transform(kv_transforms[index]) for index in sorted(kv_transforms)]
    if full_attention_layers := list_marked_layers(cache_config.model_config):
        description["full_attention_layers"] = full_attention_layers
    return sha256(json.dumps(description, sort_keys=True, default=repr).encode()).digest()


def describe_processor(device: torch.device) -> str:
    """Processors round differently, also when they derive the scales of a quantized KV format from the weights."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()


def hash_file(file: Path) -> str:
    with file.open("rb") as opened:
        return file_digest(opened, xxh3_128).hexdigest()


def _hash_transform(transform: KVTransform) -> str:
    content = b"".join(tensor.float().numpy().tobytes() for tensor in transform.tensors.values())
    return xxh3_128(content, seed=transform.range_shift).hexdigest()


def _describe_strategy(strategy: CacheStrategy) -> dict[str, object]:
    description: dict[str, object] = {"class": type(strategy).__name__, "fields": asdict(strategy)}
    if isinstance(strategy, PagedKV):  # a plug-in's code can change while its name and fields don't
        first_visible = map(strategy.get_first_visible, range(NUM_CHECKED_POSITIONS))
        description["visible"] = [strategy.num_sinks, *first_visible]
    return description
