"""Runs the chat request path without an engine: the test supplies the completion's text."""

import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cache.common.errors import UserError
from server.engine.grammar import GrammarCompiler
from server.processing.chat_request import preprocess_chat_request
from server.processing.output_processor import ChoiceDelta
from server.processing.preprocessing import encode_chat
from server.processing.schemas import ChatRequest
from server.processing.served_model import ServedModel
from server.processing.text.detokenizer import Detokenizer
from server.processing.text.output_events import CallArguments, CallStart, ContentText, ReasoningText
from server.processing.text.tokenizer import load_tokenizer

EOS_TOKEN = "</s>"


@dataclass
class ParsedMessage:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # of [name, arguments as JSON text]
    finish_reason: str = "stop"
    call_ids: list = field(default_factory=list, compare=False)
    num_reasoning_tokens: int = field(default=0, compare=False)

    def add_events(self, events):
        for event in events:
            match event:
                case ReasoningText(text):
                    self.reasoning += text
                case ContentText(text):
                    self.content += text
                case CallStart():
                    self.calls.append([event.name, ""])
                    self.call_ids.append(event.id)
                case CallArguments(text):
                    self.calls[-1][1] += text

    def decode_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]

    def build_history(self):
        """Return this message as a client sends it back, and a result for each call."""
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, (name, arguments) in zip(self.call_ids, self.calls, strict=True)
        ]
        message = {"role": "assistant", "content": self.content, "reasoning": self.reasoning, "tool_calls": calls}
        return [message, *({"role": "tool", "tool_call_id": call["id"], "content": "Sunny."} for call in calls)]


class ChatHarness:
    """A chat template, with a tokenizer that has a token for each byte, each of `special_tags` and each of `tags`."""

    def __init__(self, directory, template, special_tags=(), tags=()):
        vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
        backend = Tokenizer(models.BPE(vocabulary, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["<s>", EOS_TOKEN, *special_tags])
        backend.add_tokens(list(tags))
        hf.PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=template, bos_token="<s>", eos_token=EOS_TOKEN
        ).save_pretrained(directory)
        self.tokenizer = load_tokenizer(directory)
        vocab_size = self.tokenizer.vocab_size
        config = SimpleNamespace(vocab_size=vocab_size, eos_token_ids=(self.tokenizer.eos_token_id,))
        self.compiler = GrammarCompiler(self.tokenizer.to_json(), vocab_size, config.eos_token_ids)
        self.model = ServedModel(
            cache_config=SimpleNamespace(model_config=config),
            info=SimpleNamespace(max_context=1 << 20),
            tokenizer=self.tokenizer,
            sampling_defaults={},
        )

    def prepare_chat(self, **fields):
        return preprocess_chat_request(self.model, _build_request(fields))

    def render_chat(self, **fields):
        return self.tokenizer.decode(encode_chat(self.model, _build_request(fields)))

    def encode_text(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def parse_output(self, chat, text, chunk_size=1, finish_reason="stop"):
        """Detokenize `text` as the server would, and parse it in deltas of `chunk_size` tokens."""
        detokenizer = Detokenizer(self.tokenizer, self.tokenizer.special_token_ids - chat.request.visible_token_ids)
        token_ids = [*self.encode_text(text), self.tokenizer.eos_token_id]
        parser = chat.create_parser()
        message = ParsedMessage()
        text_length = 0
        for start in range(0, len(token_ids), chunk_size):
            chunk_ids = token_ids[start : start + chunk_size]
            texts = list(map(detokenizer.decode_token, chunk_ids))
            offsets = []
            for token_text in texts:
                offsets.append(text_length)
                text_length += len(token_text)
            reason = finish_reason if start + chunk_size >= len(token_ids) else None
            message.add_events(parser.parse_delta(ChoiceDelta("".join(texts), chunk_ids, [], offsets, reason)))
        message.finish_reason = parser.finish_reason
        message.num_reasoning_tokens = parser.num_reasoning_tokens
        return message

    def is_accepted(self, chat, text):
        """Return whether the grammar of `chat` lets the engine generate `text` and then stop."""
        try:
            matcher = self.compiler.compile(chat.request.grammar)()
            for token_id in self.encode_text(text):
                if not is_token_allowed(matcher, token_id):
                    return False
                matcher.accept_token(token_id)
        except UserError as error:
            raise AssertionError(f"{error}\n{chat.request.grammar}") from None
        return matcher.is_complete or is_token_allowed(matcher, self.tokenizer.eos_token_id)


def is_token_allowed(matcher, token_id):
    return bool(matcher.token_mask[token_id // 32] >> (token_id % 32) & 1)


def _build_request(fields):
    return ChatRequest.model_validate({"messages": [{"role": "user", "content": "Hello"}]} | fields)
