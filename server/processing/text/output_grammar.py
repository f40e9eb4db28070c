"""Builds the grammar of a chat completion: unconstrained reasoning, then tool calls or a formatted response."""

import json
import re
from collections.abc import Collection

from llguidance import regex_to_lark

from server.processing.text.call_formats import CALL_ID_PATTERN, XML_PARAMETER_END, XML_PARAMETER_START, CallFormat
from server.processing.text.call_parser import ARGUMENT_KEYS
from server.processing.text.control_tokens import compile_literals
from server.processing.text.json_schema import (
    DEFINITION_KEYWORDS,
    Schema,
    get_constants,
    get_types,
    list_alternatives,
    reduce_to_types,
    simplify_schema,
)
from server.processing.text.json_transcoder import GEMMA_QUOTE
from server.processing.text.output_parser import OutputSyntax
from server.processing.text.structured_output import build_json_rule, check_grammar_size, check_schema_size

_ANY_TEXT = "/(?s:.*)/"
_PLAIN_KEYWORDS = frozenset({"type", "properties", "required", *DEFINITION_KEYWORDS})
_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] |\{')
_PLAIN_KEY = re.compile(r"[\w.-]+")


class GrammarBuilder:
    """Collects the rules of a grammar in llguidance's dialect of Lark. The `build_` methods return expressions."""

    def __init__(self, syntax: OutputSyntax, tag_ids: dict[str, int]) -> None:
        """`tag_ids` has the tags of `syntax` that are single tokens, which a grammar must match by id."""
        self._syntax = syntax
        self._tag_ids = tag_ids
        self._tag_pattern = re.compile(f"({compile_literals(tag_ids).pattern})")
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._num_characters = 0

    @property
    def _format(self) -> CallFormat:
        assert self._syntax.call_format
        return self._syntax.call_format

    def build_grammar(self, alternatives: list[str], starts_with_text: bool = False) -> str:
        """Return the whole grammar, in which one of `alternatives` follows the reasoning."""
        reasoning = ""
        if tags := self._syntax.reasoning_format:
            # The reasoning may draft a call, so it may contain the tokens of any tag but its own end.
            other_tokens = [self._build_literal(tag) for tag in self._tag_ids if tag != tags.end]
            reasoning = self._build_text_until(tags.end)
            if other_tokens:
                reasoning = f"({self._build_text_without(tags.end)} ({' | '.join(other_tokens)}))* {reasoning}"
            if not starts_with_text:
                reasoning += r" /\n{1,2}/?"
            if not self._syntax.starts_in_reasoning:
                reasoning = f"({self._build_literal(tags.start)} {reasoning})?"
        return "\n".join([f"start: {reasoning} ({' | '.join(alternatives)})", *self._rules])

    def build_optional_token(self, token_ids: Collection[int]) -> str:
        """Match one of `token_ids`, or nothing."""
        alternatives = " | ".join(f"<[{token_id}]>" for token_id in sorted(token_ids))
        return f"({alternatives})?" if alternatives else ""

    def build_subgrammar(self, grammar: str) -> str:
        return self._add_rule(f"%lark {{\n{grammar}\n}}")

    def build_calls(self, enforced_names: Collection[str], is_parallel: bool) -> str:
        """Match one call, or with `is_parallel` several. Only the schemas of `enforced_names` apply in full."""
        block = self._add_rule(
            f"{self._build_literal(self._format.start)} {self._build_block(enforced_names, is_parallel)}"
        )
        if is_parallel and self._format.grouping == "single":
            return f"{block} ({self._build_literal(self._format.separator)} {block})*"
        return block

    def build_text_with_calls(self, enforced_names: Collection[str]) -> str:
        """Match any text, in which whatever the parser would take for a call is a valid one."""
        start = self._format.start
        if start:
            text = self._build_text_without(start)
            return f"({self._build_text_until(start)} {self._build_block(enforced_names, is_parallel=True)})* {text}"
        calls = []
        for name in enforced_names:
            header = rf'"name"\s*:\s*"{re.escape(name)}"\s*,\s*"({"|".join(ARGUMENT_KEYS)})"\s*:'
            text = self._add_rule(f"{_ANY_TEXT} /{regex_to_lark(header)}/", attributes="[lazy]")
            calls.append(f'{text} " "? {self._build_arguments(name, is_enforced=True)} "}}"')
        return f"({' | '.join(calls)})* {_ANY_TEXT}"

    def _add_rule(self, expression: str, attributes: str = "", prefix: str = "rule") -> str:
        """Return the name of a rule for `expression`. An uppercase `prefix` makes it a terminal."""
        key = (expression, attributes)
        if key not in self._names:
            self._names[key] = f"{prefix}_{len(self._rules)}"
            self._rules.append(f"{self._names[key]}{attributes}: {expression}")
        self._num_characters += len(expression)  # also for a repeated rule, which took as long to build
        check_grammar_size(self._num_characters, "the request")
        return self._names[key]

    def _build_literal(self, text: str) -> str:
        parts = filter(None, self._tag_pattern.split(text))
        return " ".join(f"<[{self._tag_ids[part]}]>" if part in self._tag_ids else _quote(part) for part in parts)

    def _build_text_without(self, tag: str) -> str:
        return self._add_rule(f"{_ANY_TEXT} & ~({_ANY_TEXT} {_quote(tag)} {_ANY_TEXT})", prefix="TEXT")

    def _build_text_until(self, tag: str) -> str:
        """Match any text up to and including the first `tag`."""
        if tag in self._tag_ids:
            return f"{self._build_text_without(tag)} {self._build_literal(tag)}"
        return self._add_rule(f"{_ANY_TEXT} {_quote(tag)}", attributes="[lazy]")

    def _build_block(self, enforced_names: Collection[str], is_parallel: bool) -> str:
        """Match a block of calls without its start tag."""
        call_format = self._format
        alternatives = []
        for name in self._syntax.schemas:
            header_text = call_format.call_prefix + name + (call_format.id_prefix or call_format.name_suffix)
            header = self._build_literal(header_text)
            if not call_format.start:
                # The lexer is greedy, so one long literal would exclude a JSON response that starts like it.
                header = " ".join(map(_quote, _JSON_TOKEN.findall(header_text)))
            if call_format.id_prefix:
                header += f" /{CALL_ID_PATTERN.pattern}/ {self._build_literal(call_format.name_suffix)}"
            alternatives.append(f"{header} {self._build_arguments(name, name in enforced_names)}")
        calls = self._add_rule(f"({' | '.join(alternatives)}) {self._build_literal(call_format.call_suffix)}")
        if is_parallel and call_format.grouping != "single":
            calls += f" ({self._build_literal(call_format.separator)} {calls})*"
        return f"{self._build_literal(call_format.opening)} {calls} {self._build_literal(call_format.closing)}"

    def _build_arguments(self, name: str, is_enforced: bool) -> str:
        """Use the format's own syntax where it can express the schema, and otherwise a JSON object."""
        is_json = self._format.argument_syntax == "json"
        schema = self._syntax.schemas[name]
        if not is_enforced:
            schema = {"type": "object"} if is_json else reduce_to_types(schema)
        check_schema_size(schema)
        schema = {"type": "object"} | simplify_schema(schema or {"properties": {}})
        if "properties" in schema and schema.keys() <= _PLAIN_KEYWORDS:
            schema["additionalProperties"] = False  # a function takes only the arguments that it lists
        if not is_json and (members := self._build_members(schema)) is not None:
            return members
        arguments = self._add_rule(build_json_rule(schema))
        return f'{arguments} "\\n"' if self._format.argument_syntax == "xml" else arguments

    def _build_members(self, schema: Schema) -> str | None:
        """Match the properties of `schema` in order, or return None if the syntax can't express it."""
        properties = schema.get("properties")
        required_keys = schema.get("required", [])
        if not (
            schema.keys() - _PLAIN_KEYWORDS == {"additionalProperties"}
            and schema["additionalProperties"] is False
            and isinstance(properties, dict)
            and isinstance(required_keys, list)
            and all(isinstance(key, str) and key in properties for key in required_keys)
            and all(map(_PLAIN_KEY.fullmatch, properties))
        ):
            return None
        syntax = self._format.argument_syntax
        separator = {"gemma": '","', "python": '", "', "xml": ""}[syntax]
        keys = sorted(properties, key=str.lower) if syntax == "gemma" else list(properties)
        # These match the members from the current key on, with and without a leading separator.
        later_members = '""'
        first_members = '""'
        for key in reversed(keys):
            member = self._build_member(key, properties[key], schema)
            if member is None:
                return None
            member = self._add_rule(f"{member} {later_members}")
            if key in required_keys:
                first_members = member
                later_members = self._add_rule(f"{separator} {member}")
            else:
                first_members = self._add_rule(f"{member} | {first_members}")
                later_members = self._add_rule(f"{separator} {member} | {later_members}")
        return f'"{{" {first_members} "}}"' if syntax == "gemma" else first_members

    def _build_member(self, key: str, schema: Schema, root: Schema) -> str | None:
        syntax = self._format.argument_syntax
        types = get_types(schema, root)
        is_json = syntax == "python" or (types and "string" not in types)
        value = self._build_json_value(schema, root) if is_json else self._build_string_value(schema, root)
        if value is None:
            return None
        if syntax != "xml":
            return f"{_quote(key + ('=' if syntax == 'python' else ':'))} {value}"
        if is_json:
            value += " " + _quote("\n" + XML_PARAMETER_END)
        return " ".join([_quote(f"{XML_PARAMETER_START}{key}>\n"), value, _quote("\n")])

    def _build_json_value(self, schema: Schema, root: Schema) -> str | None:
        if not isinstance(schema, dict):
            return None
        if '"$ref"' in json.dumps(schema):
            schema = schema | {keyword: root[keyword] for keyword in DEFINITION_KEYWORDS if keyword in root}
        if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema)):
            return None  # it refers to a part of `root` that is not copied
        return self._add_rule(build_json_rule(schema))

    def _build_string_value(self, schema: Schema, root: Schema) -> str | None:
        """Match an unescaped string or null with its closing delimiter, unless `schema` needs JSON's quoting."""
        is_xml = self._format.argument_syntax == "xml"
        opening = "" if is_xml else GEMMA_QUOTE
        closing = XML_PARAMETER_END if is_xml else GEMMA_QUOTE
        suffix = "\n" + closing if is_xml else closing
        alternatives = []
        for alternative in list_alternatives(schema, root):
            constants = get_constants(alternative)
            if alternative == {"type": "string"}:
                alternatives.append(f"{self._build_literal(opening)} {self._build_text_until(closing)}")
            elif alternative == {"type": "null"}:
                alternatives.append(_quote("null" + suffix if is_xml else "null"))
            elif (
                constants
                and alternative.keys() <= {"type", "enum", "const"}
                and alternative.get("type", "string") == "string"
                and all(isinstance(constant, str) and "<" not in constant for constant in constants)
            ):
                alternatives += [self._build_literal(opening + constant + suffix) for constant in constants]
            else:
                return None
        return f"({' | '.join(alternatives)})" if alternatives else None


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
