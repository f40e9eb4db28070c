"""Times the steps of a real engine, over the batch sizes and lengths that a server meets."""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from llama.backends.batch import BatchResult
from llama.loader import LoadedModel
from server.engine.core import Engine
from server.engine.messages import Request
from server.engine.sequence import ScheduledSequence
from server.tools.simulate.latency import StepWork, WorkCounter
from server.tools.traces.tokens import list_ordinary_token_ids

NUM_DECODE_STEPS = 4  # at each batch size
NUM_REQUIRED_ROUNDS = 3  # of the first ramp, however slow they are, since a fit needs short steps
MAX_OUTPUT_TOKENS = 4096


class TimedStep(NamedTuple):
    work: StepWork
    seconds: float


class _Ramp(NamedTuple):
    """Adds sequences to a batch that keeps decoding, until it has `max_sequences`."""

    min_prompt_tokens: int
    max_prompt_tokens: int
    max_sequences: int
    time_share: float


_RAMPS = (
    _Ramp(min_prompt_tokens=2, max_prompt_tokens=32, max_sequences=2, time_share=0.05),
    _Ramp(min_prompt_tokens=32, max_prompt_tokens=1024, max_sequences=1, time_share=0.2),
    _Ramp(min_prompt_tokens=32, max_prompt_tokens=512, max_sequences=8, time_share=0.25),
    _Ramp(min_prompt_tokens=4, max_prompt_tokens=48, max_sequences=512, time_share=0.2),
    _Ramp(min_prompt_tokens=1024, max_prompt_tokens=4096, max_sequences=4, time_share=0.2),
    _Ramp(min_prompt_tokens=4096, max_prompt_tokens=32768, max_sequences=16, time_share=0.1),
)


class _RecordingEngine(Engine):
    def __init__(self, model: LoadedModel) -> None:
        super().__init__(model, enable_drafts=False)
        self.launched_steps: list[StepWork] = []
        self._work_counter = WorkCounter(model.cache_config)

    def _execute(self, step: list[ScheduledSequence]) -> Callable[[], BatchResult]:
        self.launched_steps.append(self._work_counter.count_step(step))
        return super()._execute(step)


class StepTimer:
    def __init__(self, model: LoadedModel) -> None:
        self._engine = _RecordingEngine(model)
        self._rng = random.Random(0)
        self._token_ids = list_ordinary_token_ids(model.cache_config.model_config.vocab_size)
        self._request_ids = itertools.count()
        self._active_ids: set[int] = set()

    def measure_steps(self, seconds: float) -> Iterator[TimedStep]:
        """Run steps for about `seconds`. Those of a slow model end with smaller batches and shorter prompts."""
        for _ in range(NUM_REQUIRED_ROUNDS):
            yield from self._run_ramp(_RAMPS[0])
            self._abort_requests()
        for ramp in _RAMPS:
            deadline = time.perf_counter() + ramp.time_share * seconds
            while True:
                while self._engine.prefault_pages():  # as an idle server does
                    pass
                for timed_step in self._run_ramp(ramp):
                    yield timed_step
                    if time.perf_counter() > deadline:
                        break
                self._abort_requests()
                if time.perf_counter() > deadline:
                    break

    def _run_ramp(self, ramp: _Ramp) -> Iterator[TimedStep]:
        engine = self._engine
        num_sequences = 0
        while num_sequences < ramp.max_sequences:
            num_arrivals = self._rng.randint(1, 1 + num_sequences // 3)
            for _ in range(num_arrivals):
                self._submit_request(ramp)
            num_sequences += num_arrivals
            num_decode_steps = 0
            while engine.has_work and num_decode_steps < NUM_DECODE_STEPS:
                if timed_step := self._time_step():
                    yield timed_step
                    num_decode_steps += timed_step.work.num_tokens == timed_step.work.num_logit_rows
            if engine.scheduler.waiting:  # the cache or the batch is full
                return

    def _submit_request(self, ramp: _Ramp) -> None:
        max_length = self._engine.info.max_model_len
        length = math.exp(self._rng.uniform(math.log(ramp.min_prompt_tokens), math.log(ramp.max_prompt_tokens)))
        prompt = self._rng.choices(self._token_ids, k=max(1, min(round(length), max_length * 3 // 4)))
        max_tokens = min(MAX_OUTPUT_TOKENS, max_length - len(prompt))
        request = Request(id=next(self._request_ids), prompt=prompt, max_tokens=max_tokens)
        self._active_ids.add(request.id)
        self._engine.submit(request)

    def _time_step(self) -> TimedStep | None:
        """Where steps overlap, a call of `Engine.step` waits for the step that the previous call launched."""
        engine = self._engine
        was_in_flight = bool(engine.launched_steps)
        start_time = time.perf_counter()
        engine.step()
        seconds = time.perf_counter() - start_time
        engine.pop_outputs()
        if not engine.launched_steps or (engine.model.executor.limits.overlaps_steps and not was_in_flight):
            return None
        return TimedStep(work=engine.launched_steps.pop(0), seconds=seconds)

    def _abort_requests(self) -> None:
        for request_id in self._active_ids:
            self._engine.abort(request_id)
        self._active_ids.clear()
        for _ in self._engine.iter_steps():
            pass
        self._engine.launched_steps.clear()
