"""The sampling kernels alone, on given logits, against the reference back end's sorting."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from cache.common.math import ceil_div
from llama.backends.batch import LOGIT_ADJUSTMENT_DTYPE, SAMPLE_DTYPE, SAMPLING_PARAMS_DTYPE
from llama.backends.cuda.batch_metadata import BatchLayout, GraphBucket, GraphInputs
from llama.backends.cuda.ops.sampling import CudaSampler
from llama.backends.reference.sampling import compute_probabilities, sample_tokens
from tests.cuda.batches import make_batch
from tests.utils.fake_devices import HAS_GPU, DefaultDevice

NUM_LOGITS = 50_003 if HAS_GPU else 301
VOCAB_SIZE = NUM_LOGITS - 7
DEFAULT_PARAMS = {
    "target": -1,
    "vocab_size": VOCAB_SIZE,
    "num_logprobs": -1,
    "mask_index": -1,
    "temperature": 1,
    "top_p": 1,
}


def make_sampling_batch(seeds, adjustments=(), masks=(), **params):
    """Return a batch with one logit row for each seed. `params` are fields of `SAMPLING_PARAMS_DTYPE`."""
    batch = make_batch([[1]])
    batch.sampling_params = np.zeros(len(seeds), SAMPLING_PARAMS_DTYPE)
    for name, value in (DEFAULT_PARAMS | {"seed": seeds, "num_adjustments": len(adjustments)} | params).items():
        batch.sampling_params[name] = value
    batch.logit_adjustments = np.array(list(adjustments), LOGIT_ADJUSTMENT_DTYPE)
    batch.token_masks = list(masks)
    return batch


@pytest.fixture(scope="module")
def sample():
    """A function of one row of logits and a batch, which returns the batch's samples."""
    device = DefaultDevice()
    sampler = CudaSampler(device, NUM_LOGITS)
    metadata = torch.zeros(1 << 16, dtype=torch.int32, device=device.torch_device)

    def run_sampler(logits, batch):
        layout = BatchLayout(GraphBucket(has_prefill=True, num_tokens=1, num_sequences=len(batch.sampling_params)), [])
        staging = layout.pack_batch(batch, cache_address=0, device=device)
        metadata[: len(staging.metadata)] = staging.metadata
        sampler.logits[:] = logits
        sampler.run(GraphInputs(layout, metadata))
        device.record_event()()
        return staging.samples.numpy().view(SAMPLE_DTYPE).copy()

    return run_sampler


def make_logits_with_ties():
    """A few ids are likely, some in one chunk and some tied. All the others have about a tenth of the probability."""
    logits = torch.randn(NUM_LOGITS, generator=torch.Generator().manual_seed(0)) - np.log(NUM_LOGITS)
    logits[[5, 6, 70, 200, 201, 250]] = torch.tensor([1.5, 0.0, 1.5, 1.0, 0.0, -0.5])
    logits[VOCAB_SIZE + 1] = 9  # outside the tokenizer's vocabulary
    return logits


def make_token_mask(allowed_ids):
    bits = np.zeros(ceil_div(VOCAB_SIZE, 32) * 32, np.uint8)
    bits[allowed_ids] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 0.6, "top_k": 4},
        {"top_k": 40, "top_p": 0.8},
        {"top_p": 0.6},
        {"top_p": 0.95, "min_p": 0.5},
        {"temperature": 2, "top_k": NUM_LOGITS // 2, "min_p": 0.4},
        {"top_k": 3, "mask_index": 1, "masks": [make_token_mask([5]), make_token_mask([6, 31, 200, 250])]},
        {"top_p": 1e-9, "adjustments": [(5, 2, 0), (250, 0.5, 1.75)]},
    ],
    ids=lambda params: "-".join(params) or "default",
)
def test_samples_follow_the_reference_distribution(sample, params):
    logits = make_logits_with_ties()
    num_batches = 16 if HAS_GPU else 2
    batch_size = 512 if HAS_GPU else 16
    all_seeds = np.arange(num_batches * batch_size, dtype=np.int64).reshape(num_batches, batch_size) << 31
    batches = [make_sampling_batch(seeds, **params) for seeds in all_seeds]
    for batch in batches:  # each row needs its own adjustments, because the kernels overwrite them
        batch.sampling_params["first_adjustment"] = np.arange(batch_size) * len(batch.logit_adjustments)
        batch.logit_adjustments = np.tile(batch.logit_adjustments, batch_size)
    expected = compute_probabilities(logits.clone(), batches[0].sampling_params[0], batches[0]).numpy()
    token_ids = np.concatenate([sample(logits, batch)["token"] for batch in batches])
    assert (expected[token_ids] > 0).all()
    frequencies = np.bincount(token_ids, minlength=VOCAB_SIZE) / len(token_ids)
    standard_errors = np.sqrt(expected * (1 - expected) / len(token_ids))
    assert (abs(frequencies - expected) <= 4 * standard_errors)[expected > 0.02].all()
    assert len(set(token_ids)) > 1


def test_sample_depends_only_on_its_seed(sample):
    logits = torch.zeros(NUM_LOGITS)
    token_ids = sample(logits, make_sampling_batch([1, 2, 1 + 2**40, 1], top_k=[0, 0, 0, NUM_LOGITS]))["token"]
    assert token_ids[0] == token_ids[3] == sample(logits, make_sampling_batch([1]))["token"][0]
    assert len(set(token_ids)) == 3


def test_logprobs_precede_logit_adjustments(sample):
    logits = make_logits_with_ties()
    batch = make_sampling_batch(
        seeds=[0, 0, 0],
        adjustments=[(9, 1, 0.5), (201, 1.5, 30)],
        num_adjustments=[0, 2, 0],
        temperature=0,
        num_logprobs=[20, 2, 0],
        target=[-1, -1, NUM_LOGITS - 1],
    )
    actual = sample(logits, batch)
    expected = sample_tokens(logits.repeat(3, 1), batch)
    assert actual["token"].tolist() == [5, 201, NUM_LOGITS - 1]
    assert actual["logprob"] == pytest.approx(expected["logprob"], abs=1e-5)
    for row, count in enumerate(batch.sampling_params["num_logprobs"]):
        assert actual["top_ids"][row, :count].tolist() == expected["top_ids"][row, :count].tolist()
        assert actual["top_logprobs"][row, :count] == pytest.approx(expected["top_logprobs"][row, :count], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_non_finite_logits_give_an_allowed_token(sample, value):
    params = {"temperature": [0, 1, 1e30, 1e-6, 1], "top_k": [0, 0, 2, 0, 0], "top_p": [1, 1, 0.5, 0.5, 0.5]}
    logits = torch.full([NUM_LOGITS], value)
    batch = make_sampling_batch(range(5), num_logprobs=2, **params)
    assert all(0 <= token_id < VOCAB_SIZE for token_id in sample(logits, batch)["token"])
    masked_batch = make_sampling_batch(range(5), masks=[make_token_mask([40, 99])], mask_index=0, **params)
    assert set(sample(logits, masked_batch)["token"]) <= {40, 99}
