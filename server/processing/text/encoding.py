"""Encodes text with a `tokenizers` back end, for callers on any thread."""

import ctypes

import tokenizers

LARGE_TEXT_CHARACTERS = 1 << 17
#: Tokenizing takes 200 times a text's size in small allocations, which glibc would never return to the system.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def encode_text(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, this releases the GIL and tracks no offsets.
    token_ids = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    if len(text) > LARGE_TEXT_CHARACTERS and _malloc_trim:
        _malloc_trim(0)
    return token_ids
