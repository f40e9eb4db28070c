"""Loads a checkpoint onto a back end, and allocates its cache."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch

from cache.common.dtypes import PACKED_KV_BITS
from cache.common.errors import UserError
from cache.tiers.base import Tier
from llama.backends.base import Activations, Backend, Executor, Ops
from llama.backends.op_specs import KVTransform
from llama.cache_config import CacheConfig, build_cache_config
from llama.cache_tiers import TierFactory
from llama.calibration.store import load_calibration
from llama.checkpoint.random_weights import RandomWeights
from llama.checkpoint.weights import CheckpointWeights, Weights, has_int4_weights
from llama.config import ModelConfig
from llama.device import choose_device, get_free_device_memory
from llama.fingerprint import list_checkpoint_files
from llama.full_attention_layers import select_full_attention_layers
from llama.memory_budget import check_min_budget, check_weights_fit, compute_num_pages, format_bytes
from llama.models import read_config
from llama.models.base import Decoder
from llama.options import ModelOptions
from llama.system_resources import (
    check_process_memory_limits,
    describe_process_memory_limits,
    is_out_of_memory,
    limit_malloc_arenas,
)

logger = logging.getLogger(__name__)


class Model(Protocol):
    """A `Decoder`, or any other function of a back end's operations that ends in `Ops.compute_logits`."""

    def forward(self) -> Activations: ...


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A model whose executor is ready to run batches."""

    ops: Ops
    executor: Executor
    cache_config: CacheConfig
    decoder: Model
    budget_bytes: int  # a multiple of the page size
    tiers: tuple[Tier, ...] = ()


def load_model(directory: Path, options: ModelOptions) -> LoadedModel:
    """Raises `UserError` if the checkpoint or `options` is invalid, or if memory runs out."""
    check_process_memory_limits()
    limit_malloc_arenas()
    try:
        return _load_model(directory, options)
    except Exception as error:
        if isinstance(error, UserError) or not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
            raise
        reason = " ".join(str(error).split()) or type(error).__name__
        raise UserError(f"out of memory while loading the model: {reason}{describe_process_memory_limits()}") from None


def create_backend(config: ModelConfig, options: ModelOptions) -> Backend:
    # These imports are lazy: Numba and Triton are slow to import, and Triton comes only with CUDA builds of torch.
    device = choose_device(options.device)
    if options.backend == "reference":
        from llama.backends.reference.backend import create_backend as create_reference_backend

        return create_reference_backend(config, options, device)
    if device.type == "cuda":
        from llama.backends.cuda.backend import create_backend as create_cuda_backend

        return create_cuda_backend(config, options)
    from llama.backends.cpu.backend import create_backend as create_cpu_backend

    return create_cpu_backend(config, options)


def _load_model(directory: Path, options: ModelOptions) -> LoadedModel:
    if options.full_attention_layers is not None and options.cache != "window":
        raise UserError("--full-attention-layers needs --cache window, for the other layers")
    trained_config = read_config(directory)
    ops, executor = create_backend(trained_config, options)
    cache_config = build_cache_config(trained_config, options, ops.default_kv_dtype)
    cache_config.check_visible_ranges()
    config = cache_config.model_config
    if options.cache_budget is not None:
        check_min_budget(options.cache_budget, cache_config.layout)
    tier_factory = TierFactory(directory, cache_config, options, ops.device)
    free_bytes = get_free_device_memory(ops.device)
    if options.random_weights or not has_int4_weights(config, directory):
        # Stored weights may be narrower than the config says, so only 16 bits are counted for them.
        check_weights_fit(config, options, config.dtype if options.random_weights else "bfloat16", free_bytes)

    try:
        options, kv_transforms = _apply_calibration(directory, cache_config, options, ops.device)
        cache_config = build_cache_config(trained_config, options, ops.default_kv_dtype)
        layout = cache_config.layout
        decoder = Decoder(ops, cache_config, _open_weights(directory, cache_config, options, ops.device), kv_transforms)
        executor.capture_graphs(decoder.forward, layout, cache_config.max_context)
    except torch.OutOfMemoryError:
        check_weights_fit(config, options, config.dtype, free_bytes)
        raise UserError(
            f"the weights and the workspace need more than the {format_bytes(free_bytes)} that are free"
        ) from None
    num_pages = compute_num_pages(cache_config, options, ops.device.type, executor.get_free_memory())
    executor.allocate_cache(num_pages)
    return LoadedModel(
        ops=ops,
        executor=executor,
        cache_config=cache_config,
        decoder=decoder,
        budget_bytes=num_pages * layout.page_bytes,
        tiers=tier_factory.create_tiers(executor.cache_pages, cache_config, kv_transforms),
    )


def _apply_calibration(
    directory: Path, cache_config: CacheConfig, options: ModelOptions, device: torch.device
) -> tuple[ModelOptions, dict[int, KVTransform]]:
    """Return `options` with a count of full-attention layers resolved to a list, and a packed KV dtype's transforms."""
    trained_config = cache_config.trained_config
    is_packed = options.kv_dtype in PACKED_KV_BITS
    count = options.full_attention_layers if isinstance(options.full_attention_layers, int) else 0
    if options.random_weights or not trained_config.attention or not (is_packed or count):
        return options, {}
    config = build_cache_config(trained_config, replace(options, full_attention_layers=None)).model_config
    weights = _open_weights(directory, cache_config, options, device)
    calibration = load_calibration(list_checkpoint_files(directory, options), config, weights, cache_config.max_context)
    if count:
        layers = select_full_attention_layers(trained_config, count, calibration.retrieval_scores)
        logger.info("The layers that keep full attention are %s", ",".join(map(str, layers)))
        options = replace(options, full_attention_layers=layers)
    return options, calibration.kv_transforms if is_packed else {}


def _open_weights(directory: Path, cache_config: CacheConfig, options: ModelOptions, device: torch.device) -> Weights:
    if options.random_weights:
        return RandomWeights(cache_config.model_config, device)
    weights = CheckpointWeights(cache_config.trained_config, device, directory)
    weights.check_unused_tensors()
    return weights
