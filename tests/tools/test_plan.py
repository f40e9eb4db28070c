"""`stateserve plan`, and the parsing of --cache and --cache-option."""

import json
import re

import pytest
from typer.testing import CliRunner

from cache.common.errors import UserError
from server.cli import app
from tests.tools.configs import GPT_OSS_20B, LLAMA_8B
from tests.tools.conftest import MARKUP_PLUGIN_NAME, run_cli
from tests.utils.engine import create_engine, make_prompt, make_request, run_requests

SHAPE = ["--layers", "32", "--hidden-size", "4096", "--heads", "32", "--kv-heads", "8", "--state-dtype", "bfloat16"]
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2
CHUNKED = ["--cache", "chunked", "--cache-option", "chunk_size=64"]


def run_plan(*arguments, **variables):
    result = CliRunner().invoke(app, ["plan", *map(str, arguments)], env=variables, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def get_plan_json(*arguments, **variables):
    return json.loads(run_plan(*arguments, "--json", **variables).stdout)


def test_plan_matches_the_reference_table():
    plan = get_plan_json(*SHAPE, "--tokens", 1024, 131072, 262144)
    megabytes = {
        name: [round(size / 1e6, 1) for size in entry["bytes"].values()] for name, entry in plan["strategies"].items()
    }
    assert megabytes["mha"] == [536.9, 68_719.5, 137_439.0]
    assert megabytes["gqa"] == [134.2, 17_179.9, 34_359.7]
    assert megabytes["ssm"] == [4.2, 4.2, 4.2]
    assert plan["ssm_smaller_from"] == {"mha": 9, "gqa": 33, "window": 33}

    text = run_plan(*SHAPE, "--tokens", 131072, "--cache-budget", "80GB").stdout
    assert "68,719.5" in text and "n · 32 · 2 · 8 · 128 · 2" in text and "from 33 tokens on" in text


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("gqa", "gqa"), ("mamba2", "ssm"), ("hybrid", "hybrid"), ("qwen3_5", "hybrid"), ("deepseek-v3", "latent")],
)
def test_plan_predicts_the_bytes_that_an_engine_allocates(checkpoint, name, strategy):
    plan = get_plan_json("--tokens", 100, checkpoint(name) / "config.json", "--cache-budget", "1MiB")
    [output] = run_requests(create_engine(checkpoint(name)), make_request(make_prompt(100), 1))
    assert plan["as_trained"] == strategy
    assert plan["strategies"][strategy]["peak_bytes"] == {"100": output.finish.cache_bytes}
    assert plan["strategies"][strategy]["max_sequences"] == {"100": (1 << 20) // output.finish.cache_bytes}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "give a MODEL"), ([*SHAPE, "--tokens", "1,024"], "none inside"), (["./nowhere"], "does not exist")],
)
def test_invalid_arguments_are_reported_without_a_traceback(arguments, message):
    result = run_cli("plan", *arguments)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


def write_config(directory, values, name="config.json"):
    (directory / name).write_text(json.dumps(values))
    return directory / name


def test_head_dim_and_token_suffixes_set_the_shape():
    shape = ["--layers", 28, "--hidden-size", 1024, "--heads", 16, "--kv-heads", 8]  # Qwen3-0.6B's
    plan = get_plan_json(*shape, "--head-dim", 128, "--tokens", "8k,32k", "1M")
    assert plan["strategies"][plan["as_trained"]]["bytes"] == {str(n): n * 114_688 for n in (2**13, 2**15, 2**20)}


def test_as_trained_row_keeps_the_trained_windows(tmp_path):
    plan = get_plan_json(write_config(tmp_path, GPT_OSS_20B), "--tokens", 4096)
    assert plan["strategies"][plan["as_trained"]]["bytes"] == {"4096": 4096 * 24_576 + 3_145_728}
    assert plan["unsupported_reason"] == "model_type 'gpt_oss' is not supported"
    text = run_plan(tmp_path).stdout
    assert "gqa (as trained)" in text and "gqa, int8 KV" in text and "but not serve it" in text


def test_each_kv_precision_is_planned():
    sizes = {name: entry["bytes"]["1"] for name, entry in get_plan_json(*SHAPE, "--tokens", 1)["kv_dtypes"].items()}
    assert sizes == {
        "float16": TOKEN_BYTES,
        "float32": 2 * TOKEN_BYTES,
        "int8": 32 * 2 * 8 * (128 + 4),
        "k8v4": 32 * 8 * (132 + 68),
        "int4": 32 * 2 * 8 * (64 + 4),
    }


@pytest.mark.parametrize(("device", "fraction"), [("cuda", 0.95), ("cpu", 0.25)])
def test_memory_gives_the_default_budget_of_serve(tmp_path, device, fraction):
    plan = get_plan_json(write_config(tmp_path, LLAMA_8B), "--memory", "80GB", "--device", device, "--tokens", "8k")
    assert plan["weights_bytes"] == 2 * 8_030_261_248
    assert 0.5e9 < plan["workspace_bytes"] < 3e9
    free_bytes = 80e9 - plan["weights_bytes"] - plan["workspace_bytes"]
    assert 0 <= fraction * free_bytes - plan["cache_budget"] < 16 * TOKEN_BYTES
    assert plan["strategies"]["gqa"]["max_sequences"] == {"8192": plan["cache_budget"] // (8192 * TOKEN_BYTES)}


def test_several_models_share_a_table_in_one_unit(tmp_path):
    models = [write_config(tmp_path, LLAMA_8B, "[red]a.json"), write_config(tmp_path, GPT_OSS_20B, "b.json")]
    arguments = [*models, "--memory", "17GB", "--tokens", 1024]
    plans = get_plan_json(*arguments)["models"]
    assert [(plan["model"], plan["cache_budget"] > 0) for plan in plans] == [
        (str(models[0]), False),
        (str(models[1]), True),
    ]
    text = run_plan(*arguments).stdout
    assert f"{models[0]}: It doesn't fit" in text
    assert set(re.findall(r"\b[KMGT]i?B\b", text)) == {"MB"}


def test_unknown_state_fails_after_the_other_models_are_printed(tmp_path):
    unknown = write_config(tmp_path, LLAMA_8B | {"model_type": "novel"}, "unknown.json")
    result = CliRunner().invoke(app, ["plan", str(unknown), str(write_config(tmp_path, LLAMA_8B)), "--json"])
    assert "the state of model_type 'novel' has no formula" in str(result.exception)
    assert len(json.loads(result.stdout)["models"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*SHAPE, "--memory", "80GB"], "--memory needs a MODEL"),
        (["./model", "--memory", "80GB", "--cache-budget", "1GB"], "not both"),
        (["./model", "--head-dim", "64"], "not both"),
        ([*SHAPE, "--kv-heads", "5"], "--kv-heads must divide"),
    ],
)
def test_contradictory_arguments_are_rejected(arguments, message):
    with pytest.raises(UserError, match=message):
        run_plan(*arguments)


def test_non_monotonic_plugin_is_planned_by_its_peak(plugins):
    arguments = [*SHAPE, *CHUNKED, "--tokens", 64, 65, "--cache-budget", 640 * TOKEN_BYTES]
    plan = get_plan_json(*arguments)
    entry = plan["strategies"]["chunked"]
    assert entry["bytes"] == {"64": 64 * TOKEN_BYTES, "65": TOKEN_BYTES}
    assert entry["peak_bytes"] == {"64": 64 * TOKEN_BYTES, "65": 64 * TOKEN_BYTES}
    assert entry["max_sequences"] == {"64": 10, "65": 10}
    assert (plan["ssm_smaller_from"]["chunked"], plan["ssm_smaller_until"]["chunked"]) == (33, 64)
    assert "smaller than chunked from 33 to 64 tokens, but not at 65." in run_plan(*arguments).stdout


def test_unselected_plugins_are_listed_if_they_load_and_need_no_option(plugins):
    result = run_plan(*SHAPE, "--json")
    entries = json.loads(result.stdout)["strategies"]
    assert list(entries) == ["mha", "gqa", "window", "ssm", MARKUP_PLUGIN_NAME, "chunked", "int8"]
    assert "mod 1024" in entries["chunked"]["formula"]
    faulty_warning, unimportable_warning = result.stderr.splitlines()
    assert "faulty_formula" in faulty_warning and "no formula" in faulty_warning
    assert "no_such_module" in unimportable_warning
    assert f"smaller than {MARKUP_PLUGIN_NAME} from" in run_plan(*SHAPE).stdout


def test_ssm_model_lists_no_attention_strategy(plugins, checkpoint):
    result = run_plan(checkpoint("mamba"), "--json", STATESERVE_CACHE="window")
    assert list(json.loads(result.stdout)["strategies"]) == ["ssm"]
    assert "chunked" not in result.stderr


def test_cache_options_come_from_the_environment():
    plan = get_plan_json(*SHAPE, STATESERVE_CACHE="window", STATESERVE_CACHE_OPTION="window=7 sinks=1")
    assert plan["strategies"]["window"]["formula"].startswith("min(n, 1 + 7)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cache chunked --cache-option chunk_size", "takes KEY=VALUE.* not 'chunk_size'"),
        ("--cache chunked --cache-option =64", "takes KEY=VALUE.* not '=64'"),
        ("--cache chunked --cache-option chunk_size=1 --cache-option chunk_size=2", "sets chunk_size twice"),
        ("--cache chunked --cache-option size=1", "its options are chunk_size"),
        ("--cache-option chunk_size=1", "needs --cache"),
        ("--cache needs_option", "needs --cache-option size=VALUE"),
        ("--cache unimportable", "no_such_module"),
        ("--cache unknown", "not a registered strategy"),
    ],
)
def test_invalid_strategy_selection_is_rejected(plugins, arguments, message):
    with pytest.raises(UserError, match=message):
        run_plan(*SHAPE, *arguments.split())
