"""Builds the token ids of a trace's prompts, so that two prompts share exactly the prefix that the trace states."""

import json
import random
from array import array
from collections.abc import Sequence

import xxhash

from server.tools.traces.trace import Prompt, TraceRequest

COMMON_VOCAB_SIZE = 30_000  # token ids below this exist in nearly every model
BYTES_PER_TOKEN = 4  # of UTF-8 text, where no tokenizer is used
TABLE_LENGTH = 1 << 16
HASH_BITS = 64


def list_ordinary_token_ids(vocab_size: int) -> range:
    """The lowest ids are left out, because they are often special tokens."""
    stop = min(vocab_size, COMMON_VOCAB_SIZE)
    return range(stop // 50, stop)


def estimate_token_ids(prompt: Prompt) -> list[int]:
    """Return a given prompt's ids. Text is cut into equal pieces, which keeps its prefixes without a tokenizer."""
    if isinstance(prompt, str):
        text = prompt
    elif isinstance(prompt[0], int):
        return prompt
    else:
        text = "".join(json.dumps(message, ensure_ascii=False) for message in prompt)
    data = text.encode(errors="replace")
    return array("i", data + bytes(-len(data) % BYTES_PER_TOKEN)).tolist()


class PromptBuilder:
    """Each span is the digits of its id's hash, followed by a slice of one random table.

    Slicing copies no integer objects, which makes it many times faster than drawing each token.
    """

    def __init__(self, token_ids: Sequence[int], seed: int = 0) -> None:
        """Prompts consist of `token_ids`. Builders with different values of `seed` share no prefixes."""
        self._token_ids = list(token_ids)
        self._seed = seed
        self._table = random.Random(seed).choices(self._token_ids, k=TABLE_LENGTH)
        self._num_digits = HASH_BITS // max(1, len(token_ids).bit_length() - 1)

    def build_prompt(self, index: int, request: TraceRequest) -> list[int]:
        """`index` identifies the request within its trace."""
        if request.prompt is not None:
            return estimate_token_ids(request.prompt)
        prompt: list[int] = []
        for span_id, end in zip(request.span_ids, request.span_ends, strict=True):
            self._append_span(prompt, f"shared {span_id}", end)
        self._append_span(prompt, f"request {index}", request.num_prompt_tokens)
        return prompt

    def _append_span(self, prompt: list[int], key: str, end: int) -> None:
        """Extend `prompt` to `end` tokens with the start of the span that `key` names."""
        digest = xxhash.xxh3_64_intdigest(f"{self._seed} {key}".encode(errors="backslashreplace"))
        offset = digest % TABLE_LENGTH
        for _ in range(min(self._num_digits, end - len(prompt))):
            digest, digit = divmod(digest, len(self._token_ids))
            prompt.append(self._token_ids[digit])
        while len(prompt) < end:
            prompt += self._table[offset : offset + end - len(prompt)]
            offset = 0
