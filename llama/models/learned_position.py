"""A Llama variant with learned positions in place of rotary ones. Its config.json has no `model_type`."""

from dataclasses import replace

from llama.checkpoint.config_reader import ConfigReader
from llama.config import MLPConfig, ModelConfig, ModuleNames
from llama.models import llama

#: These checkpoints store a second token embedding, and read only model.wte.
MODULE_NAMES = ModuleNames(embedding="model.wte", position_embedding="model.wpe", ignored=(r"model\.embed_tokens\.",))


def matches_config(reader: ConfigReader) -> bool:
    return reader.values.get("model_type") is None and "num_layers" in reader.values


def parse_config(reader: ConfigReader) -> ModelConfig:
    head_reader = ConfigReader({key: reader.get_int(key) for key in ("hidden_size", "num_attention_heads")})
    attention = llama.parse_attention(head_reader, rope=None)
    mlp = MLPConfig(intermediate_size=reader.get_int("intermediate_size"), activates_product=True)
    config = ModelConfig(
        layers=(llama.build_layer(attention, mlp),) * reader.get_num_layers("num_layers"),
        module_names=MODULE_NAMES,
        norm_eps=1e-5,
        norm_eps_outside=True,
        trained_context=reader.get_int("max_position_embeddings"),
        **reader.get_common_fields(),
    )
    return replace(config, tie_word_embeddings=False, eos_token_ids=())
