"""The text model within a multimodal checkpoint. The encoders of images and audio are not loaded."""

from llama.checkpoint.config_reader import ConfigReader
from llama.config import ModuleNames

MODULE_NAMES = ModuleNames(
    aliases=((r"^model\.language_model\.", "model."), (r"^language_model\.", "")),
    ignored=(
        r"(model\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector)\.",
        r"mtp\.",  # multi-token prediction, which only drafts tokens
    ),
)
#: The keys that describe the whole checkpoint, and take precedence over those in `text_config`.
_CHECKPOINT_KEYS = (
    "architectures",
    "dtype",
    "torch_dtype",
    "eos_token_id",
    "quantization_config",
    "tie_word_embeddings",
    "transformers_weights",
)


def get_text_config(reader: ConfigReader) -> ConfigReader:
    text_values = reader.get_typed("text_config", dict, "an object")
    overrides = {key: reader.values[key] for key in _CHECKPOINT_KEYS if reader.values.get(key) is not None}
    return ConfigReader(text_values | overrides)
