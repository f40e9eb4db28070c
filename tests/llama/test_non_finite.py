"""`BatchResult.non_finite_sequences`, on batches that are executed without the engine."""

import numpy as np
import pytest
import torch

from cache.common.errors import UserError
from llama.backends.batch import LOGIT_ADJUSTMENT_DTYPE, SAMPLING_PARAMS_DTYPE, Batch
from tests.utils.checkpoint import VOCAB, build_hf_model, compute_hf_logprobs
from tests.utils.engine import DEVICE, create_engine, make_prompt

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="tests the CPU and reference back ends")
BAD_TOKEN = 1
CLEAN_PROMPTS = [make_prompt(21, seed=1), make_prompt(7, seed=2)]
BAD_PROMPT = [*make_prompt(17), BAD_TOKEN, *make_prompt(22)]
LARGE_BFLOAT16 = {"dtype": torch.bfloat16, "hidden_size": 384, "intermediate_size": 768}
REFERENCE = {"backend": "reference"}


def execute_prompts(model, prompts, should_sample=True):
    """Run one step from position 0, in the pages from 0 on. Returns the flagged sequences and the samples."""
    layout = model.cache_config.layout
    sequences = []
    num_tokens = 0
    num_pages = 0
    for prompt in prompts:
        fields = [num_tokens, len(prompt), 0]
        for block in layout.blocks:
            fields += [num_pages, 0]
            num_pages += block.strategy.get_required_blocks(0, len(prompt)).num_blocks * block.num_pages
        sequences.append(fields)
        num_tokens += len(prompt)
    params = np.zeros(len(prompts) if should_sample else 0, SAMPLING_PARAMS_DTYPE)
    params["token_index"] = np.cumsum([len(prompt) for prompt in prompts])[: len(params)] - 1
    values = {"target": -1, "vocab_size": VOCAB, "num_logprobs": 20, "mask_index": -1, "temperature": 1, "top_p": 0.9}
    for name, value in values.items():
        params[name] = value
    batch = Batch(
        token_ids=np.concatenate(prompts, dtype=np.int32),
        sequences=np.array(sequences, np.int32),
        first_visible=np.zeros((len(layout.blocks), num_tokens), np.int32),
        pages=np.arange(num_pages, dtype=np.int32),
        page_copies=[],
        sampling_params=params,
        logit_adjustments=np.empty(0, LOGIT_ADJUSTMENT_DTYPE),
        token_masks=[],
    )
    result = model.executor.execute(batch)()
    assert all(0 <= token < VOCAB for token in result.samples["token"])
    return result.non_finite_sequences, result.samples.copy()


def assert_only_bad_prompt_is_flagged(model):
    first, last = CLEAN_PROMPTS
    clean_batch = [first, make_prompt(len(BAD_PROMPT)), last]
    flagged, expected = execute_prompts(model, clean_batch)
    assert flagged == []
    assert execute_prompts(model, [first, BAD_PROMPT, last], should_sample=False)[0] == [1]
    flagged, samples = execute_prompts(model, [first, BAD_PROMPT, last])
    assert flagged == [1]
    assert samples[::2].tobytes() == expected[::2].tobytes()

    # These steps reuse the pages and the activation rows of `BAD_PROMPT`, at first only in part.
    assert execute_prompts(model, [first, make_prompt(17)])[0] == []
    flagged, samples = execute_prompts(model, clean_batch)
    assert flagged == []
    assert samples.tobytes() == expected.tobytes()


def save_model(model, directory, dtype=torch.float32):
    model.to(dtype).save_pretrained(directory)
    return directory


def build_with_trigger(name, projection, rows, weight, **overrides):
    """All weights are finite. `rows` of the first `projection` have `weight` for an input that only BAD_TOKEN sets."""
    model = build_hf_model(name, tie_word_embeddings=False, **overrides)
    embedding = model.get_input_embeddings().weight
    embedding[:, 0] = 0
    embedding[BAD_TOKEN, 0] = 100
    parameters = dict(model.named_parameters())
    for key, tensor in parameters.items():
        if key.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            tensor[0] = 0
    next(tensor for key, tensor in parameters.items() if projection in key)[rows, 0] = weight
    return model


@pytest.mark.parametrize(
    ("name", "overrides", "options", "value"),
    [
        ("gqa", {}, {}, torch.nan),
        ("gqa", {"tie_word_embeddings": False}, {}, torch.inf),
        ("gqa", {}, {"weights": "int8"}, torch.nan),
        ("gqa", LARGE_BFLOAT16 | {"vocab_size": 512}, {}, torch.nan),
        ("hybrid", {}, {}, -torch.inf),
        ("gqa", {}, REFERENCE, torch.nan),
    ],
    ids=str,
)
def test_non_finite_embedding_flags_only_prompts_that_use_it(tmp_path, name, overrides, options, value):
    model = build_hf_model(name, **overrides)
    model.get_input_embeddings().weight[BAD_TOKEN, 3:] = value
    save_model(model, tmp_path, overrides.get("dtype", torch.float32))
    assert_only_bad_prompt_is_flagged(create_engine(tmp_path, **options).model)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_tied_head_excludes_token_with_non_finite_embedding(checkpoint, tmp_path, backend):
    source = build_hf_model("gqa")
    source.get_input_embeddings().weight[BAD_TOKEN] = torch.nan
    model = create_engine(save_model(source, tmp_path), backend=backend, kv_dtype="float32").model
    execute_prompts(model, CLEAN_PROMPTS[:1])
    expected = compute_hf_logprobs(checkpoint("gqa"), CLEAN_PROMPTS[0])[-1]
    expected[BAD_TOKEN] = -torch.inf
    torch.testing.assert_close(model.executor.get_logits(1)[0].softmax(0), expected.softmax(0), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "projection", "rows", "overrides", "options"),
    [
        ("gqa", "q_proj", 3, {}, {}),
        ("gqa", "k_proj", 3, {}, {}),
        ("gqa", "v_proj", 3, {}, {}),
        ("gqa", "1.self_attn.v_proj", 3, {}, {"kv_dtype": "int8"}),
        ("odd", "1.self_attn.k_proj", 21, {}, {"kv_dtype": "float32"}),
        ("gqa", "up_proj", 3, {}, {}),
        ("gqa", "up_proj", 3, LARGE_BFLOAT16, {}),
        ("mamba", "in_proj", 3, {}, {}),
        ("mamba2", "1.mixer.in_proj", -1, {}, {}),  # dt of the last layer
        ("gqa", "up_proj", 3, {"hidden_act": "gelu"}, {}),
        ("gqa", "up_proj", 3, {"hidden_act": "gelu"}, REFERENCE),
        ("gqa", "1.self_attn.k_proj", 3, {}, REFERENCE),
        ("mamba2", "1.mixer.in_proj", -1, {}, REFERENCE),
    ],
    ids=str,
)
def test_overflow_flags_only_its_sequence(tmp_path, name, projection, rows, overrides, options):
    model = build_with_trigger(name, projection, rows, -3e38, **overrides)
    save_model(model, tmp_path, overrides.get("dtype", torch.float32))
    assert_only_bad_prompt_is_flagged(create_engine(tmp_path, **options).model)


def test_int8_inputs_propagate_overflow(tmp_path):
    """The gate's product overflows only for BAD_TOKEN, and `down_proj` then rounds it to int8."""
    model = build_with_trigger("gqa", "up_proj", 3, 0)
    model.get_input_embeddings().weight[:, 1:] = 0  # or int8 rounding would leak the other inputs into input 0
    layer = model.model.layers[0]
    layer.post_attention_layernorm.weight[0] = 1
    layer.mlp.gate_proj.weight[:, 0] = 3e18
    layer.mlp.up_proj.weight[:, 0] = 3e18
    for tensor in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight):
        tensor.zero_()
    model = create_engine(save_model(model, tmp_path), weights="int8").model
    assert execute_prompts(model, [CLEAN_PROMPTS[0], BAD_PROMPT], should_sample=False)[0] == [1]


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_float16_kv_overflow_is_flagged(tmp_path, projection, backend):
    save_model(build_with_trigger("gqa", projection, 3, 1e5), tmp_path)
    assert_only_bad_prompt_is_flagged(create_engine(tmp_path, backend=backend, kv_dtype="float16").model)
    assert execute_prompts(create_engine(tmp_path, backend=backend, kv_dtype="float32").model, [BAD_PROMPT])[0] == []


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_infinite_logit_is_flagged(tmp_path, backend):
    save_model(build_with_trigger("gqa", "lm_head", VOCAB - 1, 3e38), tmp_path)
    assert execute_prompts(create_engine(tmp_path, backend=backend).model, [*CLEAN_PROMPTS, [5, BAD_TOKEN]])[0] == [2]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gqa", "model.layers.1.mlp.down_proj.weight", torch.nan),
        ("gqa", "model.norm.weight", torch.inf),
        ("mha", "model.layers.0.self_attn.o_proj.bias", -torch.inf),
        ("mha", "lm_head.weight", torch.nan),
        ("mamba", "backbone.layers.0.mixer.A_log", torch.nan),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_non_finite_weight_is_rejected_at_load(tmp_path, name, key, value, dtype):
    model = build_hf_model(name)
    model.get_parameter(key).view(-1)[37] = value
    with pytest.raises(UserError, match=f"{key} contains NaN or infinity"):
        create_engine(save_model(model, tmp_path, dtype))
