"""Flags, environment variables, routes, fields, metric names and report keys stay as users know them."""

import json

import typer.main
from prometheus_client.parser import text_string_to_metric_families

from server.cli import app
from tests.server.conftest import CHAT, COMPLETIONS, make_messages
from tests.utils.contract import assert_contract_holds, list_key_paths


def list_schema_fields(schema, components, prefix):
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    fields = {f"{prefix} = {value}" for value in schema.get("enum", [])}
    for name, field_schema in schema.get("properties", {}).items():
        fields |= {f"{prefix}.{name}", *list_schema_fields(field_schema, components, f"{prefix}.{name}")}
    nested = [*schema.get("anyOf", []), *schema.get("oneOf", []), *filter(None, [schema.get("items")])]
    return fields.union(*(list_schema_fields(member, components, prefix) for member in nested))


def test_flags_and_environment_variables():
    names = set()
    for command_name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            flags = [flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-")]
            names |= {f"{command_name} {flag} (default {parameter.default})" for flag in flags}
            if parameter.envvar:
                names.add(f"{command_name} {parameter.envvar}")
    assert_contract_holds("command_line", names)


def test_routes_and_request_fields(tiny_server):
    document = tiny_server.client.get("/openapi.json").json()
    names = set()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            names |= {route, *(f"{route} ?{parameter['name']}" for parameter in operation.get("parameters", []))}
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                names |= list_schema_fields(schema, document["components"]["schemas"], f"{route} body")
    assert_contract_holds("requests", names)


def test_response_keys(tiny_server):
    completion = tiny_server.post(COMPLETIONS, prompt="a", max_tokens=1, logprobs=0)
    completion["choices"][0]["logprobs"]["top_logprobs"] = []  # its keys are tokens
    responses = {
        "generate": tiny_server.generate([5, 6], max_tokens=1, logprobs=1, prompt_logprobs=1),
        "completions": completion,
        "chat": tiny_server.post(CHAT, messages=make_messages("a"), max_tokens=1, logprobs=True, top_logprobs=1),
        "tokenize": tiny_server.post("/tokenize", prompt="a"),
        "detokenize": tiny_server.post("/detokenize", tokens=[5]),
        "error": tiny_server.client.post("/generate", json={}).json(),
    }
    responses |= {path: tiny_server.client.get(path).json() for path in ("/v1/models", "/arena", "/health")}
    assert_contract_holds("responses", list_key_paths(responses))


def test_metric_names_and_labels(tiny_server):
    families = text_string_to_metric_families(tiny_server.client.get("/metrics").text)
    names = set()
    for family in families:
        names.add(f"{family.name} {family.type}")
        for sample in family.samples:
            names |= {f"{sample.name} {label}={value}" for label, value in sample.labels.items() if label != "le"}
    assert_contract_holds("metrics", names)


def test_plan_report_keys(byte_level_directory, capsys):
    app(
        ["plan", str(byte_level_directory), "--tokens", "64", "--cache-budget", "1MiB", "--json"], standalone_mode=False
    )
    assert_contract_holds("plan", list_key_paths(json.loads(capsys.readouterr().out)))


def test_loadtest_report_keys(tiny_server, tmp_path):
    options = ["--clients", "1", "--requests", "2", "--output-tokens", "4", "--out", str(tmp_path)]
    app(["loadtest", tiny_server.url, *options], standalone_mode=False)
    names = list_key_paths(json.loads((tmp_path / "loadtest.json").read_text()))
    for file_name in ("summary.csv", "requests.csv"):
        header = (tmp_path / file_name).read_text().splitlines()[0]
        names |= {f"{file_name} {column}" for column in header.split(",")}
    assert_contract_holds("loadtest", names)
