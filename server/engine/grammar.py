"""Structured output: token masks that keep a completion within a grammar, from llguidance."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from cache.common.errors import UserError
from cache.common.math import ceil_div

MAX_CACHED_GRAMMARS = 8  # compiling a large one delays a step, and clients tend to repeat a few
MAX_LEXER_STATES = 50_000  # a state takes up to 2 kB
LEXER_STATES_PER_BYTE = 4  # added to that limit for each byte of output that is replayed
# llguidance checks these for each token, and its defaults fail in mid-output on schemas within the API's limits: an
# optional property takes 4 items of a row, and an array in an enum takes 1. They also bound the time for one mask.
MAX_ITEMS_PER_ROW = 1 << 16
MAX_ITEMS_PER_STEP = 1 << 20
LEXER_FUEL_PER_STEP = 1 << 21


class GrammarMatcher:
    """One completion's position in its grammar. `token_mask` and `is_complete` describe the next token."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, rebuild_matcher: Callable[[list[int]], LLMatcher]) -> None:
        """`rebuild_matcher` returns a new matcher that has consumed the given tokens."""
        self._matcher = matcher
        self._rebuild_matcher = rebuild_matcher
        self._token_ids: list[int] = []
        self._num_mask_words = ceil_div(vocab_size, 32)
        self._update_mask()

    def accept_token(self, token_id: int) -> None:
        self._token_ids.append(token_id)
        self._matcher.consume_token(token_id)
        self._update_mask()

    def _update_mask(self) -> None:
        self._compute_mask()
        if self._matcher.is_error() and self._token_ids:
            # The lexer caches the states of every token that it has tried, and fails when that cache is full. A replay
            # creates only the states of the accepted tokens. Any other error recurs.
            self._matcher = self._rebuild_matcher(self._token_ids)
            self._compute_mask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise UserError(f"the grammar failed: {reason}")

    def _compute_mask(self) -> None:
        self.is_complete = self._matcher.is_stopped()
        self.token_mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._num_mask_words]


class GrammarCompiler:
    def __init__(self, tokenizer_json: str | None, vocab_size: int, eos_token_ids: tuple[int, ...]) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_token_ids = [token_id for token_id in eos_token_ids if token_id < vocab_size]
        self._compile_cached = lru_cache(MAX_CACHED_GRAMMARS)(self._compile)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        if self._tokenizer_json is None:
            raise UserError("a grammar needs a tokenizer")
        try:
            return LLTokenizer(self._tokenizer_json, self._vocab_size, self._eos_token_ids or None)
        except ValueError as error:
            raise UserError(f"grammars don't work with this tokenizer: {error}") from None

    def compile(self, grammar: str) -> Callable[[], GrammarMatcher]:
        """Return a function that creates a matcher at the start of `grammar`, or raise `UserError`."""
        matcher = self._compile_cached(grammar)

        def create_matcher() -> GrammarMatcher:
            return GrammarMatcher(matcher.deep_copy(), self._vocab_size, partial(self._build_matcher, grammar))

        create_matcher()  # so that an error is raised here, and not in a step
        return create_matcher

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = self._build_matcher(grammar, [])
        matcher.compute_bitmask()  # copies inherit what this builds
        return matcher

    def _build_matcher(self, grammar: str, token_ids: list[int]) -> LLMatcher:
        """Return a matcher for `grammar` that has consumed `token_ids`."""
        limits = LLParserLimits(
            max_items_in_row=MAX_ITEMS_PER_ROW,
            step_max_items=MAX_ITEMS_PER_STEP,
            step_lexer_fuel=LEXER_FUEL_PER_STEP,
            max_lexer_states=MAX_LEXER_STATES + LEXER_STATES_PER_BYTE * len(self._tokenizer.decode_bytes(token_ids)),
        )
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if token_ids:
            matcher.consume_tokens(token_ids)
        return matcher
