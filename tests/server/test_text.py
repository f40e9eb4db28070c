"""Text handling with no server, compared with transformers and with processing the whole text at once."""

import json
import shutil
from itertools import pairwise
from pydoc_data.topics import topics

import pytest
import sentencepiece as spm
from hypothesis import given
from hypothesis import strategies as st

from cache.common.errors import UserError
from server.processing.text.detokenizer import Detokenizer, StopChecker, StopStringMatcher
from server.processing.text.tokenizer import load_tokenizer

SPLIT_OFFSETS = st.lists(st.integers(0, 200))


def split_text(text, split_offsets):
    return [text[start:end] for start, end in pairwise([0, *sorted(split_offsets), None])]


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer_pair(request):
    return load_tokenizer(request.getfixturevalue(f"{request.param}_directory")), request.getfixturevalue(request.param)


@given(text=st.text() | st.sampled_from(["the 🦒 in 鬱", "a\ufffd <s> b", "  two  spaces\n"]))
def test_ids_and_incremental_text_are_those_of_transformers(tokenizer_pair, text):
    tokenizer, oracle = tokenizer_pair
    assert tokenizer.encode(text, add_special_tokens=True) == oracle.encode(text)
    first, *rest = oracle.encode(f"a {text}", add_special_tokens=False)
    assert "a" + "".join(map(Detokenizer(tokenizer).decode_token, rest)) == oracle.decode([first, *rest])


def test_every_byte_level_token_has_the_bytes_that_it_decodes_to(byte_level_directory, byte_level):
    tokenizer = load_tokenizer(byte_level_directory)
    texts = byte_level.batch_decode([[token] for token in range(tokenizer.vocab_size)])
    assert [tokenizer.get_token_bytes(token).decode(errors="replace") for token in range(tokenizer.vocab_size)] == texts


def test_invalid_tokenizer_file_is_named(sentencepiece_directory, tmp_path):
    directory = shutil.copytree(sentencepiece_directory, tmp_path / "copy")
    (directory / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(UserError, match=r"tokenizer\.json is not valid JSON"):
        load_tokenizer(directory)
    (directory / "tokenizer.json").write_text("{}")
    with pytest.raises(UserError, match=r"can't load the tokenizer in .*copy"):
        load_tokenizer(directory)


def test_checkpoint_code_is_never_run(sentencepiece_directory, tmp_path):
    directory = shutil.copytree(sentencepiece_directory, tmp_path / "copy")
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    settings["chat_template"] = "{{ cycler.__init__.__globals__.os.getcwd() }}"
    (directory / "chat_template.jinja").unlink()
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=r"unsafe|custom code"):
        load_tokenizer(directory).get_chat_template().encode_chat([{"role": "user", "content": "hi"}], None, {})
    assert not (tmp_path / "ran").exists()


@given(
    st.text("abc", max_size=30), st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3), SPLIT_OFFSETS
)
def test_matcher_stops_at_the_first_string_and_withholds_only_a_prefix(text, strings, split_offsets):
    matcher = StopStringMatcher(strings)
    received_text = ""
    emitted_text = ""
    for piece in split_text(text, split_offsets):
        released_text, remainder = matcher.add_text(piece)
        received_text += piece
        emitted_text += released_text
        if starts := [received_text.index(string) for string in strings if string in received_text]:
            assert remainder is not None and emitted_text == received_text[: min(starts)]
            return
        assert remainder is None and emitted_text + matcher.pending_text == received_text
        assert any(string.startswith(matcher.pending_text) for string in strings)


def match_stop_strings(tokenizer, token_ids, stop_strings):
    """Return the emitted text, and the number of tokens up to the match, or None."""
    detokenizer = Detokenizer(tokenizer, tokenizer.special_token_ids)
    matcher = StopChecker(stop_strings, detokenizer)
    output = ""
    for num_tokens, token_id in enumerate(token_ids, 1):
        text, is_match = matcher.add_token(token_id, detokenizer.decode_token(token_id))
        output += text
        if is_match:
            return output + matcher.pending_text, num_tokens
    return output + matcher.pending_text, None


@pytest.mark.parametrize(
    ("stop_strings", "expected"),
    [
        (["<|im_start|>"], ("ab", 3)),
        (["b<|im_start|>c"], ("a", 4)),
        (["<|im_start|>c<|endoftext|>d"], ("ab", 6)),
        (["b<|im_start|>x"], ("abcd", None)),
        (["bc"], ("a", 4)),
        (["abc", "<|im_start|>c"], ("", 4)),
        (["ab<|im_start|>cx", "c"], ("ab", 4)),
        (["im_start", "<", "<|im_start|>x"], ("abcd", None)),
    ],
)
def test_stop_strings_match_hidden_special_tokens(byte_level_directory, byte_level, stop_strings, expected):
    token_ids = byte_level.convert_tokens_to_ids(["a", "b", "<|im_start|>", "c", "<|endoftext|>", "d"])
    assert match_stop_strings(load_tokenizer(byte_level_directory), token_ids, stop_strings) == expected


def test_sentencepiece_model_without_tokenizer_json_is_loaded(tmp_path):
    lines = iter(topics["types"].splitlines())
    settings = {"vocab_size": 500, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    spm.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=tmp_path / "tokenizer", **settings)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    oracle = spm.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert load_tokenizer(tmp_path).encode("the type 🦒", add_special_tokens=False) == oracle.encode("the type 🦒")
