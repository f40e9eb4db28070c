"""Turns a chat into token ids through one chat template."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import tokenizers
from jinja2 import TemplateSyntaxError

from cache.common.errors import UserError
from server.processing.text.call_formats import TAG_PATTERN
from server.processing.text.control_tokens import ControlTokenEncoder, TextEscaper, compile_literals, map_strings
from server.processing.text.encoding import encode_text
from server.processing.text.message_adapter import adapt_chat, fill_tool_defaults, shorten_call_ids
from server.processing.text.reasoning import THINK, ReasoningEffort, find_reasoning_format, list_effort_variables
from server.processing.text.template_capabilities import (
    Message,
    TemplateCapabilities,
    Tools,
    detect_capabilities,
    select_call_format,
)

_PROBE_MESSAGE = {"role": "user", "content": "probe_user"}
_GENERATED_TAG = re.compile(r"think|thought|reasoning|^</?tool_call>$", re.IGNORECASE)
_SPLIT_ARGUMENT = re.compile(r"""split\(\s*['"]([^'"]+)['"]""")


class _TemplateError(UserError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"messages: the chat template failed: {reason}")
        self.reason = reason


class ChatTemplate:
    """A template with its capabilities and control tokens. Threads can share it.

    The control tokens are the special tokens, and the other added tokens that are tags which the template writes, such
    as Qwen's `<tool_response>`. In a request they are text, except for the reasoning and tool call tags that a model
    generates, in an assistant message's content, and the tool call tags in its reasoning.
    """

    def __init__(self, source: str, renderer: Any, backend: tokenizers.Tokenizer) -> None:
        """`renderer` is the transformers tokenizer that supplies the sandbox and variables such as `bos_token`."""
        self._source = source
        self._renderer = renderer
        self._backend = backend
        self._reserved_names = {"messages", *inspect.signature(renderer.apply_chat_template).parameters}
        render_probe = partial(self._render_chat, variables={}, settings={"add_generation_prompt": True})
        added_tokens = backend.get_added_tokens_decoder()
        added_texts = {token.content for token in added_tokens.values()}
        #: None unless the template or the vocabulary has reasoning tags.
        self.reasoning_format = find_reasoning_format(source) or find_reasoning_format(added_texts)
        self._capabilities = {has_tools: detect_capabilities(render_probe, has_tools) for has_tools in (False, True)}
        self.call_format, self._capabilities[True] = select_call_format(self._capabilities[True], source, added_texts)
        self.get_effort_variables = cache(self._find_effort_variables)

        # The probes show tags that the template concatenates, such as '<|' + role + '|>'.
        reasoning_format = self.reasoning_format or THINK
        self.reasoning_tags = TAG_PATTERN.findall(reasoning_format.start + reasoning_format.end)
        output_tags = [*self.reasoning_tags, *self.call_format.tags]
        template_text = "".join([source, self._capabilities[False].probe_text, *output_tags])
        control_tokens = {
            token_id: token.content
            for token_id, token in added_tokens.items()
            if token.special or (TAG_PATTERN.fullmatch(token.content.strip()) and token.content in template_text)
        }
        self._encoder = ControlTokenEncoder(backend, control_tokens)
        generated_tags = filter(_GENERATED_TAG.search, [*TAG_PATTERN.findall(source), *control_tokens.values()])
        separators = filter(TAG_PATTERN.fullmatch, _SPLIT_ARGUMENT.findall(source))
        self._assistant_tags = _compile_splitter([*output_tags, *generated_tags, *separators])
        self._call_tags = _compile_splitter(self.call_format.tags)

    def encode_chat(
        self,
        messages: list[Message],
        tools: Tools,
        variables: dict[str, Any],
        check_text: Callable[[str], None] = lambda text: None,
        **settings: bool,
    ) -> list[int]:
        """Return the prompt's token ids.

        `settings` are those of `apply_chat_template`. `check_text` can reject the prompt's text before it is encoded.
        """
        if reserved_names := self._reserved_names & variables.keys():
            raise UserError(f"chat_template_kwargs can't set {min(reserved_names)}")
        capabilities = self._capabilities[bool(tools)]
        if capabilities.requires_short_call_ids:
            messages = shorten_call_ids(messages)
        encode = partial(self._encode_adapted, messages, variables, check_text, settings)
        if tools and capabilities.accepts_tools:
            # Many templates fail on a definition that omits a field, and some on unusual schemas.
            for candidate_tools in (tools, fill_tool_defaults(tools)):
                with suppress(_TemplateError):
                    return encode(candidate_tools, capabilities)
            capabilities = replace(capabilities, accepts_tools=False, renders_tools=False)
        return encode(tools, capabilities)

    def check_rendering(self, name: str) -> None:
        """Raise a `UserError` that starts with `name` unless the template renders a user's message."""
        try:
            text = self._render_chat([_PROBE_MESSAGE], None, {}, {"add_generation_prompt": True})
        except _TemplateError as error:
            if self._capabilities[True].probe_text:
                return  # some templates render only chats with tools
            raise UserError(f"{name} can't render a chat: {error.reason}") from None
        if _PROBE_MESSAGE["content"] not in text:
            raise UserError(f"{name} is not a chat template: its output omits the content of `messages`")

    def _find_effort_variables(self, effort: ReasoningEffort) -> dict[str, Any]:
        """Return the variables for the level nearest to `effort` that the template accepts."""
        *candidates, switches = list_effort_variables(effort)
        for variables in candidates:
            with suppress(_TemplateError):
                self._render_chat([_PROBE_MESSAGE], None, variables, {"add_generation_prompt": True})
                return variables
        return switches

    def _encode_adapted(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        check_text: Callable[[str], None],
        settings: dict[str, bool],
        tools: Tools,
        capabilities: TemplateCapabilities,
    ) -> list[int]:
        def render_inputs(messages: list[Message], tools: Tools, variables: dict[str, Any]) -> str:
            messages, tools = adapt_chat(messages, tools, capabilities, self.call_format, self.reasoning_format)
            return self._render_chat(messages, tools, variables, settings)

        # Escaping comes first, because `adapt_chat` can move a call's arguments into an assistant message's content.
        escaper = TextEscaper(self._encoder)
        escaped_inputs = (
            [self._escape_message(message, escaper) for message in messages],
            map_strings(escaper.escape_text, tools),
            {name: map_strings(escaper.escape_text, value) for name, value in variables.items()},
        )
        try:
            escaped_text = render_inputs(*escaped_inputs)
        except _TemplateError as error:
            raise _TemplateError(escaper.unescape_text(error.reason)) from None
        check_text(escaper.unescape_text(escaped_text))

        if not escaper.found_control_token:
            # The unescaped inputs give the exact prompt, unless the template or the normalizer forms a token from them.
            text = escaped_text
            if escaped_inputs != (messages, tools, variables):
                text = render_inputs(messages, tools, variables)
            token_ids = encode_text(self._backend, text, add_special_tokens=False)
            if not self._encoder.has_extra_tokens(token_ids, escaped_text):
                return token_ids
        return self._encoder.encode_escaped(escaped_text, escaper)

    def _escape_message(self, message: Message, escaper: TextEscaper) -> Message:
        escaped = dict(message)
        for name in message.keys() - {"role", "content", "tool_calls"}:
            escaped[name] = escaper.escape_identifier(message[name])
        if message["role"] == "assistant":
            escaped["content"] = _escape_between_tags(message["content"], self._assistant_tags, escaper)
        else:
            escaped["content"] = escaper.escape_text(message["content"])
        if message["role"] == "assistant" and "reasoning_content" in message:
            escaped["reasoning_content"] = _escape_between_tags(message["reasoning_content"], self._call_tags, escaper)
        if "tool_calls" in message:
            escaped["tool_calls"] = []
            for call in message["tool_calls"]:
                function = {key: map_strings(escaper.escape_identifier, each) for key, each in call["function"].items()}
                escaped["tool_calls"].append(call | {"id": escaper.escape_identifier(call["id"]), "function": function})
        return escaped

    def _render_chat(
        self, messages: list[Message], tools: Tools, variables: dict[str, Any], settings: dict[str, bool]
    ) -> str:
        """The template runs in transformers' Jinja sandbox."""
        try:
            return self._renderer.apply_chat_template(
                messages, tools=tools, chat_template=self._source, tokenize=False, **settings, **variables
            )
        except TemplateSyntaxError as error:
            raise _TemplateError(f"line {error.lineno}: {error.message}") from None
        except Exception as error:  # a template raises whatever its expressions do
            raise _TemplateError(str(error)) from None


def _compile_splitter(tags: list[str]) -> re.Pattern[str]:
    return re.compile(f"({compile_literals(tags).pattern})")


def _escape_between_tags(text: str, splitter: re.Pattern[str], escaper: TextEscaper) -> str:
    parts = splitter.split(text)  # with the tags at the odd indices
    parts[::2] = map(escaper.escape_text, parts[::2])
    return "".join(parts)
