"""Non-finite rows of the token embedding. Integer weight formats can't represent them, so they are tracked by id."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from llama.backends.op_specs import LinearSpec
from llama.backends.quantized_weights import Int4Weight, Weight, map_rows

MASKED_LOGIT = -1e30  # finite, so that it flags no sequence


def is_finite(tensor: Weight) -> bool:
    """Return whether all elements are finite. `aminmax` propagates NaN, and needs no temporary of the same size."""
    if isinstance(tensor, Int4Weight):
        return is_finite(tensor.scales) and is_finite(tensor.offsets)
    return tensor.numel() == 0 or all(bound.isfinite() for bound in tensor.aminmax())


class NonFiniteTokens:
    """The ids whose embedding has a NaN or an infinity. They affect only the sequences that contain them."""

    def __init__(self) -> None:
        self._token_ids = np.empty(0, np.int64)

    def mask_rows(self, spec: LinearSpec) -> LinearSpec:
        """Record and zero the non-finite rows of an embedding. A tied head gives those ids a probability of zero."""
        if not spec.is_embedding or is_finite(spec.weight):
            return spec
        values = spec.weight if isinstance(spec.weight, Tensor) else spec.weight.scales + spec.weight.offsets
        is_masked = ~values.isfinite().all(1)
        self._token_ids = np.flatnonzero(is_masked.cpu().numpy())
        weight = map_rows(spec.weight, lambda rows: rows.masked_fill(is_masked[:, None], 0))
        return replace(spec, weight=weight, bias=torch.where(is_masked, MASKED_LOGIT, 0.0))

    def flag_sequences(self, token_ids: np.ndarray, sequence_indices: np.ndarray, flags: np.ndarray) -> None:
        """Set `flags` [num_sequences] at `sequence_indices` [num_tokens], where `token_ids` has a recorded id."""
        if len(self._token_ids):
            flags[sequence_indices[np.isin(token_ids, self._token_ids)]] = True
