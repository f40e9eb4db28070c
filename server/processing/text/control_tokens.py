"""Encodes a chat so that only its template writes control tokens, and the request's strings stay text.

Before rendering, `TextEscaper` replaces each character of the request that could delimit a control token with an escape
sequence. Any control token in the rendered text is then the template's, however the template trims, splits or joins the
strings. `ControlTokenEncoder` replaces those with private aliases, unescapes the rest, and encodes the result with a
tokenizer that has only the aliases as control tokens.
"""

import re
import secrets
import string
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import Any

import tokenizers

from server.processing.text.encoding import encode_text

NUM_NONCE_DIGITS = 15


def compile_literals(literals: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern for the longest of `literals`. It is a trie, so search time doesn't grow with their number."""

    def build_trie(suffixes: list[str]) -> str:
        prefix = commonprefix(suffixes)  # noqa: RUF071 (these are not paths)
        remainders = [suffix[len(prefix) :] for suffix in suffixes if suffix != prefix]
        branches = [build_trie(list(group)) for _, group in groupby(remainders, key=lambda suffix: suffix[0])]
        if prefix in suffixes:
            branches.append("")
        return f"{re.escape(prefix)}(?:{'|'.join(branches)})"

    unique_literals = sorted(set(literals) - {""})
    return re.compile(build_trie(unique_literals) if unique_literals else "(?!)")


class ControlTokenEncoder:
    """The control tokens of one chat template. It is immutable, so threads can share it."""

    def __init__(self, backend: tokenizers.Tokenizer, control_ids: Collection[int]) -> None:
        self._backend = backend
        self._added_tokens = backend.get_added_tokens_decoder()
        self._ids_by_text = {self._added_tokens[token_id].content: token_id for token_id in control_ids}
        self._control_ids = frozenset(control_ids)
        self._alias_prefix = f"\ue000{secrets.token_hex(16)}"
        self.pattern = compile_literals(self._ids_by_text)
        #: The first and last characters of control tokens, unless they are word characters or spaces.
        self.delimiters = frozenset(re.findall(r"[^\w\s]", "".join(text[0] + text[-1] for text in self._ids_by_text)))
        #: Control tokens without their punctuation, such as "im_end".
        self.stems = frozenset(text.strip(string.punctuation) for text in self._ids_by_text) - {""}

    def has_extra_tokens(self, token_ids: list[int], escaped_text: str) -> bool:
        """Return whether `token_ids` has a control token more often than the template wrote it in `escaped_text`."""
        actual_counts = Counter(filter(self._control_ids.__contains__, token_ids))
        expected_counts = Counter(self._ids_by_text[text] for text in self.pattern.findall(escaped_text))
        return not actual_counts <= expected_counts

    def encode_escaped(self, escaped_text: str, escaper: "TextEscaper") -> list[int]:
        """Encode the control tokens of `escaped_text` as such, and all that `escaper` escaped as ordinary text."""
        text = escaper.unescape_text(self.pattern.sub(lambda match: self._get_alias(match[0]), escaped_text))
        alias_backend, original_ids = self._alias_backend
        model = self._backend.model
        # The model's own vocabulary can have a control token too, which is then encoded character by character.
        replacements = {alias_id: [token_id] for alias_id, token_id in original_ids.items()}
        normalizer = self._backend.normalizer
        normalized_text = normalizer.normalize_str(text) if normalizer else text
        for token_text in set(self.pattern.findall(normalized_text)) - {getattr(model, "unk_token", None)}:
            if (token_id := model.token_to_id(token_text)) is not None:
                replacements[token_id] = [token.id for character in token_text for token in model.tokenize(character)]
        token_ids = encode_text(alias_backend, text, add_special_tokens=False)
        return [each for token_id in token_ids for each in replacements.get(token_id, (token_id,))]

    def _get_alias(self, token_text: str) -> str:
        return f"{self._alias_prefix}{self._ids_by_text[token_text]}\ue001"

    @cached_property
    def _alias_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that shares the model, and the checkpoint's id for each id of its added tokens."""
        backend = tokenizers.Tokenizer(self._backend.model)
        backend.normalizer = self._backend.normalizer
        backend.pre_tokenizer = self._backend.pre_tokenizer
        added_tokens = dict(self._added_tokens)
        for token_id in self._control_ids:
            token = added_tokens[token_id]
            added_tokens[token_id] = tokenizers.AddedToken(
                self._get_alias(token.content), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
        backend.add_tokens(list(added_tokens.values()))
        new_ids = {token.content: token_id for token_id, token in backend.get_added_tokens_decoder().items()}
        return backend, {new_ids[token.content]: token_id for token_id, token in added_tokens.items()}


class TextEscaper:
    """Escapes one request's strings.

    An escape sequence is a random nonce and an index. It has only digits, which template filters leave unchanged.
    """

    def __init__(self, encoder: ControlTokenEncoder) -> None:
        self._encoder = encoder
        self._nonce = f"{secrets.randbelow(10**NUM_NONCE_DIGITS):0{NUM_NONCE_DIGITS}}"
        self._sequences: dict[str, str] = {}
        self._translation = {ord(delimiter): self._get_sequence(delimiter) for delimiter in encoder.delimiters}
        #: Whether any string so far contained a whole control token.
        self.found_control_token = False

    def escape_text(self, text: str) -> str:
        text, num_matches = self._encoder.pattern.subn(lambda match: self._escape_initial(match[0]), text)
        self.found_control_token |= num_matches > 0
        return text.translate(self._translation)

    def escape_identifier(self, text: str) -> str:
        """Also escape a control token's stem, since a template may put an identifier between its own delimiters."""
        if text.strip(string.punctuation + string.whitespace) in self._encoder.stems:
            stem_start = len(text) - len(text.lstrip(string.punctuation + string.whitespace))
            text = text[:stem_start] + self._escape_initial(text[stem_start:])
        return self.escape_text(text)

    def unescape_text(self, text: str) -> str:
        for character, sequence in self._sequences.items():
            text = text.replace(sequence, character)
        return text

    def _escape_initial(self, text: str) -> str:
        return self._get_sequence(text[0]) + text[1:]

    def _get_sequence(self, character: str) -> str:
        if character not in self._sequences:
            self._sequences[character] = f"{self._nonce}{len(self._sequences):04}"
        return self._sequences[character]


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """Return a copy of the JSON `value` with `function` applied to each string, including object keys."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, list):
        return [map_strings(function, item) for item in value]
    if isinstance(value, dict):
        return {function(key): map_strings(function, item) for key, item in value.items()}
    return value
