"""Captures a step as one CUDA graph for each bucket of batch sizes, and selects the smallest that fits a batch."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from llama.backends.batch import Batch, BatchLimits
from llama.backends.cuda.batch_metadata import SMALL_BATCH_SEQUENCES, BatchLayout, GraphBucket, GraphInputs, Worklist
from llama.backends.cuda.device import CudaDevice

logger = logging.getLogger(__name__)

DECODE_BUCKET_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
PREFILL_BUCKET_SIZES = (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792)


def list_buckets(limits: BatchLimits) -> list[GraphBucket]:
    """Return the buckets in order of increasing cost."""
    buckets = {
        GraphBucket(has_prefill=False, num_tokens=size, num_sequences=size)
        for size in DECODE_BUCKET_SIZES
        if size <= limits.max_num_logit_rows
    }
    for size in (*PREFILL_BUCKET_SIZES, limits.max_num_batched_tokens):
        if size <= limits.max_num_batched_tokens:
            for max_sequences in (SMALL_BATCH_SEQUENCES, limits.max_num_logit_rows):
                num_sequences = min(size, max_sequences, limits.max_num_logit_rows)
                buckets.add(GraphBucket(has_prefill=True, num_tokens=size, num_sequences=num_sequences))
    return sorted(buckets)


class CapturedGraph(NamedTuple):
    layout: BatchLayout
    replay: Callable[[], None]


class GraphSet:
    """The graphs of all buckets, and the array `metadata` from which they all read their batch."""

    def __init__(
        self,
        device: CudaDevice,
        run_step: Callable[[GraphInputs], None],
        worklists: Sequence[Worklist],
        num_table_words: int,
    ) -> None:
        """`run_step` launches a step's kernels. `num_table_words` bounds a batch's block tables and page copies."""
        layouts = [BatchLayout(bucket, worklists) for bucket in list_buckets(device.limits)]
        num_words = max(layout.num_fixed_words for layout in layouts) + num_table_words
        self.metadata = torch.zeros(num_words, dtype=torch.int32, device=device.torch_device)  # an empty batch
        steps = [partial(run_step, GraphInputs(layout, self.metadata)) for layout in reversed(layouts)]
        logger.info("Compiling GPU kernels (slow only the first time for a model's shape)")
        device.compile_kernels(steps)
        replays = reversed(device.capture_graphs(steps))
        self._graphs = [
            CapturedGraph(layout=layout, replay=replay) for layout, replay in zip(layouts, replays, strict=True)
        ]

    def select_graph(self, batch: Batch) -> CapturedGraph:
        num_tokens = len(batch.token_ids)
        num_logit_rows = len(batch.sampling_params)
        is_decode = num_tokens == len(batch.sequences) == num_logit_rows
        num_sequences = max(len(batch.sequences), num_logit_rows)
        for graph in self._graphs:
            bucket = graph.layout.bucket
            is_large_enough = bucket.num_tokens >= num_tokens and bucket.num_sequences >= num_sequences
            if is_large_enough and (is_decode or bucket.has_prefill):
                return graph
        raise ValueError(f"no graph fits a batch of {num_tokens} tokens and {num_sequences} sequences or logit rows")
