"""Loading a tokenizer, against the `tokenizers` library's own reading of tokenizer.json."""

import json

import pytest
from tokenizers import Tokenizer, processors

from llama.checkpoint.download import fetch_checkpoint
from server.processing.text.tokenizer import load_tokenizer
from tests.utils.checkpoint import SMOLLM

TEXT = "Steps:\n\n1. Boil  the water, 2024 times!! 🦒<|im_end|> é"


@pytest.fixture
def oracle(byte_level_directory):
    return Tokenizer.from_file(str(byte_level_directory / "tokenizer.json"))


def save_and_load(directory, backend, **config):
    backend.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(directory)


@pytest.mark.hub
def test_default_model_has_the_ids_of_its_tokenizer_json():
    directory = fetch_checkpoint(SMOLLM, tokenizer=True)
    expected = Tokenizer.from_file(str(directory / "tokenizer.json")).encode(TEXT).ids
    assert load_tokenizer(directory).encode(TEXT, add_special_tokens=True) == expected


@pytest.mark.parametrize("class_name", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "GemmaTokenizer"])
def test_tokenizer_class_changes_no_id_and_adds_no_token(tmp_path, oracle, class_name):
    tokenizer = save_and_load(tmp_path, oracle, tokenizer_class=class_name, pad_token="<pad>", vocab_size=7)
    token_ids = tokenizer.encode(TEXT, add_special_tokens=True)
    assert token_ids == oracle.encode(TEXT).ids
    assert tokenizer.decode(token_ids) == TEXT
    assert (tokenizer.vocab_size, tokenizer.eos_token_id) == (oracle.get_vocab_size(), None)


@pytest.mark.parametrize("has_bos", [False, True])
def test_post_processor_overrides_add_bos_token(tmp_path, oracle, has_bos):
    if has_bos:
        oracle.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    tokenizer = save_and_load(tmp_path, oracle, bos_token="<|endoftext|>", add_bos_token=not has_bos)
    assert tokenizer.encode(TEXT, add_special_tokens=True) == oracle.encode(TEXT).ids


def test_configured_tokens_are_added_only_with_their_declared_ids(tmp_path, oracle):
    oracle.add_tokens(["<end>"])
    size = oracle.get_vocab_size()
    added_tokens = {size: {"content": "<next>", "special": True}, size + 9: {"content": "<gap>", "special": True}}
    tokenizer = save_and_load(tmp_path, oracle, added_tokens_decoder=added_tokens, eos_token="<end>", pad_token="!")
    assert tokenizer.encode("<end><next>", add_special_tokens=False) == [size - 1, size]
    assert tokenizer.encode(f"{TEXT}<gap>", add_special_tokens=False) == oracle.encode(f"{TEXT}<gap>").ids
    assert (tokenizer.eos_token_id, tokenizer.special_token_ids) == (size - 1, {0, 1, 2, size - 1, size})


def test_vocab_json_without_tokenizer_json_is_loaded(tmp_path, oracle):
    oracle.model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("Boil the water", add_special_tokens=True) == oracle.encode("Boil the water").ids
    assert tokenizer.eos_token_id is None
