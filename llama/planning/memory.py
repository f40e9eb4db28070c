"""Derives the cache budget that a server would choose on a device with a given amount of memory."""

from dataclasses import dataclass
from typing import Literal

from cache.common.errors import UserError
from llama.memory_budget import compute_num_pages
from llama.options import ModelOptions
from llama.planning.footprint import ModelFootprint

DeviceType = Literal["cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class WorkspaceModel:
    """A back end's memory beside the weights and the cache. A server measures it, and a plan has to estimate it."""

    runtime_bytes: int  # the CUDA context, the libraries and the graphs; on the CPU, the two Python processes
    num_batched_tokens: int  # in the largest step
    num_logit_rows: int


WORKSPACE_MODELS = {
    "cpu": WorkspaceModel(runtime_bytes=768 << 20, num_batched_tokens=528, num_logit_rows=528),
    "cuda": WorkspaceModel(runtime_bytes=1 << 30, num_batched_tokens=2048, num_logit_rows=576),
}
ACTIVATION_BYTES_PER_CHANNEL = 64  # the buffers that are live at once, for each token and element of `hidden_size`


def estimate_workspace_bytes(footprint: ModelFootprint, device_type: DeviceType, memory_bytes: int) -> int:
    """Add up the runtime, the activations, the float32 logits and the int32 block tables of the largest step."""
    model = WORKSPACE_MODELS[device_type]
    cache_config = footprint.cache_config
    config = cache_config.model_config
    layout = cache_config.layout
    num_sequence_pages = min(layout.count_peak_pages(cache_config.max_context), memory_bytes // layout.page_bytes)
    num_table_entries = num_sequence_pages if device_type == "cuda" else 0  # the CPU's tables are not preallocated
    activation_bytes = model.num_batched_tokens * config.hidden_size * ACTIVATION_BYTES_PER_CHANNEL
    return model.runtime_bytes + activation_bytes + 4 * model.num_logit_rows * (config.vocab_size + num_table_entries)


def compute_default_budget(footprint: ModelFootprint, device_type: DeviceType, free_bytes: int) -> int:
    """Return the server's default budget if the weights and the workspace leave `free_bytes`, or 0 if it has none."""
    cache_config = footprint.cache_config
    try:
        num_pages = compute_num_pages(cache_config, ModelOptions(), device_type, max(0, free_bytes))
    except UserError:
        return 0
    return num_pages * cache_config.layout.page_bytes
