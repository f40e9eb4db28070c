"""The packed KV dtypes' formulas, transforms and calibration, on the reference back end."""

import logging
import shutil

import pytest
import torch

from cache.common.errors import UserError
from llama.backends.reference.kv_codec import decode_vectors, encode_vectors
from llama.cache_config import build_cache_config
from llama.calibration.store import load_calibration
from llama.checkpoint.weights import CheckpointWeights
from llama.fingerprint import list_checkpoint_files
from llama.layers.kv_transform import KVMoments, build_uncalibrated_transform, fit_kv_transform
from llama.models import read_config
from llama.options import ModelOptions
from server.tools.study.quality import compute_kl_divergence, compute_log_distributions
from tests.utils.checkpoint import compute_hf_logprobs
from tests.utils.engine import create_engine, make_prompt


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def round_to_int4(x):
    return decode_vectors(encode_vectors(x, "int4"), "int4")


def load_calibration_values(directory):
    config = read_config(directory)
    weights = CheckpointWeights(config, torch.device("cpu"), directory)
    calibration = load_calibration(list_checkpoint_files(directory, ModelOptions()), config, weights, 100)
    transforms = calibration.kv_transforms.items()
    return calibration.retrieval_scores, {
        index: [x.tolist() for x in each.tensors.values()] for index, each in transforms
    }


@pytest.mark.parametrize(
    ("dtype", "formula", "head_bytes"),
    [("int4", "n · 2 · 2 · 2 · (16 · 0.5 + 4)", 12 + 12), ("k8v4", "n · 2 · 2 · 2 · (16 · 0.75 + 4)", 20 + 12)],
)
def test_formula_counts_the_scales(checkpoint, dtype, formula, head_bytes):
    layout = build_cache_config(read_config(checkpoint("gqa")), ModelOptions(kv_dtype=dtype)).layout
    assert layout.strategies[0].format_formula() == formula
    assert layout.strategies[0].compute_theoretical_bytes(10) == {"kv": 10 * 2 * 2 * head_bytes}
    assert layout.page_bytes == 16 * 2 * 2 * head_bytes


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("odd", {}, "multiple of 8"), ("gqa", {"block_size": 1}, "2 or more"), ("deepseek-v2", {}, "latent attention")],
)
def test_shapes_that_cannot_be_packed_are_rejected(checkpoint, name, options, message):
    with pytest.raises(UserError, match=message):
        build_cache_config(read_config(checkpoint(name)), ModelOptions(kv_dtype="int4", **options))


def test_int4_error_is_below_that_of_the_best_fixed_step():
    """For normally distributed values, 16 evenly spaced levels give a mean squared error of 0.0115 (Max, 1960)."""
    x = torch.randn(1000, 64, generator=torch.Generator().manual_seed(0))
    assert (round_to_int4(x) - x).square().mean() < 0.0115


def test_fitted_transform_reduces_the_error_of_scores():
    generator = torch.Generator().manual_seed(0)
    deviations = torch.logspace(-1, 1, 40)
    k = torch.randn(1, 500, 40, generator=generator) * deviations + 5
    q = torch.randn(1, 500, 40, generator=generator) / deviations
    moments = {"keys": k[0].T.cov()[None], "queries": q.mT @ q, "values": torch.zeros(1, 40, 40)}
    transform = fit_kv_transform(
        KVMoments(key_means=k.mean(1, keepdim=True), range_shift=8, output_weights=torch.zeros(1, 40, 40), **moments)
    )

    def measure_error(transform):
        stored = round_to_int4(k @ transform.key.float() - transform.key_means)
        return (q @ transform.query.float() @ (stored + transform.key_means).mT - q @ k.mT).norm()

    assert measure_error(transform) < 0.15 * measure_error(build_uncalibrated_transform(1, 40))
    torch.testing.assert_close(
        transform.value.float() @ transform.output.float(), torch.eye(40)[None], atol=0.01, rtol=0
    )


def test_calibration_is_cached_and_a_damaged_file_is_recomputed_identically(checkpoint, cache_home, caplog):
    caplog.set_level(logging.INFO)
    expected = load_calibration_values(checkpoint("gqa"))
    assert load_calibration_values(checkpoint("gqa")) == expected
    assert caplog.text.count("Calibrating") == 1
    (file,) = cache_home.rglob("*.calibration")
    file.write_bytes(file.read_bytes()[:-1])
    assert load_calibration_values(checkpoint("gqa")) == expected
    assert caplog.text.count("Calibrating") == 2


def test_changed_weights_are_calibrated_again(checkpoint, cache_home, tmp_path):
    directory = shutil.copytree(checkpoint("gqa"), tmp_path / "model")
    load_calibration_values(directory)
    content = bytearray((directory / "model.safetensors").read_bytes())
    content[-4] ^= 1
    (directory / "model.safetensors").write_bytes(content)
    load_calibration_values(directory)
    assert len(list(cache_home.rglob("*.calibration"))) == 2


def test_unwritable_cache_directory_only_warns(checkpoint, cache_home, caplog):
    cache_home.write_text("a file instead of a directory")
    retrieval_scores, _ = load_calibration_values(checkpoint("gqa"))
    assert list(retrieval_scores) == [0, 1] and "was not cached" in caplog.text


@pytest.mark.parametrize("name", ["gqa", "qwen3", "qwen3_5", "gemma4", "hybrid"])
def test_divergence_from_transformers_follows_the_bits(checkpoint, name):
    tokens = make_prompt(80)
    expected = compute_hf_logprobs(checkpoint(name), tokens[:-1])
    int8, k8v4, int4 = (
        compute_kl_divergence(
            expected,
            compute_log_distributions(
                create_engine(checkpoint(name), backend="reference", kv_dtype=dtype).model, tokens
            ),
        )
        for dtype in ("int8", "k8v4", "int4")
    )
    assert int8 < k8v4 < int4 < 1000 * int8  # four bits fewer multiply the squared error by about 256
