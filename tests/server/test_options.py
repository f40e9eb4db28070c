"""How flags and environment variables become the options of `stateserve serve`. No server is started."""

import os
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from cache.common.errors import UserError
from llama.options import ModelOptions
from server.cli import app
from server.options import resolve_drafts
from server.tools.compare.serve_arguments import build_serve_arguments


@pytest.fixture
def invoke_serve(monkeypatch):
    """Returns the command's result, with the `model` and `options` that it would have served."""
    for name in [name for name in os.environ if name.startswith("STATESERVE_")]:
        monkeypatch.delenv(name)

    def invoke(*arguments, **variables):
        captured = {}

        def capture_options(model, options):
            captured.update(model=replace(model, drafts=resolve_drafts(model, options)[0]), options=options)

        monkeypatch.setattr("server.launcher.launch_server", capture_options)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        result = CliRunner().invoke(app, ["serve", *arguments])
        vars(result).update(captured)
        return result

    return invoke


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", True),
        ("--host ::1 --no-api-key", True),
        ("--no-drafts", False),
        ("--api-key key", False),
        ("--allow-host llm.test", False),
        ("--host 0.0.0.0 --no-api-key", False),
        ("--host 0.0.0.0 --api-key key --drafts", True),
    ],
)
def test_drafts_default_to_on_only_for_a_local_server(invoke_serve, arguments, expected):
    assert invoke_serve(*arguments.split()).model.drafts is expected


@pytest.mark.parametrize("drafts", [False, True])
def test_comparison_server_receives_its_model_options(invoke_serve, drafts):
    expected = ModelOptions(model="-a b", drafts=drafts, prefix_cache=False, sinks=0, cache_budget=1 << 20, threads=1)
    result = invoke_serve(*build_serve_arguments(expected, "other"), STATESERVE_API_KEY="key")
    assert (result.model, result.options.tokenizer, result.output) == (expected, "other", "")


def test_generation_config_reaches_the_server_options(invoke_serve):
    assert invoke_serve().options.generation_config == "auto"
    assert invoke_serve("--generation-config", "none").options.generation_config == "none"


@pytest.mark.parametrize("service", ["STATESERVE", "STATESERVE_CACHE", "STATESERVE_MODEL"])
def test_kubernetes_service_variables_are_ignored_silently(invoke_serve, service):
    variables = {
        "SERVICE_HOST": "127.0.0.1",
        "SERVICE_PORT": "80",
        "SERVICE_PORT_HTTP_METRICS": "80",
        "PORT": "tcp://127.0.0.1:80",
        "PORT_80_TCP": "tcp://127.0.0.1:80",
        "PORT_80_TCP_PROTO": "tcp",
        "PORT_80_TCP_PORT": "80",
        "PORT_53_UDP_ADDR": "127.0.0.1",
    }
    result = invoke_serve(**{f"{service}_{suffix}": value for suffix, value in variables.items()})
    assert (result.model, result.options.port, result.output) == (ModelOptions(), 8000, "")


@pytest.mark.parametrize(
    ("name", "closest"),
    [
        ("STATESERVE_APIKEY", "STATESERVE_API_KEY"),
        ("STATESERVE_CACHE_BUGDET", "STATESERVE_CACHE_BUDGET"),
        ("stateserve_model", "STATESERVE_MODEL"),
    ],
)
def test_unknown_variable_gets_a_warning_without_its_value(invoke_serve, name, closest):
    result = invoke_serve(**{name: "secret"}, STATESERVE_PORT="81")
    (warning,) = result.stderr.splitlines()
    assert name in warning and warning.endswith(closest) and "secret" not in warning
    assert result.options.port == 81


@pytest.mark.parametrize(("flag", "value"), [("--port", "http"), ("--cache-budget", "lots"), ("--kv-dtype", "int3")])
def test_parse_error_names_the_source_of_the_value(invoke_serve, flag, value):
    name = "STATESERVE_" + flag[2:].upper().replace("-", "_")
    from_variable = invoke_serve(**{name: value}).stderr
    assert name in from_variable and flag not in from_variable
    from_flag = invoke_serve(flag, value, **{name: value}).stderr
    assert flag in from_flag and name not in from_flag


def test_validation_error_names_the_source_of_each_value(invoke_serve):
    assert str(invoke_serve("--drafts", "--no-drafts").exception) == "--drafts and --no-drafts contradict each other"
    error = invoke_serve("--drafts", STATESERVE_NO_DRAFTS="1").exception
    assert isinstance(error, UserError) and str(error) == "--drafts and STATESERVE_NO_DRAFTS contradict each other"
