"""Incremental detokenization, and the matching of stop strings."""

import codecs
from collections.abc import Sequence

from server.processing.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Returns whole characters only, so a character that is incomplete at the end of a completion never appears."""

    def __init__(self, tokenizer: Tokenizer, hidden_token_ids: frozenset[int] = frozenset()) -> None:
        self.tokenizer = tokenizer
        self._hidden_token_ids = hidden_token_ids
        self._decoder = _Utf8Decoder("replace")

    def decode_token(self, token_id: int) -> str:
        """Return the text that the next token, `token_id`, completes."""
        if token_id in self._hidden_token_ids:
            return ""
        return self._decoder.decode(self.tokenizer.get_token_bytes(token_id))

    def get_hidden_text(self, token_id: int) -> str:
        """Return the text of a special token that `decode_token` omits, and an empty string for any other."""
        return self.tokenizer.special_texts.get(token_id, "") if token_id in self._hidden_token_ids else ""


class StopStringMatcher:
    """Searches streamed text for the first of `strings`. `pending_text` is a suffix that may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._first_characters = frozenset(string[0] for string in strings)
        self.pending_text = ""
        self.matched_string: str | None = None

    def add_text(self, text: str, can_match: bool = True) -> tuple[str, str | None]:
        """Return the text that can be emitted, and the text after the match, which is None if nothing matched.

        Unless `can_match` is set, a string that ends within `text` is ignored.
        """
        min_end = len(self.pending_text) + 1
        text = self.pending_text + text
        self.pending_text = ""
        if self._first_characters.isdisjoint(text):
            return text, None
        starts = {string: text.find(string, max(0, min_end - len(string))) for string in self._strings}
        matches = [(start, start + len(string)) for string, start in starts.items() if start >= 0]
        if matches and can_match:
            start, end = min(matches)
            self.matched_string = text[start:end]
            return text[:start], text[end:]
        start = min(_find_partial_match(text, string) for string in self._strings)
        self.pending_text = text[start:]
        return text[:start], None


class StopChecker:
    """Ends a completion's text before a stop string. One that contains a special token matches even if it is hidden."""

    def __init__(self, stop_strings: Sequence[str], detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._special_strings = list(filter(detokenizer.tokenizer.special_pattern.search, stop_strings))
        self._visible_matcher = StopStringMatcher(stop_strings)
        self._special_matcher = StopStringMatcher(self._special_strings)
        self._is_visible: list[bool] = []  # for each pending character of `_special_matcher`
        #: Visible text that may be the start of a stop string.
        self.pending_text = ""

    def add_token(self, token_id: int, text: str, can_match: bool = True) -> tuple[str, str | None]:
        """Take a token and its visible `text`. Return the text to emit, and the stop string that matched, if any."""
        hidden_text = self._detokenizer.get_hidden_text(token_id)
        if not any(hidden_text in string for string in self._special_strings):
            hidden_text = ""

        # Each matcher withholds a suffix of the visible text: from its match on, or from a partial match on.
        buffered_length = len(self._visible_matcher.pending_text) + len(text)
        released_text, visible_remainder = self._visible_matcher.add_text(text, can_match)
        visible_length = buffered_length - len(released_text)
        self._is_visible += [True] * len(text) + [False] * len(hidden_text)
        released_text, special_remainder = self._special_matcher.add_text(text + hidden_text, can_match)
        del self._is_visible[: len(released_text)]
        candidates = [
            (visible_remainder is not None, visible_length, self._visible_matcher),
            (special_remainder is not None, sum(self._is_visible), self._special_matcher),
        ]
        is_match, withheld_length, matcher = max(candidates, key=lambda candidate: candidate[:2])

        text = self.pending_text + text
        end = len(text) - withheld_length
        self.pending_text = "" if is_match else text[end:]
        return text[:end], matcher.matched_string


def _find_partial_match(text: str, string: str) -> int:
    """Return the start of the longest suffix of `text` that is a proper prefix of `string`."""
    start = text.find(string[0], max(0, len(text) - len(string) + 1))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return len(text) if start < 0 else start
