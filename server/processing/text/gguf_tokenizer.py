"""Builds the tokenizer that the metadata of a GGUF file describes, so that it gives llama.cpp's token ids.

transformers' conversion chooses a pre-tokenizer by the model's architecture, where llama.cpp reads it from the file.
"""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from llama.checkpoint.config_reader import ConfigReader

SPACE_SYMBOL = "▁"
_TEMPLATE_KEY = "tokenizer.chat_template"
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_SPECIAL_TOKEN_KINDS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the previous one gave
    ignores_merges: bool = False  # a piece that is in the vocabulary is one token
    adds_bos: bool = False  # unless the file says otherwise


_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _PreTokenizer(("|".join([_WORDS, r"\p{N}{1,3}", _SYMBOLS, _SPACES]),), ignores_merges=True, adds_bos=True)
_QWEN2 = _PreTokenizer(("|".join([_WORDS, r"\p{N}", _SYMBOLS, _SPACES]),))
_PRE_TOKENIZERS = {  # by llama.cpp's names
    "gpt-2": _PreTokenizer((_GPT2_PATTERN,)),
    "smollm": _PreTokenizer((r"\p{N}", _GPT2_PATTERN)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
}


def build_gguf_backend(metadata: ConfigReader) -> Tokenizer | None:
    """Return None if the file has no vocabulary. Raises `UserError` for an unknown tokenizer or pre-tokenizer."""
    kind = metadata.get_choice("tokenizer.ggml.model", ("gpt2", "llama", "gemma4", "none", "no_vocab"), "none")
    if kind in ("none", "no_vocab"):
        return None
    tokens = _get_list(metadata, "tokens")
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    adds_bos = True
    if kind == "gpt2":
        pre_tokenizer = _PRE_TOKENIZERS[metadata.get_choice("tokenizer.ggml.pre", _PRE_TOKENIZERS, "default")]
        backend = _build_byte_level_backend(metadata, vocabulary, pre_tokenizer)
        adds_bos = pre_tokenizer.adds_bos
    elif kind == "llama":
        backend = _build_sentencepiece_backend(metadata, vocabulary, _derive_merges(metadata, vocabulary))
    else:
        backend = _build_sentencepiece_backend(metadata, vocabulary, _parse_merges(metadata))
    backend.add_tokens(
        [
            AddedToken(token, special=token_type in _SPECIAL_TYPES, normalized=False)
            for token, token_type in zip(tokens, _get_list(metadata, "token_type"), strict=True)
            if token_type in (*_SPECIAL_TYPES, TokenType.USER_DEFINED)
        ]
    )
    backend.post_processor = _build_post_processor(metadata, adds_bos)
    return backend


def get_gguf_settings(metadata: ConfigReader) -> dict[str, Any]:
    """Return the special tokens and the chat templates, by their keys in a tokenizer_config.json."""
    tokens = _get_list(metadata, "tokens")
    settings: dict[str, Any] = {}
    for name, kind in _SPECIAL_TOKEN_KINDS.items():
        token_id = metadata.values.get(f"tokenizer.ggml.{kind}_token_id", len(tokens))
        if 0 <= token_id < len(tokens):
            settings[name] = tokens[token_id]
    templates = {
        key.removeprefix(_TEMPLATE_KEY).removeprefix(".") or "default": metadata.get_typed(key, str, "a string")
        for key in metadata.values
        if f"{key}.".startswith(f"{_TEMPLATE_KEY}.")
    }
    return settings | {"chat_template": templates or None}


def _get_list(metadata: ConfigReader, name: str) -> list[Any]:
    return metadata.get_typed(f"tokenizer.ggml.{name}", list, "a list")


def _parse_merges(metadata: ConfigReader) -> list[tuple[str, str]]:
    return [tuple(merge.split(" ", 1)) for merge in _get_list(metadata, "merges")]


def _derive_merges(metadata: ConfigReader, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece merges the adjacent pair whose concatenation has the highest score."""
    scores = _get_list(metadata, "scores")
    merges = []
    for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]]):
        for index in range(len(token) - 1, 0, -1):
            if token[:index] in vocabulary and token[index:] in vocabulary:
                merges.append((token[:index], token[index:]))
    return merges


def _build_byte_level_backend(
    metadata: ConfigReader, vocabulary: dict[str, int], pre_tokenizer: _PreTokenizer
) -> Tokenizer:
    backend = Tokenizer(models.BPE(vocabulary, _parse_merges(metadata), ignore_merges=pre_tokenizer.ignores_merges))
    if metadata.get_bool("tokenizer.ggml.normalizer.nfc"):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _build_sentencepiece_backend(
    metadata: ConfigReader, vocabulary: dict[str, int], merges: list[tuple[str, str]]
) -> Tokenizer:
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    normalizer_steps: list[Any] = [normalizers.Replace(" ", SPACE_SYMBOL)]
    decoder_steps = [decoders.Replace(SPACE_SYMBOL, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get_bool("tokenizer.ggml.add_space_prefix", default=True):
        decoder_steps.append(decoders.Strip(" ", left=1))
        if metadata.values.get("tokenizer.ggml.metaspace.prepend_scheme") == "first":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_SYMBOL, prepend_scheme="first", split=False)
        else:
            normalizer_steps.insert(0, normalizers.Prepend(SPACE_SYMBOL))
    backend.normalizer = normalizers.Sequence(normalizer_steps)
    backend.decoder = decoders.Sequence(decoder_steps)
    return backend


def _build_post_processor(metadata: ConfigReader, adds_bos: bool) -> processors.TemplateProcessing:
    tokens = _get_list(metadata, "tokens")
    special_tokens = []
    for kind, default in (("bos", adds_bos), ("eos", False)):
        if metadata.get_bool(f"tokenizer.ggml.add_{kind}_token", default):
            key = f"tokenizer.ggml.{kind}_token_id"
            token_id = metadata.get_int(key, minimum=0, maximum=len(tokens) - 1)
            special_tokens.append({"id": kind, "ids": [token_id], "tokens": [tokens[token_id]]})
    kinds = {token["id"] for token in special_tokens}
    template = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in kinds]
    return processors.TemplateProcessing(single=template, special_tokens=special_tokens)
