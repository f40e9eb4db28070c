"""Inspects JSON schemas, and rewrites the constructs that llguidance rejects although it can enforce their meaning."""

import re
from typing import Any

Schema = dict[str, Any]

MAX_ALTERNATIVES = 64  # a larger union is treated as having an unknown type
DEFINITION_KEYWORDS = ("$defs", "definitions")

_ANNOTATION_KEYWORDS = frozenset(
    {"$schema", "$comment", "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
)
_SCHEMA_MAP_KEYWORDS = frozenset({"properties", "patternProperties", *DEFINITION_KEYWORDS})
_SUBSCHEMA_KEYWORDS = frozenset(
    {"items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf"}
)
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID_PATTERNS = {
    f"uuid{version}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    for version in range(1, 9)
}
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def get_type_name(value: Any) -> str:
    """Return the JSON Schema type of the JSON `value`."""
    return _TYPE_NAMES[type(value)]


def resolve_reference(schema: Any, root: Schema) -> Any:
    """Return the definition in `root` that `schema` refers to, or `schema` itself if there is none."""
    match schema:
        case {"$ref": str(reference)}:
            match reference.split("/"):
                case ["#", keyword, name] if keyword in DEFINITION_KEYWORDS and isinstance(root.get(keyword), dict):
                    return root[keyword].get(name, schema)
    return schema


def list_alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Flatten the references, unions and lists of types in `schema`. Its other keywords join each alternative."""
    alternatives = []
    pending = [schema]
    for _ in range(MAX_ALTERNATIVES):
        current = pending.pop()
        if not isinstance(current, dict) or len(current) > MAX_ALTERNATIVES:
            break
        keyword = next((name for name in ("anyOf", "oneOf", "type") if isinstance(current.get(name), list)), None)
        if (definition := resolve_reference(current, root)) is not current:
            keyword = "$ref"
            branches = [definition]
        elif keyword:
            branches = current[keyword][:MAX_ALTERNATIVES]
        else:
            branches = []
            alternatives.append(current)
        if keyword == "type":
            branches = [{"type": name} for name in branches]
        siblings = {name: value for name, value in current.items() if name != keyword}
        pending += [siblings | branch if isinstance(branch, dict) else branch for branch in reversed(branches)]
        if not pending:
            return alternatives
    return [{}]


def get_constants(schema: Schema) -> list[Any] | None:
    """Return the values that `schema` enumerates, if it does."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def get_types(schema: Any, root: Schema) -> set[str]:
    """Return the types that `schema` allows. The set is empty if they are unknown."""
    types = set()
    for alternative in list_alternatives(schema, root):
        if alternative.get("type") in tuple(_TYPE_NAMES.values()):
            types.add(alternative["type"])
        elif constants := get_constants(alternative):
            types.update(map(get_type_name, constants[:MAX_ALTERNATIVES]))
        else:
            return set()
    return types


def reduce_to_types(root: Schema) -> Schema:
    """Return a schema with only the names and types of the properties of `root`, which compiles whatever it has."""
    properties = root.get("properties")
    if not isinstance(properties, dict):
        return {"type": "object"} if root else {}
    types = {name: sorted(get_types(schema, root)) for name, schema in properties.items()}
    return {"properties": {name: {"type": names} if names else {} for name, names in types.items()}}


def simplify_schema(root: Schema) -> Schema:
    """Return a schema without annotations, all of whose instances are valid under `root`."""
    return _simplify_subschema(root, root)


def _simplify_subschema(schema: Any, root: Schema) -> Any:
    if isinstance(schema, list):
        return [_simplify_subschema(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    simplified = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            simplified[keyword] = {name: _simplify_subschema(each, root) for name, each in value.items()}
        elif keyword in _SUBSCHEMA_KEYWORDS:
            simplified[keyword] = _simplify_subschema(value, root)
        elif keyword not in _ANNOTATION_KEYWORDS:
            simplified[keyword] = value
    if simplified.get("uniqueItems") is False:
        del simplified["uniqueItems"]
    _simplify_format(simplified)
    _simplify_property_names(simplified, root)
    _require_union_tag(simplified, root)
    return simplified


def _simplify_format(schema: Schema) -> None:
    """JSON Schema defines an unknown format as an annotation."""
    name = schema.get("format")
    if isinstance(name, str) and name not in _ENFORCED_FORMATS:
        del schema["format"]
        if name in _UUID_PATTERNS:
            schema.setdefault("pattern", _UUID_PATTERNS[name])


def _simplify_property_names(schema: Schema, root: Schema) -> None:
    """Remove a `propertyNames` that allows every name, and express one that enumerates the names as a pattern."""
    names_schema = resolve_reference(schema.get("propertyNames"), root)
    if names_schema is True:
        names_schema = {}
    if not isinstance(names_schema, dict) or names_schema.get("type", "string") != "string":
        return
    keywords = names_schema.keys() - _ANNOTATION_KEYWORDS - {"type"}
    names = get_constants(names_schema)
    if not keywords:
        del schema["propertyNames"]
    elif len(keywords) == 1 and names and schema.keys().isdisjoint(("properties", "patternProperties")):
        del schema["propertyNames"]
        pattern = "|".join(re.escape(name) for name in names if isinstance(name, str))
        schema["patternProperties"] = {f"^({pattern})$": schema.get("additionalProperties", True)}
        schema["additionalProperties"] = False


def _require_union_tag(schema: Schema, root: Schema) -> None:
    """Require the tag of a tagged union, without which the branches of its `oneOf` would overlap."""
    branches = schema.get("oneOf")
    if not isinstance(branches, list) or not branches:
        return
    tag_sets = []
    for branch in branches:
        match resolve_reference(branch, root):
            case {"properties": dict(properties)}:
                resolved = {name: resolve_reference(each, root) for name, each in properties.items()}
                tag_sets.append(
                    {name for name, each in resolved.items() if isinstance(each, dict) and get_constants(each)}
                )
            case _:
                return
    if tags := sorted(set.intersection(*tag_sets)):
        schema["oneOf"] = [{"allOf": [branch, {"required": tags}]} for branch in branches]
