"""The kernels' view of a `Batch`, and of activations."""

from typing import NamedTuple

from llama.backends.batch import (
    FIRST_POSITION,
    FIRST_TOKEN,
    SAMPLING_PARAMS_DTYPE,
    SAMPLING_PARAMS_WORDS,
    get_word_offset,
)
from llama.backends.cpu.codegen.pointers import Address, Pointer, jit_inline

COUNT_TASKS = -1  # the task index for which a kernel returns its number of tasks
TOKEN_INDEX = get_word_offset(SAMPLING_PARAMS_DTYPE, "token_index")


class BatchMetadata(NamedTuple):
    """The arrays are those of `Batch`. On the host, each pointer is an integer address."""

    num_tokens: int
    num_sequences: int
    num_logit_rows: int
    sequence_stride: int  # the number of columns in `sequences`
    page_bytes: int
    token_ids: Pointer
    sequence_indices: Pointer  # [num_tokens], into `sequences`
    sequences: Pointer
    first_visible: Pointer
    pages: Pointer
    sampling_params: Pointer
    logit_adjustments: Pointer
    token_masks: Pointer
    cache: Pointer  # [num_pages, page_bytes]
    non_finite_flags: Pointer  # [num_sequences], zero at the start of the step


EMPTY_BATCH = BatchMetadata._make([0] * len(BatchMetadata._fields))

#: Gives the fields their types for compilation. Kernels read every array except `cache` as int32 words.
BATCH_PROTOTYPE = BatchMetadata._make(
    Address(0, "int32") if hint is Pointer else 0 for hint in BatchMetadata.__annotations__.values()
)._replace(cache=Address(0, "int8"))


class MatrixView(NamedTuple):
    """A row-major matrix of float32 activations."""

    data: Pointer
    stride: int  # in elements


@jit_inline
def get_row(matrix: MatrixView, row: int) -> Pointer:
    return matrix.data + row * matrix.stride


@jit_inline
def get_sequence_fields(batch: BatchMetadata, sequence_index: int) -> Pointer:
    return batch.sequences + sequence_index * batch.sequence_stride


@jit_inline
def get_logit_token_index(batch: BatchMetadata, logit_row: int) -> int:
    token_index: int = batch.sampling_params[logit_row * SAMPLING_PARAMS_WORDS + TOKEN_INDEX]
    return token_index


@jit_inline
def get_position(batch: BatchMetadata, token_index: int) -> int:
    fields = get_sequence_fields(batch, batch.sequence_indices[token_index])
    position: int = fields[FIRST_POSITION] + token_index - fields[FIRST_TOKEN]
    return position


@jit_inline
def get_first_visible(batch: BatchMetadata, strategy_index: int, token_index: int) -> int:
    position: int = batch.first_visible[strategy_index * batch.num_tokens + token_index]
    return position
