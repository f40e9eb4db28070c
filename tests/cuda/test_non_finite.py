"""`execute` reports the sequences with a NaN or an infinity, and no other sequence is affected."""

from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from cache.common.math import ceil_div
from llama.backends.batch import LOGIT_ADJUSTMENT_DTYPE
from tests.cuda.batches import make_batch
from tests.utils.checkpoint import VOCAB, build_hf_model
from tests.utils.engine import make_prompt
from tests.utils.fake_devices import create_cuda_engine

NON_FINITE_TOKEN = 0  # also the token of padding rows; `make_prompt` never returns it

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")


def create_executor(directory, name, parameter, index, value=torch.nan, dtype=torch.float32, is_tied=False, **options):
    """Load one layer of checkpoint `name`, with `value` at `index` of the weight whose name contains `parameter`."""
    model = build_hf_model(name, dtype, num_hidden_layers=1, tie_word_embeddings=is_tied).to(dtype)
    (weight,) = (tensor for key, tensor in model.named_parameters() if parameter in key)
    weight[index] = value
    model.save_pretrained(directory)
    with mock.patch("llama.layers.builder.is_finite", return_value=True):  # a non-finite weight simulates an overflow
        return create_cuda_engine(directory, **options).model.executor


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("gqa", torch.nan, {"is_tied": True}),
        ("gqa", torch.inf, {"dtype": torch.float16}),
        ("gqa", torch.nan, {"dtype": torch.float16, "weights": "int8", "kv_dtype": "int8"}),
        ("mamba", torch.nan, {}),
        ("mamba2", torch.nan, {}),
    ],
    ids=["tied", "infinity", "int8", "mamba", "mamba2"],
)
def test_non_finite_embedding_affects_only_its_sequences(tmp_path, name, value, options):
    executor = create_executor(tmp_path, name, "embed", NON_FINITE_TOKEN, value, **options)

    def run_steps(token):
        """Run a prefill step with `token` in sequences 0 and 2, then a decode step on the device's sampled ids."""
        prompts = [[5, token, 6], make_prompt(3), [token]]
        wait_for_prefill = executor.execute(make_batch(prompts, sampled=[1, 2]))
        token_lists = [[9], [~0], [~1]]
        wait_for_decode = executor.execute(make_batch(token_lists, [len(tokens) for tokens in prompts]))
        return wait_for_prefill(), wait_for_decode()

    corrupted_results = run_steps(NON_FINITE_TOKEN)
    clean_results = run_steps(4)  # reuses the pages that now contain NaN
    unaffected_rows = ([0], [1])
    for corrupted, clean, rows in zip(corrupted_results, clean_results, unaffected_rows, strict=True):
        assert corrupted.non_finite_sequences == [0, 2]
        assert set(corrupted.samples["token"]) <= set(range(VOCAB))
        assert clean.non_finite_sequences == []
        for field in ("token", "logprob"):
            assert corrupted.samples[field][rows].tolist() == clean.samples[field][rows].tolist()


def test_non_finite_embedding_is_flagged_in_decode_steps(tmp_path):
    executor = create_executor(tmp_path, "gqa", "embed", (NON_FINITE_TOKEN, 3), torch.inf)
    assert executor.execute(make_batch([[NON_FINITE_TOKEN]]))().non_finite_sequences == [0]
    batch = make_batch([[5], [6]])
    batch.logit_adjustments = np.array(
        [(NON_FINITE_TOKEN, 1, -100), (NON_FINITE_TOKEN, 1, 100)], LOGIT_ADJUSTMENT_DTYPE
    )
    batch.sampling_params[["first_adjustment", "num_adjustments"]] = [(0, 1), (1, 1)]
    assert executor.execute(batch)().non_finite_sequences == []
    assert executor.execute(make_batch([[~0], [~1]], [1, 1]))().non_finite_sequences == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameter", "value", "options"),
    [
        ("gqa", "k_proj", 1e9, {"kv_dtype": "float16"}),
        ("gqa", "v_proj", torch.inf, {}),
        ("gqa", "k_proj", torch.nan, {"kv_dtype": "int8"}),
        ("gqa", "v_proj", torch.nan, {"kv_dtype": "int8"}),
        ("mamba", "dt_proj.weight", torch.nan, {}),
    ],
)
def test_non_finite_values_in_the_last_mixer_are_flagged_without_logits(tmp_path, name, parameter, value, options):
    executor = create_executor(tmp_path, name, parameter, (0, 0), value, **options)
    assert executor.execute(make_batch([make_prompt(3), [5]], sampled=[]))().non_finite_sequences == [0, 1]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_non_finite_logit_is_flagged(tmp_path, value):
    executor = create_executor(tmp_path, "gqa", "lm_head", (VOCAB - 1, 0), value)
    batch = make_batch([make_prompt(3), make_prompt(2), make_prompt(4)], sampled=[1, 2])
    batch.sampling_params["target"][1] = 5  # scored, not sampled
    assert executor.execute(batch)().non_finite_sequences == [1, 2]


def test_masks_and_logit_adjustments_are_not_flagged(checkpoint):
    batch = make_batch([[5]])
    batch.logit_adjustments = np.array([(7, 1, -np.inf), (8, 1, np.inf)], LOGIT_ADJUSTMENT_DTYPE)
    batch.token_masks = [np.full(ceil_div(VOCAB, 32), 0xFF00, np.int32)]
    batch.sampling_params[["num_adjustments", "mask_index"]] = (2, 0)
    result = create_cuda_engine(checkpoint("gqa")).model.executor.execute(batch)()
    assert result.samples["token"].tolist() == [8]
    assert result.non_finite_sequences == []
