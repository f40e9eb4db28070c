"""POST /v1/completions."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response

from server.api.app_state import AppState
from server.api.json_body import JsonRoute, make_body_parameter
from server.api.openai_format import OpenAIFormatter
from server.api.response_stream import handle_generation
from server.engine.messages import TokenLogprobs
from server.processing.output_processor import ChoiceDelta, ChoiceState
from server.processing.preprocessing import build_response_grammar, preprocess_prompt
from server.processing.request_builder import GenerationRequest
from server.processing.schemas import CompletionRequest
from server.processing.text.detokenizer import Detokenizer

DEFAULT_MAX_TOKENS = 16
_EXAMPLE = {"prompt": "Once upon a time", "max_tokens": 16}

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/completions")
async def create_completion(
    request: Request, body: Annotated[CompletionRequest, make_body_parameter(_EXAMPLE)]
) -> Response:
    """OpenAI's text completions."""
    return await handle_generation(request, body, lambda state: CompletionFormatter(state, body))


class CompletionFormatter(OpenAIFormatter):
    def __init__(self, state: AppState, body: CompletionRequest) -> None:
        super().__init__(state, body, "cmpl", "text_completion")
        is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        self._prompts: list[Any] = body.prompt if is_batch else [body.prompt]  # type: ignore[assignment]
        self._should_echo = body.echo
        self._echo_lengths: dict[int, int] = {}  # in characters, by choice index
        self.request = GenerationRequest(
            body=body,
            prompts=[preprocess_prompt(self.model, prompt, body.add_special_tokens) for prompt in self._prompts],
            default_max_tokens=DEFAULT_MAX_TOKENS,
            grammar=build_response_grammar(self.model, body),
            num_samples=body.n,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )

    def format_choice(self, choice: ChoiceState, delta: ChoiceDelta) -> Iterator[dict[str, Any]]:
        echo_text = ""
        is_first_delta = choice.index not in self._echo_lengths
        starts_with_prompt = self._should_echo and is_first_delta
        if starts_with_prompt:
            echo_text = self._get_prompt_text(choice)
        if is_first_delta:
            self._echo_lengths[choice.index] = len(echo_text)
        logprobs = None
        if self.request.logprobs is not None:
            token_ids = delta.token_ids
            entries = list[TokenLogprobs | None](delta.logprobs)
            offsets = [self._echo_lengths[choice.index] + offset for offset in delta.text_offsets]
            if starts_with_prompt:
                token_ids = choice.request.prompt + token_ids
                entries = [None, *choice.prompt_logprobs, *entries]
                offsets = self._compute_prompt_offsets(choice.request.prompt, len(echo_text)) + offsets
            logprobs = {
                "tokens": [self.model.format_token(token_id) for token_id in token_ids],
                "token_logprobs": [entry and entry.logprob for entry in entries],
                "top_logprobs": [entry and self._format_top_logprobs(entry) for entry in entries],
                "text_offset": offsets,
            }
        text = echo_text + delta.text
        entry = {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if self._returns_token_ids:
            entry["token_ids"] = delta.token_ids
            if is_first_delta:
                entry["prompt_token_ids"] = choice.request.prompt
        yield entry

    def _get_prompt_text(self, choice: ChoiceState) -> str:
        prompt = self._prompts[choice.index // self.request.num_samples]
        if isinstance(prompt, str):
            return prompt
        return self.model.tokenizer.decode(prompt) if self.model.tokenizer else ""

    def _compute_prompt_offsets(self, prompt: list[int], text_length: int) -> list[int]:
        """Offsets are counted back from the end, because a tokenizer may put a BOS token and a space before a text."""
        if self.model.tokenizer is None:
            return [0] * len(prompt)
        token_texts = map(Detokenizer(self.model.tokenizer).decode_token, prompt)
        *starts, end = accumulate(map(len, token_texts), initial=0)
        return [max(0, start - end + text_length) for start in starts]

    def _format_top_logprobs(self, entry: TokenLogprobs) -> dict[str, float]:
        """If two tokens have the same text, the more likely one is kept."""
        top_logprobs: dict[str, float] = {}
        for token_id, logprob in (*entry.top, (entry.id, entry.logprob)):
            top_logprobs.setdefault(self.model.format_token(token_id), logprob)
        return top_logprobs
