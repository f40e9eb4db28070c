"""Tiny checkpoints with tokenizers of both families. They follow no instructions, so a whole tool call is one token."""

import json
import string
from pydoc_data.topics import topics

import transformers as hf
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from tests.utils.checkpoint import save_checkpoint

HERMES_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n'
LLAMA3_CALL = '{"name": "weather", "parameters": {"city": "Zürich"}}'
NUM_EXTRA_ROWS = 400  # of the head, beyond the tokenizer's entries
EOS_TOKEN_IDS = [2, 1000]

_HERMES_TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Answer within <tool_call></tool_call>.<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{{ opening }}{% endif %}"""

_LLAMA3_TEMPLATE = """\
{{ raise_exception('as requested') if fail }}\
{{ bos_token }}{% if tools %}Answer with {"name": ..., "parameters": ...}{% endif %}\
{% for message in messages %}{% if message.role == 'system' and not loop.first %}\
{{ raise_exception('system comes first') }}{% endif %}\
[{{ 'ipython' if message.role == 'tool' else message.role }}] {{ message.content }}{% endfor %}[assistant]"""


def save_byte_level(directory, name="gqa"):
    trained = ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trained.train_from_iterator(topics.values(), vocab_size=3000, special_tokens=special, show_progress=False)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(trained.to_str()), eos_token=special[2])
    tokenizer.add_tokens([HERMES_CALL])
    tokenizer.chat_template = _HERMES_TEMPLATE
    save_checkpoint(name, directory, vocab_size=len(tokenizer) + NUM_EXTRA_ROWS, max_position_embeddings=32_768)
    tokenizer.save_pretrained(directory)
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS_TOKEN_IDS}))
    return directory


def save_sentencepiece(directory, name="gqa"):
    """Its tokenizer adds BOS, and so does its template."""
    merges = [("▁", letter) for letter in string.ascii_lowercase] + [("h", "e"), ("▁t", "he"), ("i", "n")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters]
    pieces += [left + right for left, right in merges]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = hf.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    tokenizer.add_tokens([LLAMA3_CALL])
    tokenizer.chat_template = _LLAMA3_TEMPLATE
    save_checkpoint(name, directory, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(directory)
    return directory
