"""A checkpoint's tokenizer and chat templates."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import tokenizers

from cache.common.errors import UserError
from llama.checkpoint.download import TOKENIZER_FILES, read_json
from llama.checkpoint.gguf_names import is_gguf
from server.processing.text.call_formats import TAG_PATTERN
from server.processing.text.chat_template import ChatTemplate
from server.processing.text.control_tokens import compile_literals
from server.processing.text.encoding import encode_text
from server.processing.text.template_file import read_template_file

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_SPELLINGS = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, hf_tokenizer: Any, eos_token: str | None) -> None:
        """`backend` encodes and decodes. `hf_tokenizer` is the transformers tokenizer that holds the chat templates."""
        self._hf_tokenizer = hf_tokenizer
        self._backend = backend
        backend.no_truncation()
        backend.no_padding()
        vocabulary = backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.max_token_characters = max(map(len, vocabulary))  # an upper bound
        self.eos_token_id: int | None = backend.token_to_id(eos_token) if eos_token else None
        added_tokens = backend.get_added_tokens_decoder()
        self.added_token_ids = {token.content: token_id for token_id, token in added_tokens.items()}
        self.special_texts = {token_id: token.content for token_id, token in added_tokens.items() if token.special}
        self.special_token_ids = frozenset(self.special_texts)
        self.special_pattern = compile_literals(self.special_texts.values())
        self._prefix_ids = self.encode("a", add_special_tokens=False)
        self._compile_template = cache(partial(ChatTemplate, renderer=hf_tokenizer, backend=backend))
        self.get_token_bytes = cache(self._compute_token_bytes)

    def to_json(self) -> str:
        return self._backend.to_str()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return encode_text(self._backend, text, add_special_tokens)

    def decode(self, token_ids: list[int]) -> str:
        return self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]  # this releases the GIL

    def _compute_token_bytes(self, token_id: int) -> bytes:
        """Return what `token_id` appends to a nonempty text, with the space that SentencePiece drops at the start."""
        text = self.decode([*self._prefix_ids, token_id]).removeprefix(self.decode(self._prefix_ids))
        spelling: str = self._backend.id_to_token(token_id) or ""
        if "\ufffd" not in text or "\ufffd" in spelling:
            return text.encode()
        if spelling.startswith("<0x"):  # part of a character, as SentencePiece spells it
            return bytes.fromhex(spelling[3:5])
        return spelling.translate(_BYTE_SPELLINGS).encode("latin-1")

    def format_token(self, token_id: int) -> str:
        """Return a single token as OpenAI shows it beside a log-probability."""
        token_bytes = self.get_token_bytes(token_id)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)

    def get_template_source(self, tools: list[dict[str, Any]] | None = None) -> str:
        """A checkpoint may have a separate template for chats with tools."""
        try:
            return self._hf_tokenizer.get_chat_template(tools=tools).removeprefix("\ufeff")  # as Notepad saves it
        except ValueError:
            raise UserError(
                "messages: this tokenizer has no chat template; send a prompt, or set --chat-template or --tokenizer"
            ) from None

    def get_chat_template(self, tools: list[dict[str, Any]] | None = None) -> ChatTemplate:
        return self._compile_template(self.get_template_source(tools))

    def load_chat_template(self, path: str) -> None:
        """Replace the checkpoint's templates with the one in the file at `path`."""
        self._hf_tokenizer.chat_template = read_template_file(path)
        self.get_chat_template().check_rendering(f"--chat-template {path}")


def load_tokenizer(directory: Path, *, owns_process: bool = True, chat_template: str | None = None) -> Tokenizer | None:
    """Return None if `directory` has no vocabulary file, in which case transformers would use a placeholder.

    `directory` may also be the path of a GGUF file.
    `chat_template` is the path of a template to use in place of the checkpoint's.
    If `owns_process` is set, this configures transformers for the whole process, and imports it without torch unless
    torch is already loaded. A library call must not, because the application may use transformers itself.
    """
    if not is_gguf(directory) and not any((directory / name).exists() for name in VOCABULARY_FILES):
        return None
    if owns_process:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the model needs the cores
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with _hide_torch() if owns_process else nullcontext():
        try:
            tokenizer = _read_gguf_tokenizer(directory) if is_gguf(directory) else _read_tokenizer(directory)
        except UserError as error:
            raise UserError(f"can't load the tokenizer in {directory}: {error}; --tokenizer selects another") from None
        except Exception as error:  # the tokenizers library raises plain Exceptions
            for name in TOKENIZER_FILES:
                if name.endswith(".json") and (directory / name).exists():
                    read_json(directory / name)  # its error names the file
            reason = " ".join(str(error).split())
            raise UserError(f"can't load the tokenizer in {directory}: {type(error).__name__}: {reason}") from None
        if tokenizer and chat_template is not None:
            tokenizer.load_chat_template(chat_template)
    return tokenizer


@cache
def _define_settings_class() -> Any:
    from transformers import PreTrainedTokenizerBase

    class TokenizerSettings(PreTrainedTokenizerBase):
        """What the configuration files name, with no vocabulary and none of a model class's default tokens."""

        vocab_size = 0  # the base class reads each property that tokenizer_config.json names

        @property
        def added_tokens_decoder(self) -> dict[int, tokenizers.AddedToken]:
            return getattr(self, "init_kwargs", {}).get("added_tokens_decoder", {})

    return TokenizerSettings


def _read_gguf_tokenizer(path: Path) -> Tokenizer | None:
    # These imports are lazy, since other checkpoints don't need the gguf package.
    from llama.checkpoint.gguf_file import read_gguf
    from server.processing.text.gguf_tokenizer import build_gguf_backend, get_gguf_settings

    metadata = read_gguf(path).metadata
    backend = build_gguf_backend(metadata)
    if backend is None:
        return None
    settings = get_gguf_settings(metadata)
    return Tokenizer(backend, _define_settings_class()(**settings), settings.get("eos_token"))


def _read_tokenizer(directory: Path) -> Tokenizer:
    settings = _define_settings_class().from_pretrained(directory, local_files_only=True)
    eos_token = settings.special_tokens_map.get("eos_token")
    if (path := directory / "tokenizer.json").exists():
        # AutoTokenizer would replace this file's normalizer, pre-tokenizer and decoder with those of a model class.
        backend = tokenizers.Tokenizer.from_file(str(path))
        _add_configured_tokens(backend, settings)
        return Tokenizer(backend, settings, eos_token)

    from transformers import AutoTokenizer

    converted = AutoTokenizer.from_pretrained(directory, trust_remote_code=False, local_files_only=True)
    return Tokenizer(converted.backend_tokenizer, converted, eos_token)


def _add_configured_tokens(backend: tokenizers.Tokenizer, settings: Any) -> None:
    """Add the tokens and `special` flags that only tokenizer_config.json has, without changing or inventing an id."""
    added_tokens = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    special_texts = set(settings.all_special_tokens)
    for token_id, token in sorted(settings.added_tokens_decoder.items()):
        if token.special:
            special_texts.add(token.content)
        if token.content in added_tokens:
            continue
        known_id = backend.token_to_id(token.content)
        if token_id == (backend.get_vocab_size() if known_id is None else known_id):
            backend.add_tokens([token])
            added_tokens[token.content] = token

    unflagged_tokens = []
    for text in special_texts:
        if text in added_tokens:
            if not added_tokens[text].special:
                unflagged_tokens.append(added_tokens[text])
        elif TAG_PATTERN.fullmatch(text) and backend.token_to_id(text) is not None:  # not a pad_token such as "!"
            unflagged_tokens.append(tokenizers.AddedToken(text, normalized=False))
    backend.add_special_tokens(unflagged_tokens)


@contextmanager
def _hide_torch() -> Iterator[None]:
    """transformers imports torch if it finds it, which would cost this process seconds and hundreds of megabytes."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]
