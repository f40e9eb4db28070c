"""The schemas that pydantic generates compile, and their grammars agree with pydantic's validation."""

import json
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from tests.utils.chat import ChatHarness


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    format: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    description: str


NamedKeys = Annotated[dict[str, int], pydantic.Field(json_schema_extra={"propertyNames": {"type": "string"}})]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return ChatHarness(tmp_path_factory.mktemp("schemas"), "{{ messages }}")


@pytest.mark.parametrize(
    ("annotation", "valid_value", "invalid_value"),
    [
        (NamedKeys, {"a": 1}, {"a": "b"}),
        (dict[Literal["a.b", "c d"], int], {"a.b": 1, "c d": 2}, {"a-b": 1}),
        (
            Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
            {"kind": "dog", "description": "a"},
            {"format": 1},
        ),
        (Cat, {"format": 1}, {"format": "a"}),
        (pydantic.UUID4, "12345678-1234-4234-8234-123456789abc", "12345678-1234-1234-8234-123456789abc"),
        (Path, "a/b", 1),
        (bytes, "a", 1),
    ],
    ids=["property names", "enumerated keys", "default tags", "keyword as a name", "uuid4", "path", "binary"],
)
def test_grammar_agrees_with_pydantic(harness, annotation, valid_value, invalid_value):
    adapter = pydantic.TypeAdapter(annotation)
    adapter.validate_python(valid_value)
    with pytest.raises(pydantic.ValidationError):
        adapter.validate_python(invalid_value)
    chat = harness.prepare_chat(structured_outputs={"json": adapter.json_schema()})
    assert harness.is_accepted(chat, json.dumps(valid_value))
    assert not harness.is_accepted(chat, json.dumps(invalid_value))
