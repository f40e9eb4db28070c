"""Converts JSON schemas, regular expressions and EBNF to grammars in llguidance's dialect of Lark."""

import json
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from cache.common.errors import UserError
from server.processing.text.json_schema import simplify_schema

MAX_GRAMMAR_CHARACTERS = 128 << 10
MAX_SUBSCHEMAS = 1000  # llguidance follows references by recursion, and a few thousand overflow its stack
MAX_PATTERN_CHARACTERS = 2048  # its time grows with the square of some patterns' length
MAX_EBNF_CHARACTERS = 16 << 10
MAX_EBNF_LINES = 1000  # and so rules, which llguidance follows by recursion
#: With flexible whitespace, a model can generate newlines indefinitely and never close its object.
_WHITESPACE_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_UNCHECKED_DIRECTIVE = re.compile(r"%(json|lark|llguidance|regex)")  # these would bypass the limits
_QUOTED_SOURCE = re.compile(r"\n +\d+ \| ")


def build_json_rule(schema: dict[str, Any]) -> str:
    """Return the body of a Lark rule for a checked and simplified `schema`, which stays the root of its references."""
    return "%json " + json.dumps(schema | {"x-guidance": _WHITESPACE_OPTIONS})


def build_json_grammar(schema: dict[str, Any]) -> str:
    check_schema_size(schema)
    return f"start: {build_json_rule(simplify_schema(schema))}"


def build_regex_grammar(pattern: str) -> str:
    _check_pattern(pattern)
    return f"start: /{regex_to_lark(pattern)}/"


def build_choice_grammar(choices: list[str]) -> str:
    return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)


def build_ebnf_grammar(source: str) -> str:
    """`source` is in llama.cpp's GBNF or in Lark."""
    field = "structured_outputs.grammar"
    if len(source) > MAX_EBNF_CHARACTERS:
        raise UserError(f"{field} has {len(source):,} characters; the limit is {MAX_EBNF_CHARACTERS:,}")
    if len(source.splitlines()) > MAX_EBNF_LINES:
        raise UserError(f"{field} has more than the limit of {MAX_EBNF_LINES:,} lines")
    try:
        grammar = any_to_lark(source).removeprefix("%llguidance {}")
    except Exception as error:  # the converter raises plain Exceptions
        raise UserError(f"{field} is neither GBNF nor Lark: {error}") from None
    if directive := _UNCHECKED_DIRECTIVE.search(grammar):
        raise UserError(f"{field} can't use {directive[0]}")
    return grammar


def check_grammar_size(num_characters: int, field: str) -> None:
    if num_characters > MAX_GRAMMAR_CHARACTERS:
        raise UserError(f"{field} makes a grammar of more than the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")


def check_grammar(grammar: str, field: str) -> None:
    """Raise a `UserError` that names `field` if `grammar` is invalid. It can take a second, and releases the GIL."""
    check_grammar_size(len(grammar), field)
    if reason := _find_grammar_error(grammar):
        raise UserError(f"{field} does not compile: {reason}")


def check_schema_size(schema: dict[str, Any]) -> None:
    check_grammar_size(len(json.dumps(schema)), "a JSON schema")
    num_subschemas = 0
    pending: list[Any] = [schema]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | bool):
            num_subschemas += 1
        if num_subschemas > MAX_SUBSCHEMAS:
            raise UserError(f"a JSON schema has more than the limit of {MAX_SUBSCHEMAS:,} objects and booleans")
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            if isinstance(value.get("pattern"), str):
                _check_pattern(value["pattern"])
            if isinstance(value.get("patternProperties"), dict):
                for pattern in value["patternProperties"]:
                    _check_pattern(pattern)


def _check_pattern(pattern: str) -> None:
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise UserError(f"a regex has {len(pattern):,} characters; the limit is {MAX_PATTERN_CHARACTERS:,}")


@lru_cache(64)
def _find_grammar_error(grammar: str) -> str | None:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if not is_error:
        return None
    return " ".join(_QUOTED_SOURCE.split(messages[0])[0].split())
