"""Grammars within the API's limits never fail in mid-output."""

import json
import random
import re
import string

import pytest
from tokenizers import Tokenizer

from server.engine.grammar import GrammarCompiler
from server.processing.text.structured_output import build_json_grammar, build_regex_grammar, check_grammar

_random = random.Random(0)
WORDS = ["".join(_random.choices(string.ascii_lowercase, k=8)) for _ in range(990)]


def assert_accepted(directory, grammar, text):
    check_grammar(grammar, "response_format")
    backend = Tokenizer.from_file(str(directory / "tokenizer.json"))
    matcher = GrammarCompiler(backend.to_str(), backend.get_vocab_size(), (2,)).compile(grammar)()
    for token_id in backend.encode(text).ids:
        assert not matcher.is_complete
        matcher.accept_token(token_id)
    assert matcher.is_complete


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {word: {"type": "null"} for word in WORDS}}, dict.fromkeys(WORDS[::200])),
        ({"enum": [[index] for index in range(3000)]}, [2876]),
        ({"anyOf": [{"type": "string", "pattern": f"^.*{word[:3]}.*$"} for word in WORDS[:900]]}, " ".join(WORDS[:9])),
    ],
    ids=["optional properties", "enum of arrays", "union of patterns"],
)
def test_wide_schema_accepts_a_valid_value(byte_level_directory, schema, value):
    root = {"type": "object", "properties": {"value": schema}, "required": ["value"], "additionalProperties": False}
    assert_accepted(byte_level_directory, build_json_grammar(root), json.dumps({"value": value}))


def test_regex_with_exponentially_many_states_accepts_a_long_match(byte_level_directory):
    pattern = "[a-z ]*[aeiou][a-z ]{40}X"
    text = " ".join(WORDS[:40]) + " e" + "b" * 40 + "X"
    assert re.fullmatch(pattern, text)
    assert_accepted(byte_level_directory, build_regex_grammar(pattern), text)
