"""Parses one tool call of any `CallFormat`, and streams its arguments as JSON."""

import json
import re
from typing import Any, Protocol

from pydantic_core import from_json

from server.processing.text.call_formats import XML_PARAMETER_END, XML_PARAMETER_START, CallFormat
from server.processing.text.json_schema import Schema, get_type_name, get_types
from server.processing.text.json_transcoder import PYTHON_CONSTANTS, Writer, escape_json_text, transcode_value
from server.processing.text.text_reader import Parsing, TextReader

ARGUMENT_KEYS = ("arguments", "parameters")

_NAME = re.compile(r"[\w.:/-]*")
_PYTHON_KEY = re.compile(r"[^\s=(),]*")
_XML_KEY = re.compile(r"[^<>\n]*")


class CallListener(Protocol):
    def start_call(self, name: str, call_id: str) -> None:
        """`call_id` is empty unless the model wrote one."""

    def add_arguments(self, text: str) -> None: ...


class CallParser:
    def __init__(
        self, reader: TextReader, call_format: CallFormat, schemas: dict[str, Schema], listener: CallListener
    ) -> None:
        """`schemas` has the parameters of each function that may be called, by name."""
        self._reader = reader
        self._format = call_format
        self._schemas = schemas
        self._listener = listener

    def parse_call(self) -> Parsing[bool]:
        """Return whether a whole call was read. The listener learns of a call as soon as its header is certain."""
        if self._format.is_json_object:
            return (yield from self._parse_json_call())
        reader = self._reader
        if not (yield from reader.read_symbols(self._format.call_prefix)):
            return False
        yield from reader.read_whitespace()
        name = yield from reader.read_match(_NAME)
        call_id = ""
        if self._format.id_prefix and (yield from reader.read_literal(self._format.id_prefix)):
            call_id = yield from reader.read_match(_NAME)
        if name not in self._schemas or not (yield from reader.read_symbols(self._format.name_suffix)):
            return False
        if not self._format.name_suffix and not (yield from reader.starts_with("{")):
            return False
        self._listener.start_call(name, call_id)

        yield from reader.read_whitespace()
        if self._format.argument_syntax in ("json", "gemma") or (yield from reader.starts_with("{")):
            is_complete = yield from self._parse_json_arguments(self._listener.add_arguments)
        elif self._format.argument_syntax == "python":
            is_complete = yield from self._parse_python_arguments()
        else:
            is_complete = yield from self._parse_xml_arguments(self._schemas[name])
        if is_complete:
            yield from reader.read_symbols(self._format.call_suffix)
        return is_complete

    def _parse_json_call(self) -> Parsing[bool]:
        """With no start tag, only a name that the arguments follow directly distinguishes a call from an answer."""
        reader = self._reader
        has_tag = bool(self._format.start)
        name = None
        early_arguments: list[str] = []  # those that precede the name
        separator = "{"
        while (yield from reader.read_symbols(separator)):
            separator = ","
            key = yield from self._read_quoted_name()
            if not (yield from reader.read_symbols(":")):
                return False
            if key == "name":
                name = yield from self._read_quoted_name()
                if name not in self._schemas:
                    return False
            elif key in ARGUMENT_KEYS and name:
                self._listener.start_call(name, "")
                is_complete = yield from self._parse_json_arguments(self._listener.add_arguments)
                if is_complete:
                    yield from self._skip_remaining_members()
                return is_complete
            elif key in ARGUMENT_KEYS and has_tag and not early_arguments:
                if not (yield from self._parse_json_arguments(early_arguments.append)):
                    return False
            elif key in ("type", "id") and (has_tag or not name):
                yield from self._read_quoted_name()
            else:
                return False
        if not (name and has_tag and (yield from reader.read_symbols("}"))):
            return False
        self._listener.start_call(name, "")
        self._listener.add_arguments("".join(early_arguments) or "{}")
        return True

    def _read_quoted_name(self) -> Parsing[str | None]:
        if not (yield from self._reader.read_symbols('"')):
            return None
        name = yield from self._reader.read_match(_NAME)
        return name if (yield from self._reader.read_literal('"')) else None

    def _skip_remaining_members(self) -> Parsing[None]:
        if (yield from self._reader.read_symbols(",")):
            yield from transcode_value(self._reader, lambda text: None, depth=1)
        else:
            yield from self._reader.read_symbols("}")

    def _parse_json_arguments(self, write: Writer) -> Parsing[bool]:
        """Models also write null for no arguments, and JSON inside a string, as OpenAI's API does."""
        reader = self._reader
        if (yield from reader.read_symbols("null")):
            write("{}")
            return True
        if not (yield from reader.starts_with('"')):
            return (yield from transcode_value(reader, write))
        texts: list[str] = []
        yield from transcode_value(reader, texts.append)
        try:
            write(from_json("".join(texts)) or "{}")
        except ValueError:
            return False
        return True

    def _parse_python_arguments(self) -> Parsing[bool]:
        reader = self._reader
        write = self._listener.add_arguments
        write("{")
        separator = ""
        while not (yield from reader.starts_with(self._format.call_suffix)):
            key = yield from reader.read_match(_PYTHON_KEY)
            if not (key and (yield from reader.read_symbols("="))):
                return False
            write(f'{separator}"{escape_json_text(key)}": ')
            separator = ", "
            if not (yield from transcode_value(reader, write)):
                return False
            yield from reader.read_symbols(",")
            yield from reader.read_whitespace()
        write("}")
        return True

    def _parse_xml_arguments(self, schema: Schema) -> Parsing[bool]:
        reader = self._reader
        write = self._listener.add_arguments
        properties = schema.get("properties")
        write("{")
        separator = ""
        while (yield from reader.read_literal(XML_PARAMETER_START)):
            key = yield from reader.read_match(_XML_KEY)
            if not (yield from reader.read_literal(">")):
                return False
            write(f'{separator}"{escape_json_text(key)}": ')
            separator = ", "
            types = get_types(properties.get(key), schema) if isinstance(properties, dict) else set()
            if not (yield from self._parse_xml_value(types)):
                return False
        is_complete = yield from reader.starts_with(self._format.call_suffix)
        if is_complete:
            write("}")
        return is_complete

    def _parse_xml_value(self, types: set[str]) -> Parsing[bool]:
        """The notation has no types, so `types`, from the schema, says whether the text is a string or a literal."""
        reader = self._reader
        write = self._listener.add_arguments
        yield from reader.read_literal("\n")
        if types and types <= {"array", "object", "null"} and (yield from reader.peek_character()) in ("[", "{"):
            return (yield from transcode_value(reader, write)) and (yield from self._read_xml_text(lambda text: None))

        is_string = types == {"string"}
        if types == {"string", "null"}:
            is_string = not ((yield from reader.starts_with("null")) or (yield from reader.starts_with("None")))
        if is_string:
            write('"')
            is_complete = yield from self._read_xml_text(lambda text: write(escape_json_text(text)))
            if is_complete:
                write('"')
            return is_complete

        texts: list[str] = []
        is_complete = yield from self._read_xml_text(texts.append)
        if is_complete:
            write(json.dumps(_convert_xml_value("".join(texts), types), ensure_ascii=False))
        return is_complete

    def _read_xml_text(self, write: Writer) -> Parsing[bool]:
        """Read a value and its end tag. An end tag is part of the value unless another tag of the call follows it."""
        reader = self._reader
        newline = ""  # withheld, since one before the end tag is not part of the value
        while True:
            while text := (yield from reader.read_chunk_before(XML_PARAMETER_END)):
                write(newline + text.removesuffix("\n"))
                newline = "\n" if text.endswith("\n") else ""
            if not (yield from reader.read_literal(XML_PARAMETER_END)):
                return False
            whitespace = yield from reader.read_whitespace()
            for next_tag in (XML_PARAMETER_START, self._format.call_suffix):
                if (yield from reader.starts_with(next_tag)):
                    return True
            write(newline + XML_PARAMETER_END + whitespace.removesuffix("\n"))
            newline = "\n" if whitespace.endswith("\n") else ""


def _convert_xml_value(text: str, types: set[str]) -> Any:
    """Return the literal that `text` spells, or `text` itself if it is none or if `types` prefers a string."""
    literal = PYTHON_CONSTANTS.get(text.strip(), text)
    try:
        value = from_json(literal, allow_inf_nan=False)
    except ValueError:
        return text
    type_name = get_type_name(value)
    is_allowed = type_name in types or (type_name == "integer" and "number" in types)
    if type_name == "string" or ("string" in types and not is_allowed):
        return text
    return value
