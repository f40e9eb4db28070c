"""The Python API, which runs the engine in the caller's process with no HTTP server and no event loop."""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

import torch

from cache.accounting import CacheUsage, measure_cache_usage
from cache.capacity import compute_formula_bytes_by_kind
from cache.common.errors import UserError
from cache.strategies import StateKind
from llama.loader import LoadedModel, load_model
from llama.options import DEFAULT_MODEL
from server.engine.core import Engine
from server.engine.messages import RequestOutput
from server.options import parse_keyword_options
from server.processing.generate_output import GenerateOutput, build_generate_output
from server.processing.output_processor import ChoiceState, create_choices
from server.processing.request_builder import build_request_group, preprocess_generate_request
from server.processing.sampling_defaults import load_sampling_defaults
from server.processing.sampling_params import SamplingParams
from server.processing.served_model import ServedModel, build_tokenizer_info, fetch_model, load_model_tokenizer
from server.processing.text.tokenizer import Tokenizer

__all__ = ["LLM", "CacheReport", "GenerateOutput", "SamplingParams"]

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
BatchParams = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True, kw_only=True)
class CacheReport(CacheUsage):
    """Every term of the two accounting identities."""

    formula_bytes: dict[StateKind, int]


class LLM:
    """A model with its cache. Invalid input raises `UserError`. Calls from several threads run one at a time."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        """Load `model`, a hub name or a directory.

        `options` are those of `stateserve serve`, with underscores: `cache="window"`, `cache_budget="1GiB"`,
        `cache_options={"chunk_size": 64}`, `prefix_cache=False`. The STATESERVE_ environment variables are not read.
        """
        model_options, server_options = parse_keyword_options(model, options)
        directory, _ = fetch_model(model_options, server_options.tokenizer)
        sampling_defaults = load_sampling_defaults(directory, server_options.generation_config)
        tokenizer = load_model_tokenizer(
            directory, server_options.tokenizer, chat_template=server_options.chat_template, owns_process=False
        )
        loaded_model = load_model(directory, model_options)
        self._start_engine(loaded_model, tokenizer, sampling_defaults, model_options.prefix_cache, model_options.drafts)
        self._model.log_summary()

    @classmethod
    def from_model(
        cls, model: LoadedModel, *, prefix_cache: bool = True, drafts: bool = True, tokenizer: Tokenizer | None = None
    ) -> Self:
        """Start with an empty cache on a loaded `model`, which no other engine may use while this one is in use."""
        llm = cls.__new__(cls)
        llm._start_engine(model, tokenizer, {}, prefix_cache, drafts)
        return llm

    def _start_engine(
        self,
        model: LoadedModel,
        tokenizer: Tokenizer | None,
        sampling_defaults: dict[str, float],
        prefix_cache: bool,
        drafts: bool,
    ) -> None:
        tokenizer_info = build_tokenizer_info(tokenizer, model.cache_config.model_config)
        engine = Engine(model, tokenizer_info, enable_prefix_caching=prefix_cache, enable_drafts=drafts)
        self._engine: Engine | None = engine
        self._model = ServedModel(
            cache_config=model.cache_config, info=engine.info, tokenizer=tokenizer, sampling_defaults=sampling_defaults
        )
        self._lock = threading.RLock()  # reentrant, so that `on_step` can call `get_cache_usage`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise UserError("this LLM is closed")
        return self._engine

    def close(self) -> None:
        """Finish any writes to the disk cache, and free the weights and the cache. It can be called repeatedly."""
        with self._lock:
            if self._engine is None:
                return
            self._engine.flush_tiers()
            self._engine = None
            gc.collect()  # the engine and the back ends have reference cycles
            if self._model.info.device == "cuda":
                torch.cuda.empty_cache()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BatchParams = None,
        *,
        on_step: Callable[[], object] | None = None,
    ) -> list[GenerateOutput]:
        """Return an output for each prompt, in order. All prompts are batched together.

        `prompts` is one prompt or a list, and a prompt is text or token ids. `params` applies to all prompts, or has an
        element for each. `on_step` is called after every engine step. An exception or Ctrl-C aborts all the prompts.
        """
        prompts = _to_list(prompts)
        if not isinstance(prompts, list) or (prompts and isinstance(prompts[0], int)):
            prompts = [prompts]
        return self._generate_batch([{"prompt": _to_list(prompt)} for prompt in prompts], params, on_step)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: BatchParams = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        on_step: Callable[[], object] | None = None,
    ) -> list[GenerateOutput]:
        """Like `generate`, for one conversation or a list of them. A conversation is a list of OpenAI's messages."""
        conversations = _to_list(messages)
        if not (isinstance(conversations, list) and conversations and isinstance(conversations[0], list | tuple)):
            conversations = [conversations]
        template_fields = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
        }
        inputs = [{"messages": _to_list(conversation), **template_fields} for conversation in conversations]
        return self._generate_batch(inputs, params, on_step)

    def get_cache_usage(self) -> CacheReport:
        """Return the cache's bytes. Sequences are active only during a call, which `on_step` can observe."""
        with self._lock:
            usage = measure_cache_usage(self.engine.cache_manager)
        strategies = self._model.cache_config.layout.strategies
        return CacheReport(
            **vars(usage), formula_bytes=compute_formula_bytes_by_kind(strategies, usage.sequence_lengths)
        )

    def clear_cache(self) -> None:
        """Drop the reusable state from memory and from the tiers, as DELETE /cache does on a server with no keys."""
        with self._lock:
            if not all(result.result() for result in self.engine.cache_manager.clear_tenant(b"")):
                raise UserError("the disk cache's files could not be deleted; the log has the cause")

    def _generate_batch(
        self, inputs: list[dict[str, Any]], params: BatchParams, on_step: Callable[[], object] | None
    ) -> list[GenerateOutput]:
        """Each of `inputs` has the prompt or chat fields of POST /generate. All are validated before any is run."""
        arrival_time = time.monotonic()
        choices = []
        for index, input_params in enumerate(_broadcast_params(params, len(inputs))):
            try:
                request = preprocess_generate_request(self._model, input_params.build_request(inputs[index]))
                group = build_request_group(self._model, request)
            except UserError as error:
                if len(inputs) > 1:
                    error.add_note(f"The error is in the prompt at index {index}.")
                raise
            choices += create_choices(self._model, request, group, arrival_time)
        with self._lock:
            if self.engine.has_work:
                raise UserError("the engine has unfinished requests; generate and chat can't be called from on_step")
            self._run_choices(choices, on_step)
        return [build_generate_output(self._model.cache_config, choice, choice.pop_delta()) for choice in choices]

    def _run_choices(self, choices: list[ChoiceState], on_step: Callable[[], object] | None) -> None:
        # There is no local reference to the engine, because a notebook keeps the frames of its last exception.
        unfinished_choices = {choice.request.id: choice for choice in choices}
        steps = self.engine.iter_steps()
        try:
            with _defer_interrupt():
                for choice in choices:
                    self.engine.submit(choice.request)
            while True:
                with _defer_interrupt():
                    outputs = next(steps, None)
                    if outputs is None:
                        return
                    self._process_outputs(outputs, unfinished_choices)
                if on_step:
                    on_step()
        finally:
            del steps
            with _defer_interrupt():
                self._abort_requests(list(unfinished_choices))

    def _process_outputs(self, outputs: list[RequestOutput], unfinished_choices: dict[int, ChoiceState]) -> None:
        for output in outputs:
            choice = unfinished_choices[output.id]
            choice.add_output(output)
            if output.finish:
                del unfinished_choices[output.id]
                if choice.finish_reason == "error":
                    raise UserError(output.finish.error)
            elif choice.has_matched_stop_string:
                self.engine.abort(output.id)

    def _abort_requests(self, request_ids: list[int]) -> None:
        """Leave the engine idle, with no outputs that a later call would receive."""
        for request_id in request_ids:
            self.engine.abort(request_id)
        for _ in self.engine.iter_steps():
            pass


def _to_list(value: Any) -> Any:
    """Convert a tuple, a range, an array or a tensor to a list. Any other `value` is left for validation."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    if isinstance(value, list | tuple):
        return [element.item() if getattr(element, "ndim", None) == 0 else element for element in value]
    return value


def _broadcast_params(params: BatchParams, num_prompts: int) -> Sequence[SamplingParams]:
    if params is None:
        params = SamplingParams()
    if isinstance(params, SamplingParams):
        return [params] * num_prompts
    if not isinstance(params, list | tuple) or not all(isinstance(each, SamplingParams) for each in params):
        raise UserError("params must be a SamplingParams, or a list with one for each prompt")
    if len(params) != num_prompts:
        raise UserError(f"params has {len(params)} elements, and there are {num_prompts} prompts")
    return params


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Handle Ctrl-C after the block, because a `KeyboardInterrupt` inside an engine call would corrupt its state."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    is_interrupted = False

    def record_interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_interrupted
        is_interrupted = True

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if is_interrupted:
            handler(signal.SIGINT, None)
