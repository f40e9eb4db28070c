"""Splits bfloat16 weights, without loss, into integers under 2¹⁵, scales for the outputs and inputs, and outliers.

Inputs whose weights are small are scaled down before they are rounded. So a large input that contributes little can't
take the precision of the others in its group.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cache.common.math import ceil_div
from llama.backends.cpu.allocator import BumpAllocator
from llama.backends.cpu.codegen.microkernel import GROUP_SIZE, PANEL_WIDTH
from llama.backends.cpu.codegen.pointers import Pointer
from llama.backends.cpu.formats.int16.outlier_codegen import OUTLIERS_PER_RUN, SPAN_INPUTS

#: The bound on log₂ of an output's RMS after scaling. It minimizes the outliers of real matrices, at about 1%.
MAX_LOG2_RMS = 13.5
MAX_INTEGER = 255 << 7
MAX_OUTLIER_FRACTION = 0.025  # of a matrix's weights; with more, float32 inputs are faster
NUM_SAMPLE_OUTPUTS = 128
ROUNDING_NORM_MARGIN = 8  # rounding a group of inputs adds at most half of this to their L2 norm


class Int16Metadata(NamedTuple):
    outliers: Pointer
    first_outliers: Pointer  # int32 [panel][span]: indices into `outliers`
    input_scales: Pointer  # bfloat16
    max_input_norm: float  # the largest L2 norm of a group of int16 inputs for which no sum overflows


class SlabMetadata(NamedTuple):
    outliers: np.ndarray
    list_lengths: np.ndarray  # [panel][span]
    max_weight_norm: float  # of the integers of any group of one output


class Int16Quantizer:
    """Quantizes one matrix, a slab at a time."""

    def __init__(self, weight: Tensor) -> None:
        sample = weight[:: max(1, len(weight) // NUM_SAMPLE_OUTPUTS)].float()
        magnitudes = F.normalize(sample, p=1, eps=1e-30).abs().mean(0).clamp_min(1e-30)
        exponents = (magnitudes / magnitudes.median()).log2().round()
        self._input_scales = F.pad(exponents, (0, -len(exponents) % GROUP_SIZE)).exp2()
        _, _, is_outlier = self._quantize_rows(sample)
        self.is_beneficial = float(is_outlier.mean()) <= MAX_OUTLIER_FRACTION

    def quantize_slab(self, slab: Tensor) -> tuple[Tensor, Tensor, SlabMetadata]:
        """Return `slab` [num_panels, 32, num_groups, 64] as int16, its scales [num_panels, 32, 1], and its metadata."""
        rows = slab.flatten(2).contiguous()
        integers, scales, is_outlier = self._quantize_rows(rows)
        outlier_indices = np.flatnonzero(is_outlier)
        integers.numpy().ravel()[outlier_indices] = 0
        outliers, list_lengths = _list_outliers(rows, outlier_indices)
        max_weight_norm = float(integers.view(-1, GROUP_SIZE).norm(dim=1).max())
        metadata = SlabMetadata(outliers=outliers, list_lengths=list_lengths, max_weight_norm=max_weight_norm)
        return integers.short().view(slab.shape), scales, metadata

    def pack_metadata(self, allocator: BumpAllocator, slabs: list[SlabMetadata]) -> Int16Metadata:
        outliers = np.concatenate([slab.outliers for slab in slabs])
        # The last panel prefetches the list that follows it, so an empty one is appended.
        first_outliers = np.concatenate([[0], *(slab.list_lengths for slab in slabs), [0]]).cumsum()
        max_weight_norm = max(1.0, *(slab.max_weight_norm for slab in slabs))
        return Int16Metadata(
            outliers=allocator.copy_tensor(torch.from_numpy(outliers), torch.int32),
            first_outliers=allocator.copy_tensor(torch.from_numpy(first_outliers), torch.int32),
            input_scales=allocator.copy_tensor(self._input_scales, torch.bfloat16),
            max_input_norm=float(min(2**15, 2**31 / max_weight_norm) - ROUNDING_NORM_MARGIN),
        )

    def _quantize_rows(self, rows: Tensor) -> tuple[Tensor, Tensor, np.ndarray]:
        """Return the integers as floats, the scale of each row, and the mask of the outliers."""
        exact = rows / self._input_scales[: rows.shape[-1]]
        rms = (exact.norm(dim=-1, keepdim=True) / rows.shape[-1] ** 0.5).clamp(1e-15, 1e15)
        scales = (rms.log2() - MAX_LOG2_RMS).ceil().exp2()
        integers = exact.div_(scales).round().clamp_(-MAX_INTEGER, MAX_INTEGER)
        return integers, scales, integers.numpy() != exact.numpy()


def _list_outliers(rows: Tensor, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one list for each panel and span, padded with zeros to whole runs and concatenated, and their lengths.

    A list visits the outputs round-robin, because each product depends on the previous one to the same sum.
    """
    outputs, inputs = np.divmod(indices, rows.shape[2])
    bits = rows.view(torch.int16).numpy().ravel()[indices].astype(np.int32)
    outliers = bits << 16 | inputs % SPAN_INPUTS * PANEL_WIDTH + outputs % PANEL_WIDTH
    num_spans = ceil_div(rows.shape[2], SPAN_INPUTS)
    ranks_in_output = np.arange(len(outputs)) - np.searchsorted(outputs, outputs)
    list_indices = outputs // PANEL_WIDTH * num_spans + inputs // SPAN_INPUTS
    lengths = np.bincount(list_indices, minlength=len(rows) * num_spans)
    padding = -lengths % OUTLIERS_PER_RUN
    ordered = outliers[np.lexsort((ranks_in_output, list_indices))]
    return np.insert(ordered, lengths.cumsum().repeat(padding), 0), lengths + padding
