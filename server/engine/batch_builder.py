"""Flattens a scheduled step into the arrays that back ends read."""

from array import array
from typing import NamedTuple

import numpy as np

from cache.strategies import PagedKV
from llama.backends.batch import LOGIT_ADJUSTMENT_DTYPE, SAMPLING_PARAMS_DTYPE, Batch
from server.engine.sequence import ScheduledSequence


class _LogitRow(NamedTuple):
    """The fields of SAMPLING_PARAMS_DTYPE, in its order."""

    seed: int = 0
    token_index: int = 0
    target: int = -1
    vocab_size: int = 0
    num_logprobs: int = -1
    first_adjustment: int = 0
    num_adjustments: int = 0
    mask_index: int = -1
    top_k: int = 0
    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    padding: int = 0


assert _LogitRow._fields == SAMPLING_PARAMS_DTYPE.names


def build_batch(step: list[ScheduledSequence], page_copies: list[tuple[int, int]], vocab_size: int) -> Batch:
    """Raises `UserError` if a strategy's visible range exceeds the blocks of a sequence."""
    token_ids: list[int] = []
    sequence_fields: list[int] = []
    first_visible: list[list[int]] = [[] for _ in step[0].sequence.cache_state.tables]
    pages = array("i")
    sampling = _SamplingInputs(vocab_size)
    for scheduled in step:
        sequence = scheduled.sequence
        start = sequence.cache_state.num_computed_tokens
        num_tokens = scheduled.num_tokens + len(scheduled.draft_token_ids)
        sampling.add_sequence(scheduled, first_token_index=len(token_ids))
        sequence_fields += (len(token_ids), num_tokens, start)

        token_ids += sequence.token_ids[start : start + scheduled.num_tokens]
        if sequence.pending_logit_row is not None:
            token_ids.append(~sequence.pending_logit_row)
        token_ids += scheduled.draft_token_ids

        for table, firsts in zip(sequence.cache_state.tables, first_visible, strict=True):
            sequence_fields += (len(pages), table.block_range.num_expired)
            pages += table.pages
            if isinstance(table.strategy, PagedKV):
                firsts += table.strategy.list_first_visible(table.block_range, start, start + num_tokens)
            else:
                firsts += [0] * num_tokens

    return Batch(
        token_ids=np.array(token_ids, np.int32),
        sequences=np.array(sequence_fields, np.int32).reshape(len(step), -1),
        first_visible=np.array(first_visible, np.int32),
        pages=np.frombuffer(pages, np.int32),
        page_copies=page_copies,
        sampling_params=np.array(sampling.logit_rows, SAMPLING_PARAMS_DTYPE),
        logit_adjustments=np.frombuffer(sampling.adjustment_bytes, LOGIT_ADJUSTMENT_DTYPE),
        token_masks=sampling.token_masks,
    )


class _SamplingInputs:
    def __init__(self, vocab_size: int) -> None:
        self.logit_rows: list[_LogitRow] = []
        self.adjustment_bytes = bytearray()
        self.token_masks: list[np.ndarray] = []
        self._vocab_size = vocab_size
        self._adjustment_offsets: dict[int, int] = {}  # by the identity of an array, which several choices may share

    def add_sequence(self, scheduled: ScheduledSequence, first_token_index: int) -> None:
        sequence = scheduled.sequence
        request = sequence.request
        start = sequence.cache_state.num_computed_tokens
        for position in scheduled.scored_positions:
            row = _LogitRow(
                token_index=first_token_index + position - start,
                target=sequence.token_ids[position + 1],
                vocab_size=self._vocab_size,
                num_logprobs=request.prompt_logprobs or 0,
            )
            self.logit_rows.append(row)
        if not scheduled.should_sample:
            return

        state = sequence.sampling_state
        mask_index = -1
        if state.matcher:
            mask_index = len(self.token_masks)
            self.token_masks.append(state.matcher.token_mask)
        for offset in range(scheduled.num_tokens - 1, scheduled.num_tokens + len(scheduled.draft_token_ids)):
            num_generated = start + offset + 1 - sequence.num_prompt_tokens
            adjustments = state.adjustments
            if num_generated < request.min_tokens:
                adjustments = state.get_suppressed_adjustments(request.stop_token_ids)
            row = _LogitRow(
                seed=state.get_seed(num_generated),
                token_index=first_token_index + offset,
                vocab_size=self._vocab_size,
                num_logprobs=-1 if request.logprobs is None else request.logprobs,
                first_adjustment=self._add_adjustments(adjustments),
                num_adjustments=len(adjustments),
                mask_index=mask_index,
                top_k=state.top_k,
                temperature=state.temperature,
                top_p=state.params.top_p,
                min_p=state.params.min_p,
            )
            self.logit_rows.append(row)

    def _add_adjustments(self, adjustments: np.ndarray) -> int:
        """Return the index of the first of `adjustments` in the batch."""
        if not len(adjustments):
            return 0
        if id(adjustments) not in self._adjustment_offsets:
            self._adjustment_offsets[id(adjustments)] = len(self.adjustment_bytes) // adjustments.itemsize
            self.adjustment_bytes += adjustments.tobytes()
        return self._adjustment_offsets[id(adjustments)]
