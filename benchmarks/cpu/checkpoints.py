"""The benchmark's checkpoints, which are downloaded, converted to float32, or created with random weights."""

import json
from pathlib import Path
from typing import Any

from llama.checkpoint.download import fetch_checkpoint
from llama.options import DEFAULT_MODEL

_MAMBA_SHAPE = {"vocab_size": 49152, "hidden_size": 768, "num_hidden_layers": 24}

#: The config.json of each checkpoint with random weights. transformers fills in the other keys.
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "mamba-130m": _MAMBA_SHAPE | {"model_type": "mamba"},
    "mamba2-130m": _MAMBA_SHAPE
    | {"model_type": "mamba2", "num_heads": 24, "head_dim": 64, "n_groups": 1, "tie_word_embeddings": True},
    "hybrid-170m": _MAMBA_SHAPE
    | {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 16,
        "layer_types": (["linear_attention"] * 7 + ["full_attention"]) * 2,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "attention_multiplier": 0.125,
        "tie_word_embeddings": True,
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 6656,  # `block_auto_adjust_ff_dim` makes it 4,608
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    "Gemma-3-270M": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "max_position_embeddings": 32768,
    },
}


def prepare_checkpoint(model: str, is_float32: bool, directory: Path) -> Path:
    """Download the checkpoint `model`, or create it under `directory` if it is random or `is_float32` is set."""
    if model not in RANDOM_MODELS and not is_float32:
        return fetch_checkpoint(model, weights=True, tokenizer=True)
    checkpoint = directory / f"{model.rpartition('/')[2]}-{'float32' if is_float32 else '16-bit'}"
    if checkpoint.exists():
        return checkpoint

    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    if model in RANDOM_MODELS:
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model(**RANDOM_MODELS[model]), dtype=torch.bfloat16)
    else:
        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    partial_checkpoint = Path(f"{checkpoint}.partial")
    network.save_pretrained(partial_checkpoint)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(partial_checkpoint)
    _extend_vocabulary(partial_checkpoint / "tokenizer.json", network.config.vocab_size)
    return partial_checkpoint.rename(checkpoint)


def _extend_vocabulary(tokenizer_path: Path, vocab_size: int) -> None:
    """Add placeholder tokens up to `vocab_size`, because the sampler skips the ids that the tokenizer lacks."""
    tokenizer = json.loads(tokenizer_path.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"<token{token_id}>": token_id for token_id in range(len(vocabulary), vocab_size)}
    tokenizer_path.write_text(json.dumps(tokenizer))
