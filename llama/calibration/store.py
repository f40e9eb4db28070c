"""Keeps each model's calibration in the user's cache directory."""

import logging
from dataclasses import fields
from hashlib import sha256
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from llama.backends.op_specs import KVTransform
from llama.calibration.recorder import Calibration, calibrate_model
from llama.checkpoint.weights import Weights
from llama.config import ModelConfig
from llama.file_cache import read_cache_file, write_cache_file
from llama.fingerprint import describe_processor, hash_file

logger = logging.getLogger(__name__)

CALIBRATION_VERSION = 1  # increment it whenever `calibrate_model` changes its result


def load_calibration(files: list[Path], config: ModelConfig, weights: Weights, max_context: int) -> Calibration:
    """Return the cached calibration of the checkpoint in `files`, or compute and cache it."""
    context = max(max_context, config.trained_context or 0)  # so that lowering --max-context changes nothing
    key = repr(
        [CALIBRATION_VERSION, list(map(hash_file, files)), config.mixers, context, describe_processor(weights.device)]
    )
    path = Path("calibrations", f"{sha256(key.encode()).hexdigest()[:32]}.calibration")
    if payload := read_cache_file(path):
        return _deserialize_calibration(payload)
    logger.info("Calibrating the attention layers (first start only)")
    calibration = calibrate_model(config, weights, context)
    torch.cuda.empty_cache()  # so that the budget includes the memory that the reference back end used
    try:
        write_cache_file(path, _serialize_calibration(calibration))
    except (OSError, RuntimeError) as error:
        logger.warning(
            "The calibration was not cached, so the next start repeats it: %s (XDG_CACHE_HOME sets the directory)",
            error,
        )
    return calibration


def _serialize_calibration(calibration: Calibration) -> bytes:
    tensors = {
        f"{index}.{name}": torch.as_tensor(value).contiguous()
        for index, transform in calibration.kv_transforms.items()
        for name, value in vars(transform).items()
    }
    tensors["retrieval_scores"] = torch.tensor(list(calibration.retrieval_scores.items()), dtype=torch.float64)
    return safetensors.torch.save(tensors)


def _deserialize_calibration(payload: bytes) -> Calibration:
    tensors = safetensors.torch.load(payload)
    retrieval_scores = {int(index): score for index, score in tensors["retrieval_scores"].tolist()}
    kv_transforms = {}
    for index in retrieval_scores:
        values: dict[str, Any] = {field.name: tensors[f"{index}.{field.name}"] for field in fields(KVTransform)}
        values["range_shift"] = int(values["range_shift"])
        kv_transforms[index] = KVTransform(**values)
    return Calibration(kv_transforms=kv_transforms, retrieval_scores=retrieval_scores)
