"""N-gram speculative decoding: proposes the tokens that followed an earlier occurrence of a sequence's last tokens."""

import sys
from itertools import cycle, islice

MAX_SEARCHED_TOKENS = 8192
MAX_MATCH_LENGTH = 5  # a draft is as long as its match, since a longer match is more likely to continue


class NgramProposer:
    def __init__(self, token_ids: list[int]) -> None:
        """The caller keeps `token_ids` and appends generated tokens to it."""
        self._token_ids = token_ids
        self._text = ""  # one character for each token, because `str.rfind` is fast
        self._num_indexed_tokens = 0

    def propose(self, max_tokens: int, length_reduction: int = 0) -> tuple[int, ...]:
        """Return up to `max_tokens` draft tokens: the longest match's length minus `length_reduction`."""
        token_ids = self._token_ids
        new_ids = token_ids[max(self._num_indexed_tokens, len(token_ids) - MAX_SEARCHED_TOKENS) :]
        text = (self._text + "".join(chr(token_id % sys.maxunicode) for token_id in new_ids))[-MAX_SEARCHED_TOKENS:]
        self._text = text
        self._num_indexed_tokens = len(token_ids)

        match_length = 0
        match_end = len(text) - 1  # of the latest of the longest matches
        while match_length < MAX_MATCH_LENGTH and (start := text.rfind(text[-1 - match_length :], 0, match_end)) >= 0:
            match_length += 1
            match_end = start + match_length
        first = len(token_ids) - len(text) + match_end
        num_tokens = min(max_tokens, max(0, match_length - length_reduction))
        return tuple(islice(cycle(token_ids[first : first + num_tokens]), num_tokens))
