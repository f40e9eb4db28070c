"""`stateserve study`, against torch and transformers as oracles."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from cache.common.errors import UserError
from llama.models import read_config
from server.cli import app
from server.processing.text.tokenizer import load_tokenizer
from server.tools.study import ssm
from server.tools.study.quality import compute_kl_divergence, compute_log_distributions, encode_evaluation_text
from tests.utils.checkpoint import compute_hf_logprobs
from tests.utils.contract import assert_contract_holds, list_key_paths
from tests.utils.engine import create_engine, make_prompt


@pytest.fixture
def run_study(tmp_path):
    """Runs the command, checks its files, and returns the rows of its JSON file."""

    def run_command(topic, *arguments, check_contract=False):
        app(["study", topic, "--out", str(tmp_path), *map(str, arguments)], standalone_mode=False)
        assert (tmp_path / f"{topic}.png").read_bytes().startswith(b"\x89PNG")
        result = json.loads((tmp_path / f"{topic}.json").read_text())
        if check_contract:
            assert_contract_holds(f"study_{topic}", list_key_paths(result))
        return result["rows"]

    return run_command


def test_distributions_and_divergence_match_torch(checkpoint):
    token_ids = make_prompt(150)
    actual = compute_log_distributions(create_engine(checkpoint("gqa"), kv_dtype="float32").model, token_ids)
    torch.testing.assert_close(actual, compute_hf_logprobs(checkpoint("gqa"), token_ids)[:-1], atol=1e-3, rtol=0)
    other = actual.roll(1, 0)
    expected = F.kl_div(other, actual, reduction="batchmean", log_target=True).item()
    assert compute_kl_divergence(actual, other) == pytest.approx(expected, rel=1e-4)


def test_memory_study_defaults_to_llama_3_8b(run_study, capsys):
    rows = run_study("memory", check_contract=True)
    assert rows[0] == {"tokens": 1024, "mha": 2**29, "gqa": 2**27, "window": 2**27, "ssm": 2**22}
    assert rows[-1] == {"tokens": 262_144, "mha": 2**37, "gqa": 2**35, "window": 1028 * 2**17, "ssm": 2**22}
    assert "137,439.0" in capsys.readouterr().out


def test_memory_study_reads_the_model_config(run_study, markup_checkpoint, checkpoint):
    assert run_study("memory", "--model", markup_checkpoint, "--tokens", 10)[0]["gqa"] == 10 * 256
    assert list(run_study("memory", "--model", checkpoint("mamba"))[0]) == ["tokens", "ssm"]


def test_tiled_attention_equals_naive_in_less_memory(run_study):
    short, long = run_study("attention", "--tokens", "100,2048", "--device", "cpu", check_contract=True)
    assert max(short["largest_difference"], long["largest_difference"]) < 1e-4
    if long["naive_bytes"] is not None:
        assert long["tiled_bytes"] < 4 * 2048**2 * 4 < long["naive_bytes"]


def test_window_study_matches_transformers(run_study, markup_checkpoint):
    narrow, wide = run_study(
        "window", "--model", markup_checkpoint, "--tokens", 100, "--window", "16,128", "--sinks", 0, check_contract=True
    )
    token_ids = torch.tensor(
        [encode_evaluation_text(load_tokenizer(markup_checkpoint), read_config(markup_checkpoint), 100)]
    )
    for row in (narrow, wide):
        oracle = hf.MistralForCausalLM.from_pretrained(markup_checkpoint, sliding_window=row["window"])
        assert row["perplexity"] == pytest.approx(oracle(token_ids, labels=token_ids).loss.exp().item(), rel=1e-3)
    assert narrow["coverage"] == pytest.approx(torch.ones(100, 100).tril().triu(-15).sum().item() / 5050)
    assert narrow["mean_absolute_difference"] > 0.01 and narrow["cosine_similarity"] < 0.99
    assert (wide["coverage"], wide["mean_absolute_difference"]) == pytest.approx((1, 0), abs=1e-6)


def test_s4_recurrence_equals_its_convolution(run_study):
    rows = run_study("ssm", check_contract=True)
    assert all(row["largest_difference"] < 1e-4 < 0.1 < row["largest_output"] for row in rows)
    decay_lengths = [row["memory_tokens"] for row in rows]
    assert decay_lengths == sorted(set(decay_lengths), reverse=True) and decay_lengths[0] < ssm.NUM_TOKENS - 1


def test_selective_deltas_match_transformers(checkpoint):
    actual = ssm.compute_selective_deltas(str(checkpoint("mamba")))
    oracle = hf.AutoModelForCausalLM.from_pretrained(checkpoint("mamba"))
    mixer = oracle.backbone.layers[1].mixer
    x_proj_outputs = []
    mixer.x_proj.register_forward_hook(lambda module, inputs, output: x_proj_outputs.append(output))
    with torch.no_grad():
        oracle(torch.tensor([list(map(int, actual.token_labels))]), use_cache=False)
        expected = F.softplus(mixer.dt_proj(x_proj_outputs[0][0, :, : mixer.time_step_rank]))
    torch.testing.assert_close(actual.deltas, expected, atol=1e-4, rtol=0)


def test_unsupported_arguments_are_rejected(run_study, checkpoint):
    for arguments, message in (
        (("window", "--model", checkpoint("mamba")), "full attention"),
        (("window", "--model", checkpoint("gqa")), "no tokenizer"),
        (("ssm", "--model", checkpoint("gqa")), "no state-space layer"),
        (("ssm", "--window", 4), "not --window"),
        (("memory", "--window", "4,8"), "one value"),
        (("attention", "--sinks", -1), "--sinks must be"),
    ):
        with pytest.raises(UserError, match=message):
            run_study(*arguments)
