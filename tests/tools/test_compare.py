"""`stateserve compare`. One run on a tiny model, with a plug-in strategy, is shared by the tests of the report."""

import json
import re
import shlex
import subprocess
from contextlib import suppress

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cache.common.errors import UserError
from llama.models import read_config
from llama.options import ModelOptions
from server.cli import app
from server.processing.text.tokenizer import load_tokenizer
from server.tools.compare.plan import MeasurementOptions, build_measurement_plan
from server.tools.compare.recommendation import recommend_strategy
from server.tools.compare.report import present_report
from server.tools.compare.retrieval import build_passkey_samples
from server.tools.compare.serve_arguments import format_serve_command
from server.tools.compare.variants import build_variants
from tests.tools.conftest import MARKUP_PLUGIN_NAME, install_plugins
from tests.utils.contract import assert_contract_holds, list_key_paths
from tests.utils.server import COMMAND, wait_until

SMALL_RUN = [
    "--tokens=100,512",
    "--clients=1,4",
    "--prompt-tokens=40",
    "--output-tokens=8",
    "--window=64",
    "--passkeys=2",
]
CHUNK_SIZE = 96
BUDGET_BYTES = 4 << 20
TOKEN_BYTES = 256


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def run_compare(model, output_directory, *arguments):
    app(["compare", str(model), "--out", str(output_directory), *arguments], standalone_mode=False)


def list_variants(directory, **options):
    return {variant.name: variant for variant in build_variants(read_config(directory), ModelOptions(**options))}


@pytest.fixture(scope="module")
def output_directory(markup_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    existing_processes = set(psutil.Process().children(recursive=True))
    plugin = ["--cache", MARKUP_PLUGIN_NAME, "--cache-option", f"chunk_size={CHUNK_SIZE}"]
    with install_plugins(tmp_path_factory.mktemp("site")), pytest.MonkeyPatch.context() as patch:
        patch.setenv("STATESERVE_HOST", "not for these servers")
        run_compare(markup_checkpoint, directory, f"--cache-budget={BUDGET_BYTES}", *SMALL_RUN, *plugin)
    assert set(psutil.Process().children(recursive=True)) <= existing_processes
    return directory


@pytest.fixture
def report(output_directory):
    return json.loads((output_directory / "report.json").read_text())


def test_report_keys_are_unchanged(report):
    assert_contract_holds("compare", list_key_paths(report))


def test_measured_bytes_are_whole_blocks_of_the_formula(report):
    mha, gqa, int8, k8v4, int4, window, ssm, _ = (row["memory"] for row in report["strategies"])
    for points, num_heads, head_bytes in ((mha, 4, 64), (gqa, 2, 64), (int8, 2, 40), (k8v4, 2, 32), (int4, 2, 24)):
        token_bytes = 2 * num_heads * head_bytes  # for 2 layers
        for point in points:
            assert point["tokens"] >= point["length"] - 1
            assert point["formula_bytes"] == point["tokens"] * token_bytes
            assert point["measured_bytes"] == -(-point["tokens"] // 16) * 16 * token_bytes
    assert {point["formula_bytes"] for point in window} == {(64 + 4) * TOKEN_BYTES}
    assert {point["measured_bytes"] for point in ssm} == {2 * 64 * 16 * 4}
    # One block holds the sinks, and the window spans five.
    assert window[-1]["sequences_that_fit"] == BUDGET_BYTES // (6 * 16 * TOKEN_BYTES)


def test_plugin_is_served_with_its_options_and_limited_by_its_peak(report):
    row = report["strategies"][-1]
    assert (row["name"], row["detail"]) == (MARKUP_PLUGIN_NAME, f"ChunkedAttention, chunk_size={CHUNK_SIZE}")
    for point in row["memory"]:
        assert point["formula_bytes"] == ((point["tokens"] - 1) % CHUNK_SIZE + 1) * TOKEN_BYTES
        assert point["sequences_that_fit"] == BUDGET_BYTES // (CHUNK_SIZE * TOKEN_BYTES)


def test_formula_curve_has_every_vertex(report):
    *_, window, _, plugin = (row["formula_curve"] for row in report["strategies"])
    assert window[:-1] == [[1, TOKEN_BYTES], [68, 68 * TOKEN_BYTES]]
    assert [(length, size // TOKEN_BYTES) for length, size in plugin[:4]] == [(1, 1), (96, 96), (97, 1), (192, 96)]


def test_each_strategy_gets_the_same_load(report):
    for row in report["strategies"]:
        assert [(run["scenario"]["clients"], run["output_tokens"]) for run in row["load"]] == [(1, 16), (4, 32)]


def test_lossy_strategies_have_higher_divergence(report):
    mha, gqa, int8, k8v4, int4, window, ssm, plugin = report["strategies"]
    assert max(mha["quality"]["kl"], gqa["quality"]["kl"]) < int8["quality"]["kl"] < window["quality"]["kl"]
    assert int8["quality"]["kl"] < k8v4["quality"]["kl"] < int4["quality"]["kl"]
    assert int8["quality"]["kl"] < plugin["quality"]["kl"]
    assert ssm["random_weights"] and ssm["quality"] is None


def test_passkeys_are_tested_on_every_row_with_trained_weights(report):
    expected = [(length, depth) for length in (128, 256, 512) for depth in (0.25, 0.75)]
    for row in report["strategies"]:
        samples = row["retrieval"]["samples"] if row["retrieval"] else None
        assert (samples is None) == (row["name"] == "ssm")
        assert samples is None or [(sample["length"], sample["depth"]) for sample in samples] == expected


def test_passkey_is_stated_once_at_its_depth(markup_checkpoint):
    tokenizer = load_tokenizer(markup_checkpoint, owns_process=False)
    filler_ids = tokenizer.encode("^too short. ", add_special_tokens=False)
    for sample in build_passkey_samples(tokenizer, filler_ids, [128, 1000], 5):
        text = tokenizer.decode(sample.prompt)
        before, after = text.split(f"\nThe secret code is {sample.passkey}.\n")
        after = after.removesuffix("\nThe secret code is")
        assert len(sample.prompt) + sample.max_tokens == sample.length
        assert len(before) == pytest.approx(sample.depth * len(before + after), abs=1)
        assert before + after == ("^" + "too short. " * 100)[: len(before + after)]


def make_row(name, peak_bytes, kl=0.0, num_retrieved=10, **fields):
    return {
        "name": name,
        "label": name,
        "command": f"serve {name}",
        "usable": True,
        "as_trained": name == "gqa",
        "dropped_tokens": 0,
        "memory": [{"length": 1000, "peak_bytes": peak_bytes}],
        "quality": {"kl": kl},
        "retrieval": {"retrieved": num_retrieved, "total": 10},
    } | fields


@pytest.mark.parametrize(
    ("candidate", "num_baseline_retrieved", "expected_name", "expected_verdict"),
    [
        (make_row("small", 50, kl=0.001, num_retrieved=9), 10, "small", "within the quality limits"),
        (make_row("equal", 100), 10, "gqa", "within the quality limits"),
        (make_row("small", 50, num_retrieved=8), 10, "gqa", "retrieves 8 of 10"),
        (make_row("small", 50, kl=0.02), 10, "gqa", "KL of 0.02"),
        (make_row("small", 50, kl=float("nan")), 10, "gqa", "KL of nan"),
        (make_row("small", 50, usable=False), 10, "gqa", "can't use it"),
        (make_row("small", 50, quality=None), 10, "gqa", "not measured"),
        (make_row("small", 50, num_retrieved=0, dropped_tokens=1), 2, "gqa", "drops tokens"),
        (make_row("small", 50, num_retrieved=0), 2, "small", "within the quality limits"),
    ],
)
def test_smallest_state_within_the_quality_limits_is_recommended(
    candidate, num_baseline_retrieved, expected_name, expected_verdict
):
    recommendation = recommend_strategy([candidate, make_row("gqa", 100, num_retrieved=num_baseline_retrieved)])
    assert (recommendation["name"], recommendation["command"]) == (expected_name, f"serve {expected_name}")
    assert expected_verdict in candidate["verdict"]


def test_smallest_row_that_keeps_the_passkeys_is_named_with_its_kl():
    rows = [
        make_row("gqa", 100),
        make_row("mixed", 8, kl=0.07, num_retrieved=9),
        make_row("window", 2, num_retrieved=8),
    ]
    assert recommend_strategy(rows)["reason"].endswith(
        "is mixed: it fits 12.5 times as many sequences as the model as trained, with a KL of 7.0e-02."
    )


def test_full_attention_layers_add_rows_and_stay_out_of_the_others(checkpoint):
    variants = list_variants(checkpoint("gqa"), full_attention_layers=(1,))
    commands = {name: format_serve_command(variant.options, None) for name, variant in variants.items()}
    mixed_names = [name for name, command in commands.items() if "--full-attention-layers" in command]
    assert mixed_names == ["mixed", "mixed-k8v4", "mixed-int4"]
    assert commands["mixed-int4"].endswith("--cache window --kv-dtype int4 --full-attention-layers 1,")


def test_each_row_has_only_its_own_flags_in_its_command(report):
    budget = f"--cache-budget {BUDGET_BYTES}"
    flags = [" ".join(shlex.split(row["command"])[3:]) for row in report["strategies"]]
    flags = [re.sub(r" --(backend|device) \w+", "", text) for text in flags]  # the tests' environment may set these
    assert flags == [
        f"--cache mha {budget}",
        f"--cache gqa {budget}",
        f"{budget} --kv-dtype int8",
        f"{budget} --kv-dtype k8v4",
        f"{budget} --kv-dtype int4",
        f"--cache window {budget} --window 64",
        f"--cache ssm {budget} --random-weights",
        f"--cache {MARKUP_PLUGIN_NAME} --cache-option chunk_size={CHUNK_SIZE} {budget}",
    ]
    assert [row["name"] for row in report["strategies"] if row["as_trained"]] == ["gqa"]


@pytest.mark.parametrize("model", ["a b", "$(echo x); `echo y`", 'it\'s "*"\n', "--help"])
def test_shell_passes_the_model_name_unchanged(model):
    script = "stateserve() { printf '%s\\0' \"$@\"; }; " + format_serve_command(ModelOptions(model=model), None)
    arguments = subprocess.check_output(["sh", "-c", script], text=True).split("\0")[:-1]
    assert arguments == (["serve", "--", model] if model.startswith("-") else ["serve", model])


def test_page_ends_with_the_recommendation_and_the_commands(output_directory, report, page):
    page.goto((output_directory / "report.html").as_uri())
    assert page.locator("h2").all_inner_texts()[-1] == "Recommendation"
    assert page.inner_text("#recommendation pre") == report["recommendation"]["command"]
    assert page.locator("#commands pre").all_inner_texts() == [row["command"] for row in report["strategies"]]
    assert page.locator("#passkeys td").count() == 7 * 6
    assert "4 requests" in page.inner_text("#samples") and "1,024 tokens" in page.inner_text("#samples")
    assert "needs other weights" in page.inner_text("#summary .unusable")


def test_no_line_crosses_a_legend(output_directory, page):
    page.goto((output_directory / "report.html").as_uri())
    charts = page.locator("figure svg:has(#legend_1)").all()
    assert len(charts) == 5
    for chart in charts:
        axes = chart.locator("#axes_1").bounding_box()
        assert chart.locator("#legend_1").bounding_box()["y"] >= axes["y"] + axes["height"]


def test_page_is_self_contained_and_escapes_names(output_directory, markup_checkpoint, page):
    page.goto((output_directory / "report.html").as_uri())
    assert page.requested == [page.url]
    assert page.inner_text("h1").endswith(str(markup_checkpoint))
    charts = page.locator("figure svg").all_text_contents()
    assert len(charts) == 8 and all(MARKUP_PLUGIN_NAME in chart for chart in charts)
    *_, ssm_row, plugin_row = page.locator("#summary tbody").all_inner_texts()
    assert "random weights" in ssm_row
    assert MARKUP_PLUGIN_NAME in plugin_row and "(peak 24.0 KiB)" in plugin_row
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_bytes_that_contradict_the_formula_fail_the_command(report, tmp_path):
    report["strategies"][1]["memory"][0]["measured_bytes"] += 1
    with pytest.raises(UserError, match="not the formula plus padding"):
        present_report(report, tmp_path)
    assert "not the formula plus padding" in (tmp_path / "report.html").read_text()


def test_killing_the_command_leaves_no_process(markup_checkpoint, tmp_path):
    command = subprocess.Popen([*COMMAND, "compare", markup_checkpoint, "--out", tmp_path, *SMALL_RUN])

    def list_server_processes():
        descendants = psutil.Process(command.pid).children(recursive=True)
        return descendants if len(descendants) >= 2 else None

    try:
        server_processes = wait_until(list_server_processes)
    finally:
        command.kill()
        command.wait()
    wait_until(lambda: not any(map(is_alive, server_processes)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cache-budget", "1KiB"], "MHA needs .* raise --cache-budget"),
        (["--tokens", "2000"], "at most 1,792"),
        (["--prompt-tokens", "2048"], "the context is 2,048"),
        (["--cache-budget", "1000TB"], "MHA: the server did not start: --cache-budget needs"),
        (["--cache", "unknown"], "not a registered strategy"),
        (["--cache-option", "window=8"], "needs --cache"),
    ],
)
def test_infeasible_options_are_rejected(markup_checkpoint, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        run_compare(markup_checkpoint, tmp_path, *arguments)


@given(st.integers(4, 5000))
def test_default_plan_fits_any_context(max_context):
    plan = build_measurement_plan(MeasurementOptions(concurrencies=[1]), max_context)
    assert 0 < plan.lengths[0] <= plan.lengths[-1] < plan.max_length <= max_context


def test_variants_depend_on_the_model_family(checkpoint):
    assert list_variants(checkpoint("mha"))["gqa"].detail == "1 KV head, pooled from 4"
    assert list(list_variants(checkpoint("mamba"))) == ["ssm", "ssm16"]
    assert list_variants(checkpoint("hybrid"))["ssm"].detail == "Mamba2 instead of attention"


@pytest.mark.parametrize(
    ("name", "usable_names", "as_trained_name"),
    [
        ("qwen3_5", ["mha", "gqa", "int8", "k8v4", "int4", "window"], "gqa"),
        ("lfm2", ["mha", "gqa", "int8", "k8v4", "int4", "window"], "gqa"),
        ("gemma4", ["mha", "gqa", "int8", "k8v4", "int4", "window"], "gqa"),
        ("nemotron", ["mha", "gqa", "int8", "k8v4", "int4", "window"], "gqa"),
        ("deepseek-v3", ["latent", "window"], "latent"),
        ("mamba", ["ssm", "ssm16"], "ssm"),
    ],
)
def test_each_kind_of_state_has_its_usable_and_as_trained_rows(checkpoint, name, usable_names, as_trained_name):
    variants = list_variants(checkpoint(name)).values()
    assert [variant.name for variant in variants if variant.is_usable] == usable_names
    assert [variant.name for variant in variants if variant.is_as_trained] == [as_trained_name]


def test_as_trained_row_is_added_if_no_variant_matches_it(checkpoint):
    variants = list_variants(checkpoint("gqa"), kv_heads=1)
    assert [name for name, variant in variants.items() if variant.is_as_trained] == ["auto"]


def test_selected_builtin_strategy_configures_only_its_own_variant(checkpoint):
    variants = list_variants(checkpoint("gqa"), cache="window", cache_options={"window": "7"})
    assert [variant.cache_config.name for variant in variants.values()] == ["mha", *["gqa"] * 4, "window", "ssm"]
    assert variants["window"].detail == "the last 7 tokens and 4 sinks"
    assert variants["window"].describe(100)["formula"].startswith("min(n, 4 + 7)")


def test_plugin_name_does_not_collide_with_a_builtin_variant(checkpoint, plugins):
    assert list(list_variants(checkpoint("gqa"), cache="int8")) == [
        "mha",
        "gqa",
        "int8",
        "k8v4",
        "int4",
        "window",
        "ssm",
        "plugin:int8",
    ]
