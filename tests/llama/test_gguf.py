"""Serving GGUF files, and rejecting broken ones."""

import logging
import os
import struct

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, TokenType, quants

from cache.common.errors import UserError
from llama.backends.quantized_weights import Int4Weight, dequantize
from llama.checkpoint import gguf_weights
from llama.fingerprint import list_checkpoint_files
from llama.models import read_config
from llama.options import ModelOptions
from llama.planning.footprint import estimate_footprint
from server.processing.text.tokenizer import load_tokenizer
from stateserve import LLM, SamplingParams
from tests.llama.parity import assert_matches_transformers, parametrize_backends
from tests.utils.checkpoint import VOCAB
from tests.utils.engine import create_engine, make_prompt
from tests.utils.gguf_writer import save_gguf, write_gguf

TOKENS = ["<s>", "<|im_end|>", "<tag>", "a", "b", "1", "Ġ", "ab", "Ġab", "11", "111", "ba"]
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3, 3, 4] + [1] * (len(TOKENS) - 3),
    "tokenizer.ggml.merges": ["a b", "Ġ ab", "1 1", "11 1"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.chat_template": "{{ bos_token }}{% for message in messages %}{{ message.content }}<tag>{% endfor %}",
}


@pytest.fixture
def path(tmp_path):
    return save_gguf(tmp_path, "gqa", metadata=TOKENIZER | {"general.sampling.temp": 0.0})[0]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, {}) for name in ("gqa", "mha", "llama3", "yarn", "qwen2", "qwen3")),
        ("gemma3", {"query_pre_attn_scalar": 16}),
        ("gemma4", {"hidden_size_per_layer_input": 32}),
    ],
    ids=str,
)
def test_gguf_model_matches_transformers(tmp_path, name, overrides):
    path, dense_directory = save_gguf(tmp_path, name, **overrides)
    assert_matches_transformers(path, make_prompt(70), hf_directory=dense_directory, backend="reference")


@parametrize_backends
@pytest.mark.parametrize("type_name", ["Q4_0", "Q8_0", "F16"])
def test_split_gguf_model_matches_transformers(tmp_path, caplog, type_name, backend):
    path, dense_directory = save_gguf(tmp_path, "gqa", type_name, split_max_tensors=8)
    tolerance = 0.3 if type_name == "Q4_0" else 0.15  # the CPU multiplies 4-bit weights by int8 inputs
    with caplog.at_level(logging.INFO):
        assert_matches_transformers(path, make_prompt(40), tolerance, dense_directory, backend=backend)
    assert ("to bfloat16: 15 in Q8_0" in caplog.text) == (type_name == "Q8_0")
    assert list_checkpoint_files(path, ModelOptions()) == sorted(tmp_path.glob("*.gguf"))
    max(tmp_path.glob("*.gguf")).unlink()
    with pytest.raises(UserError, match=r"00003-of-00003.gguf: No such file"):
        read_config(path)


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_1", "Q4_K"])
def test_4_bit_blocks_are_repacked_without_loss(path, monkeypatch, type_name):
    monkeypatch.setattr(gguf_weights, "CHUNK_ELEMENTS", 1024)
    ggml_type = GGMLQuantizationType[type_name]
    block_size, block_bytes = GGML_QUANT_SIZES[ggml_type]
    blocks = np.random.default_rng(0).integers(0, 256, (5, 512 // block_size, block_bytes), np.uint8)
    blocks[..., [1, 3]] &= 0xBF  # keeps the float16 factors finite
    data = blocks.reshape(5, -1)
    file = write_gguf(path.with_name("blocks.gguf"), "llama", {}, [("output.weight", data, ggml_type)])
    weight = gguf_weights.index_gguf(file, read_config(path))["output.weight"]()
    assert isinstance(weight, Int4Weight)
    assert torch.equal(dequantize(weight, torch.float32), torch.from_numpy(quants.dequantize(data, ggml_type)))


def test_llm_uses_the_tokenizer_template_and_sampling_defaults_of_the_file(path):
    with LLM(str(path), backend="reference", cache_budget="8MiB") as llm:
        [expected] = llm.generate([[0, 7, 8, 2]], SamplingParams(max_tokens=8, temperature=0))
        [output] = llm.generate(["ab ab<tag>"], SamplingParams(max_tokens=8))
    assert output.token_ids == expected.token_ids
    assert read_config(path).eos_token_ids == (TOKENS.index("<|im_end|>"),)
    assert load_tokenizer(path, owns_process=False).get_template_source() == TOKENIZER["tokenizer.chat_template"]


def test_weights_that_fit_only_in_4_bits_are_loaded_only_if_stored_so(tmp_path, path, monkeypatch):
    monkeypatch.setattr("llama.loader.get_free_device_memory", lambda device: 100_000)
    create_engine(path, backend="reference")
    with pytest.raises(UserError, match="the weights need"):
        create_engine(save_gguf(tmp_path / "widened", "gqa", "Q8_0")[0], backend="reference")


def test_plan_counts_4_bit_matrices_as_stored(path):
    footprint = estimate_footprint(path, ModelOptions())
    num_matrix_parameters = VOCAB * 64 + 2 * 64 * (64 + 32 + 32 + 64 + 3 * 96)
    assert footprint.weights_bytes == num_matrix_parameters * 18 // 32 + 5 * 64 * 2
    assert (footprint.weights_format, footprint.unsupported_reason) == ("Q4_0 and bfloat16", None)


@pytest.mark.parametrize(
    ("pre_tokenizer", "expected"),
    [
        ("llama-bpe", ["<s>", "ba", "Ġ", "111", "1", "<|im_end|>"]),
        ("qwen2", ["b", "a", "Ġ", "1", "1", "1", "1", "<|im_end|>"]),
        ("gpt-2", ["b", "a", "Ġ", "11", "11", "<|im_end|>"]),
    ],
)
def test_pre_tokenizer_is_the_one_that_the_file_names(tmp_path, pre_tokenizer, expected):
    file = write_gguf(tmp_path / "vocabulary.gguf", "llama", TOKENIZER | {"tokenizer.ggml.pre": pre_tokenizer})
    token_ids = load_tokenizer(file, owns_process=False).encode("ba 1111<|im_end|>", add_special_tokens=True)
    assert [TOKENS[token_id] for token_id in token_ids] == expected


def test_sentencepiece_vocabulary_merges_by_score(tmp_path):
    tokens = ["<s>", "<0x21>", "▁", "a", "b", "ab", "ba", "▁a"]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(TokenType.CONTROL), int(TokenType.BYTE)] + [1] * 6,
        "tokenizer.ggml.scores": [0.0] * 5 + [-2.0, -1.0, -3.0],
        "tokenizer.ggml.bos_token_id": 0,
    }
    tokenizer = load_tokenizer(write_gguf(tmp_path / "vocabulary.gguf", "llama", metadata), owns_process=False)
    token_ids = tokenizer.encode("aba!", add_special_tokens=True)
    assert [tokens[token_id] for token_id in token_ids] == ["<s>", "▁a", "ba", "<0x21>"]
    assert tokenizer.decode(token_ids[1:]) == "aba!"


@pytest.mark.parametrize(("key", "value"), [("pre", "novel"), ("pre", None), ("model", "t5"), ("merges", None)])
def test_unknown_tokenizer_is_rejected_with_its_key(tmp_path, key, value):
    file = write_gguf(tmp_path / "vocabulary.gguf", "llama", TOKENIZER | {f"tokenizer.ggml.{key}": value})
    with pytest.raises(UserError, match=f"vocabulary.gguf: tokenizer.ggml.{key} "):
        load_tokenizer(file, owns_process=False)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "falcon"}, "general.architecture 'falcon' is not supported"),
        ({"llama.expert_count": 8}, "mixtures of experts are not supported"),
        ({"{arch}.block_count": None}, "block_count is missing"),
        ({"{arch}.block_count": 1}, "blk.1.* does not use"),
        ({"{arch}.feed_forward_length": 64}, r"ffn_gate.weight .* has the shape \(96, 64\)"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count is 8"),
        ({"split.count": 2}, "one of 2 splits"),
    ],
    ids=str,
)
def test_invalid_metadata_is_rejected_with_its_cause(tmp_path, metadata, message):
    with pytest.raises(UserError, match=message):
        create_engine(save_gguf(tmp_path, "gqa", metadata=metadata)[0], backend="reference")


def test_file_that_is_truncated_anywhere_is_rejected(path):
    for size in [path.stat().st_size - 40, *range(4000, 3, -37)]:
        os.truncate(path, size)
        with pytest.raises(UserError, match=r"model.gguf: it is truncated"):
            read_config(path)


def test_corrupt_header_raises_only_user_errors(path):
    content = np.fromfile(path, np.uint8)
    generator = np.random.default_rng(0)
    num_rejected = 0
    for index in generator.integers(0, 2200, 300):
        corrupt = content.copy()
        corrupt[index] ^= 1 << generator.integers(8)
        corrupt.tofile(path)
        try:
            read_config(path)
        except UserError:
            num_rejected += 1
    assert num_rejected > 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "not a GGUF file"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "corrupt"),
        (b"GGUF" + struct.pack("<IQQQ1sIQIQ", 3, 1, 0, 1, b"x", 1, 32, 999, 0), "unknown ggml type 999"),
    ],
)
def test_invalid_header_is_rejected_with_its_cause(tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_config(tmp_path / "model.gguf")
