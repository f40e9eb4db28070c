"""The properties of a loaded model that requests are processed against, and the steps that load them."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cache.common.errors import UserError
from cache.common.units import format_size
from llama.cache_config import CacheConfig, build_cache_config
from llama.checkpoint.download import fetch_checkpoint
from llama.checkpoint.hub import get_snapshot_commit
from llama.config import ModelConfig
from llama.models import read_config
from llama.options import ModelOptions
from server.engine.messages import EngineInfo, TokenizerInfo
from server.processing.text.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    cache_config: CacheConfig  # as the engine resolved it
    info: EngineInfo
    tokenizer: Tokenizer | None
    sampling_defaults: dict[str, float]  # by request field

    @property
    def vocab_size(self) -> int:
        return self.cache_config.model_config.vocab_size

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        token_ids = set(self.cache_config.model_config.eos_token_ids)
        if self.tokenizer and self.tokenizer.eos_token_id is not None:
            token_ids.add(self.tokenizer.eos_token_id)
        return frozenset(token_ids)

    def require_tokenizer(self, field: str) -> Tokenizer:
        """Return the tokenizer, or raise a `UserError` that names `field` as the reason for needing one."""
        if self.tokenizer is None:
            raise UserError(f"{field} needs a tokenizer, and this model has none: use token ids, or set --tokenizer")
        return self.tokenizer

    def format_token(self, token_id: int) -> str:
        return (self.tokenizer and self.tokenizer.format_token(token_id)) or f"token_id:{token_id}"

    def log_summary(self) -> None:
        info = self.info
        budget = format_size(info.budget_bytes)
        logger.info(f"Weights: {format_size(info.weights_bytes)} on {info.device}")
        logger.info(f"Cache: {self.cache_config.name}, budget {budget}, context {info.max_context:,} tokens")
        if info.max_model_len < info.max_context:
            logger.info(
                f"The budget holds only {info.max_cached_tokens:,} tokens of one sequence; --cache-budget raises it."
            )


def fetch_model(options: ModelOptions, tokenizer_name: str | None) -> tuple[Path, ModelConfig]:
    """Return the checkpoint's directory and config. An invalid config or option is rejected before a large download."""
    directory = fetch_checkpoint(options.model, revision=options.revision)
    trained_config = read_config(directory)
    notices = build_cache_config(trained_config, options).notices
    commit = get_snapshot_commit(directory)
    logger.info("Loading %s%s", options.model, f" at commit {commit}" if commit else "")
    for notice in notices:
        logger.warning("%s", notice)
    directory = fetch_checkpoint(
        options.model, revision=options.revision, weights=not options.random_weights, tokenizer=not tokenizer_name
    )
    return directory, trained_config


def load_model_tokenizer(
    directory: Path, tokenizer_name: str | None, *, chat_template: str | None = None, owns_process: bool = True
) -> Tokenizer | None:
    """Load the tokenizer `tokenizer_name`, or by default the one in the checkpoint's `directory` if there is one."""
    if tokenizer_name:
        directory = fetch_checkpoint(tokenizer_name, tokenizer=True)
    tokenizer = load_tokenizer(directory, owns_process=owns_process, chat_template=chat_template)
    if tokenizer is None:
        if tokenizer_name:
            raise UserError(f"--tokenizer {tokenizer_name} is not a directory or hub name with tokenizer files")
        if chat_template:
            raise UserError("--chat-template needs a tokenizer, and this model has none: set --tokenizer")
        logger.info("There are no tokenizer files, so prompts must be token ids. --tokenizer adds text.")
    return tokenizer


def build_tokenizer_info(tokenizer: Tokenizer | None, config: ModelConfig) -> TokenizerInfo:
    if tokenizer is None:
        return TokenizerInfo(vocab_size=config.vocab_size)
    return TokenizerInfo(vocab_size=tokenizer.vocab_size, tokenizer_json=tokenizer.to_json())
