"""Creates the cache tiers that the options call for."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from cache.common.errors import UserError
from cache.layout import CacheLayout
from cache.tiers.base import Tier
from cache.tiers.disk import DiskTier
from cache.tiers.disk_store import OVERHEAD_BYTES, DiskStore, compute_file_bytes
from cache.tiers.host import HostTier
from llama.backends.op_specs import KVTransform
from llama.backends.page_io import create_page_io
from llama.cache_config import CacheConfig
from llama.fingerprint import compute_fingerprint, list_checkpoint_files
from llama.options import ModelOptions
from llama.system_resources import get_available_memory

logger = logging.getLogger(__name__)


class TierFactory:
    """Construct it before the weights are read, so that a wrong option fails early."""

    def __init__(self, directory: Path, cache_config: CacheConfig, options: ModelOptions, device: torch.device) -> None:
        _check_options(options, cache_config.layout, device)
        self._options = options
        self._store = None
        if options.disk_cache is not None:
            try:
                self._store = DiskStore(Path(options.disk_cache).expanduser().absolute(), options.disk_cache_budget)
            except OSError as error:
                raise UserError(f"--disk-cache {options.disk_cache} can't be used: {error}") from None
            self._files = list_checkpoint_files(directory, options)
            self._change_times = _list_change_times(self._files)

    def create_tiers(
        self, cache_pages: Tensor, cache_config: CacheConfig, kv_transforms: Mapping[int, KVTransform]
    ) -> tuple[Tier, ...]:
        """Call this after the weights have been read, with the results of calibration. The fastest tier is first."""
        page_io = create_page_io(cache_pages)
        tiers: list[Tier] = []
        if self._options.host_cache_budget:
            tiers.append(HostTier(page_io, self._options.host_cache_budget))
        if self._store:
            fingerprint = compute_fingerprint(
                self._files, cache_config, self._options, cache_pages.device, kv_transforms
            )
            if _list_change_times(self._files) != self._change_times:
                raise UserError("the checkpoint's files changed while they were being loaded; start again")
            logger.info("Disk cache: %s, with the fingerprint %s", self._options.disk_cache, fingerprint[:6].hex())
            tiers.append(DiskTier(self._store, cache_config.layout, page_io, fingerprint))
        return tuple(tiers)


def _list_change_times(files: list[Path]) -> list[int | None]:
    """A missing file is left for the loader to report."""
    return [file.stat().st_ctime_ns if file.exists() else None for file in files]


def _check_options(options: ModelOptions, layout: CacheLayout, device: torch.device) -> None:
    if not options.prefix_cache and (options.disk_cache is not None or options.host_cache_budget):
        raise UserError(
            "--disk-cache and --host-cache-budget extend the prefix cache, which --no-prefix-cache disables"
        )
    if options.disk_cache == "":
        raise UserError("--disk-cache must name a directory")
    block_bytes = [block.num_pages * layout.page_bytes for block in layout.blocks]
    if options.disk_cache_budget is not None:
        if options.disk_cache is None:
            raise UserError("--disk-cache-budget needs --disk-cache, to name the directory")
        min_bytes = OVERHEAD_BYTES + sum(map(compute_file_bytes, block_bytes))
        _check_min_budget("--disk-cache-budget", options.disk_cache_budget, min_bytes)
    if options.host_cache_budget:
        if device.type != "cuda":
            raise UserError("--host-cache-budget needs a GPU; on the CPU, raise --cache-budget instead")
        _check_min_budget("--host-cache-budget", options.host_cache_budget, sum(block_bytes))
        available_bytes = int(get_available_memory() * options.host_share)
        if options.host_cache_budget > available_bytes:
            raise UserError(
                f"--host-cache-budget is {options.host_cache_budget:,} bytes, and {available_bytes:,} are available"
            )


def _check_min_budget(flag: str, budget_bytes: int, min_bytes: int) -> None:
    if budget_bytes < min_bytes:
        raise UserError(f"{flag} is {budget_bytes:,} bytes, and the state of one block of tokens needs {min_bytes:,}")
