"""The one path from a chat request to a `GenerationRequest` and its parsers, which every chat API shares."""

from dataclasses import dataclass, replace

from server.processing.chat_parser import ChatParser
from server.processing.errors import RequestError
from server.processing.preprocessing import (
    build_response_grammar,
    build_template_tools,
    check_token_ids,
    decode_prompt_end,
    preprocess_chat,
)
from server.processing.request_builder import GenerationRequest
from server.processing.schemas import AllowedToolsChoice, ChatRequest, Function, Tool
from server.processing.served_model import ServedModel
from server.processing.text.chat_template import ChatTemplate
from server.processing.text.output_grammar import GrammarBuilder
from server.processing.text.output_parser import OutputSyntax
from server.processing.text.reasoning import THINK, ReasoningFormat
from server.processing.text.structured_output import check_grammar


@dataclass(frozen=True, kw_only=True)
class PreparedChat:
    request: GenerationRequest
    syntax: OutputSyntax

    def create_parser(self) -> ChatParser:
        """Return a parser for one choice."""
        return ChatParser(self.syntax)


def preprocess_chat_request(model: ServedModel, body: ChatRequest) -> PreparedChat:
    """Tokenize `body`, and decide how its completions are constrained and parsed."""
    tokenizer = model.require_tokenizer("messages")
    functions, is_call_required = _select_functions(body)
    prompt = preprocess_chat(model, body)
    template = tokenizer.get_chat_template(build_template_tools(body))
    response_grammar = build_response_grammar(model, body)
    strict_names = [function.name for function in functions if function.strict]
    if is_call_required:
        # Only the grammar or max_tokens ends a forced call: a stop condition would truncate its arguments.
        check_token_ids(model, body.stop_token_ids, "stop_token_ids")
        body = body.model_copy(update={"stop_token_ids": [], "stop": []})

    reasoning_format, starts_in_reasoning = _resolve_reasoning(
        template,
        body,
        prompt_end=decode_prompt_end(tokenizer, prompt),
        is_constrained=is_call_required or response_grammar is not None,
    )
    syntax = OutputSyntax(reasoning_format=reasoning_format, starts_in_reasoning=starts_in_reasoning)
    tags = template.reasoning_tags if reasoning_format else []
    if functions:
        tags = [*tags, *template.call_format.tags]
        syntax = replace(
            syntax,
            call_format=template.call_format,
            schemas={function.name: function.parameters or {} for function in functions},
            allows_content=not is_call_required,
            allows_calls_after_content=response_grammar is None,
            allows_parallel_calls=body.parallel_tool_calls,
            streams_calls=not (body.stop or body.stop_token_ids),  # a call that those truncate is returned as content
            used_call_ids=frozenset(call.id for message in body.messages for call in message.tool_calls),
        )
    tag_ids = {tag: tokenizer.added_token_ids[tag] for tag in tags if tag in tokenizer.added_token_ids}

    builder = GrammarBuilder(syntax, tag_ids)
    grammar = response_grammar
    if is_call_required:
        grammar = builder.build_grammar([builder.build_calls(syntax.schemas, is_parallel=False)])
    elif response_grammar and (functions or reasoning_format):
        alternatives = [builder.build_subgrammar(response_grammar)]
        if functions:
            alternatives.append(builder.build_calls(strict_names, body.parallel_tool_calls))
        grammar = builder.build_grammar(alternatives)
    elif strict_names:
        # The engine lets a grammar end only with the config's EOS tokens, and text matches no special token.
        stop_token_ids = model.eos_token_ids.union(body.stop_token_ids) & tokenizer.special_token_ids
        ending = builder.build_optional_token(stop_token_ids.difference(model.cache_config.model_config.eos_token_ids))
        text = builder.build_text_with_calls(strict_names)
        grammar = builder.build_grammar([f"{text} {ending}"], starts_with_text=True)
    if grammar and grammar is not response_grammar:
        check_grammar(grammar, "tools" if functions else "response_format")

    request = GenerationRequest(
        body=body,
        prompts=[prompt],
        default_max_tokens=None,
        grammar=grammar,
        num_samples=body.n,
        logprobs=body.top_logprobs if body.logprobs else None,
        visible_token_ids=frozenset(tag_ids.values()),
    )
    return PreparedChat(request=request, syntax=syntax)


def _select_functions(body: ChatRequest) -> tuple[list[Function], bool]:
    """Return the functions that `tool_choice` lets the model call, and whether it must call one."""
    functions = {tool.function.name: tool.function for tool in body.tools}
    match body.tool_choice:
        case Tool(function=function):
            names = [function.name]
            mode = "required"
        case AllowedToolsChoice(allowed_tools=allowed):
            names = [tool.function.name for tool in allowed.tools]
            mode = allowed.mode
        case _:
            mode = body.tool_choice
            names = [] if mode == "none" else list(functions)
    if unknown_names := set(names) - functions.keys():
        raise RequestError(f"tool_choice names {min(unknown_names)!r}, which is not in tools", param="tool_choice")
    if mode == "required" and not names:
        raise RequestError("tool_choice requires a call, and there are no tools to choose from", param="tool_choice")
    return [functions[name] for name in dict.fromkeys(names)], mode == "required"


def _resolve_reasoning(
    template: ChatTemplate, body: ChatRequest, prompt_end: str, is_constrained: bool
) -> tuple[ReasoningFormat | None, bool]:
    """Return the format of the reasoning that can start the completion, and whether the prompt has opened it."""
    tags = template.reasoning_format or THINK
    if body.continue_final_message:
        text = body.messages[-1].text
        is_open = text.rfind(tags.start) > text.rfind(tags.end)
        return (tags if is_open else None), is_open
    if prompt_end.endswith(tags.start):
        return tags, True
    is_disabled = template.reasoning_format is None or body.reasoning_effort == "none" or prompt_end.endswith(tags.end)
    return (None if is_constrained and is_disabled else tags), False
