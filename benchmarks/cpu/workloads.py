"""The models and the workloads of each benchmark suite."""

import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from server.processing.text.tokenizer import load_tokenizer
from server.tools.loadtest.workload import generate_poisson_arrivals

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EXPERTS_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"  # each token uses 8 of a layer's 32 experts


@cache
def _tokenize_python_manual(checkpoint: Path) -> list[int]:
    tokenizer = load_tokenizer(checkpoint)
    assert tokenizer
    return tokenizer.encode(" ".join(" ".join(topics.values()).split()), add_special_tokens=False)


def sample_text_tokens(checkpoint: Path, num_tokens: int) -> list[int]:
    """Return an excerpt of Python's reference manual. Its first token is random, which prevents prefix cache hits."""
    manual = _tokenize_python_manual(checkpoint)
    start = random.randrange(len(manual) - num_tokens)
    return [random.randrange(1000, 30000), *manual[start : start + num_tokens]][:num_tokens]


@dataclass(frozen=True, kw_only=True)
class Workload:
    num_clients: int
    prefix_length: int = 0  # shared by all clients, and prefilled before the timing starts
    prompt_length: int
    output_length: int
    arrival_rate: float | None = None  # of a Poisson process, in requests/s; if None, all requests arrive at once
    #: Multiplies --rounds. With speculative decoding, the speed of one completion varies 2× with its text.
    round_multiplier: int = 1

    @property
    def num_counted_tokens(self) -> int:
        """The numerator of the throughput: the output tokens, or the prompt tokens of a prefill-only workload."""
        return self.num_clients * (self.output_length if self.output_length > 1 else self.prompt_length)

    @property
    def benefits_from_drafts(self) -> bool:
        """Whether decode batches are small enough for speculative decoding to help."""
        return self.output_length > 1 and (self.num_clients < 6 or self.arrival_rate is not None)

    def sample_arrival_times(self) -> list[float]:
        if not self.arrival_rate:
            return [0.0] * self.num_clients
        return list(generate_poisson_arrivals(self.num_clients, self.arrival_rate, random.Random()))

    def compute_duration(self, arrival_times: list[float], end_times: list[float]) -> float:
        """With Poisson arrivals, the last arrival determines the last end time, so the total latency is used."""
        return sum(end_times) - sum(arrival_times) if self.arrival_rate else max(end_times)


@dataclass(frozen=True, kw_only=True)
class BenchmarkCase:
    """One table of results, with a column for each of `workloads`."""

    model: str
    workloads: dict[str, Workload]
    weight_precision: str = "16-bit"  # or "8-bit", "4-bit" or "float32"
    kv_precision: str = "16-bit"  # or "8-bit"
    includes_openvino: bool = True  # it runs only trained checkpoints in any case
    min_workload_seconds: float = 25  # a short workload needs more rounds to average out the host's noise

    @property
    def model_name(self) -> str:
        return self.model.rpartition("/")[2]

    @property
    def title(self) -> str:
        title = f"{self.model_name}, {self.weight_precision} weights"
        return f"{title}, 8-bit KV" if self.kv_precision == "8-bit" else title


_HEADLINE_WORKLOADS = {
    "single": Workload(num_clients=1, prompt_length=16, output_length=128, round_multiplier=3),
    "prefill": Workload(num_clients=1, prompt_length=1024, output_length=1),
    "batch": Workload(num_clients=16, prompt_length=128, output_length=128),
    "shared": Workload(num_clients=16, prefix_length=1024, prompt_length=32, output_length=64),
    "long": Workload(num_clients=1, prefix_length=4096, prompt_length=4, output_length=128, round_multiplier=3),
}
_SHORT_WORKLOADS = {
    "single": Workload(num_clients=1, prompt_length=16, output_length=24, round_multiplier=3),
    "prefill": Workload(num_clients=1, prompt_length=256, output_length=1),
    "batch": Workload(num_clients=8, prompt_length=16, output_length=24),
}
_SIZE_WORKLOADS = {
    **{f"{count} clients": Workload(num_clients=count, prompt_length=32, output_length=32) for count in (2, 3, 7, 64)},
    "prompt of 1": Workload(num_clients=1, prompt_length=1, output_length=32),
    "prompt of 8,000": Workload(num_clients=1, prompt_length=8000, output_length=1),
}
_POISSON_WORKLOADS = {
    "Poisson": Workload(num_clients=8, prompt_length=128, output_length=64, arrival_rate=2),
    "long prompts among streams": Workload(num_clients=6, prompt_length=768, output_length=64, arrival_rate=1),
}
_FLOAT32_WORKLOADS = _SHORT_WORKLOADS | {"prompt of 1,024": _HEADLINE_WORKLOADS["prefill"]}
_INT8_KV_WORKLOADS = {
    "long": Workload(num_clients=1, prefix_length=2048, prompt_length=4, output_length=64),
    **_SHORT_WORKLOADS,
}
_FAMILY_WORKLOADS = {
    "single": Workload(num_clients=1, prompt_length=16, output_length=48),
    "prefill": Workload(num_clients=1, prompt_length=512, output_length=1),
    "batch": Workload(num_clients=16, prompt_length=16, output_length=16),
}
_INT4_WORKLOADS = {
    "single": Workload(num_clients=1, prompt_length=16, output_length=64),
    "prefill": Workload(num_clients=1, prompt_length=512, output_length=1),
    "batch": Workload(num_clients=16, prompt_length=32, output_length=32),
}

SUITES = {
    "headline": [
        BenchmarkCase(model=SMALL_MODEL, workloads=_HEADLINE_WORKLOADS),
        BenchmarkCase(model=SMALL_MODEL, workloads=_HEADLINE_WORKLOADS, weight_precision="8-bit"),
        BenchmarkCase(model="mamba-130m", workloads=_HEADLINE_WORKLOADS),
    ],
    "wider": [
        BenchmarkCase(model=SMALL_MODEL, workloads=_SIZE_WORKLOADS),
        BenchmarkCase(model=SMALL_MODEL, workloads=_POISSON_WORKLOADS),
        BenchmarkCase(model=MEDIUM_MODEL, workloads=_SHORT_WORKLOADS),
        BenchmarkCase(model=LARGE_MODEL, workloads=_SHORT_WORKLOADS),
        BenchmarkCase(model="mamba2-130m", workloads=_SHORT_WORKLOADS),
        BenchmarkCase(model="hybrid-170m", workloads=_SHORT_WORKLOADS),
        BenchmarkCase(model=SMALL_MODEL, workloads=_FLOAT32_WORKLOADS, weight_precision="float32"),
        BenchmarkCase(model=SMALL_MODEL, workloads=_INT8_KV_WORKLOADS, kv_precision="8-bit"),
    ],
    "int4": [
        BenchmarkCase(
            model=model,
            workloads=_INT4_WORKLOADS,
            weight_precision="4-bit",
            includes_openvino=False,
            min_workload_seconds=5,
        )
        for model in (SMALL_MODEL, LARGE_MODEL)
    ],
    "families": [
        BenchmarkCase(model=model, workloads=_FAMILY_WORKLOADS, includes_openvino=False, min_workload_seconds=10)
        for model in ("Qwen3.5-0.8B", "LFM2-350M", "Gemma-3-270M", EXPERTS_MODEL)
    ],
}
