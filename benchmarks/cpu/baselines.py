"""Runs one baseline in the baselines' virtual environment. Each line of input is a method call, as JSON.

Neither baseline's time includes HTTP or detokenization, and llama.cpp's excludes sampling too.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.cpu.arrivals import make_batching_step, simulate_arrivals
from llama.system_resources import count_usable_cores

LLAMA_CPP = "llama.cpp"
LLAMA_CPP_FLASH = "llama.cpp, flash"
OPENVINO = "OpenVINO"
OPENVINO_PROMPT_LOOKUP = "OpenVINO, prompt lookup"

SAMPLING_FIELDS: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
#: OpenVINO's n-gram speculative decoding, which is off by default.
PROMPT_LOOKUP_FIELDS = {"num_assistant_tokens": 5, "max_ngram_size": 3}


class LlamaCppBaseline:
    """If there is a shared prefix, sequence 0 stores it, and each client's sequence starts as a copy."""

    def __init__(
        self, checkpoint: Path, converted_path: Path, weight_precision: str, kv_precision: str, flash_attention: bool
    ) -> None:
        import llama_cpp

        from benchmarks.cpu.gguf_file import write_gguf

        gguf_path = Path(f"{converted_path}.gguf")
        if not gguf_path.exists():
            write_gguf(checkpoint, weight_precision, gguf_path)
        self._api = llama_cpp
        self._kv_precision = kv_precision
        self._flash_attention = flash_attention
        self._context = None
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(gguf_path), llama_cpp.llama_model_default_params())

    def prepare(self, prefix: list[int], num_clients: int, max_length: int) -> None:
        api = self._api
        if self._context:
            api.llama_free(self._context)
            api.llama_batch_free(self._batch)
        self._prefix = prefix
        self._first_client_sequence = 1 if prefix else 0
        params = api.llama_context_default_params()
        params.n_seq_max = self._first_client_sequence + num_clients
        params.kv_unified = bool(prefix)
        params.n_ctx = len(prefix) + num_clients * (max_length + 256)
        params.n_batch = params.n_ctx
        params.n_threads = count_usable_cores()
        params.n_threads_batch = params.n_threads
        params.flash_attn_type = int(self._flash_attention)
        if self._kv_precision == "8-bit":
            params.type_k = api.GGML_TYPE_Q8_0
            if self._flash_attention:  # llama.cpp can't quantize values without it
                params.type_v = api.GGML_TYPE_Q8_0
        self._context = api.llama_init_from_model(self._model, params)
        self._batch: Any = api.llama_batch_init(params.n_batch, 0, 1)
        if prefix:
            self._run_batch(0, [prefix], {0: range(len(prefix))})

    def run(self, prompts: list[list[int]], output_length: int, arrival_times: list[float]) -> list[float]:
        memory = self._api.llama_get_memory(self._context)
        first_sequence = self._first_client_sequence
        for sequence in range(first_sequence, first_sequence + len(prompts)):
            self._api.llama_memory_seq_rm(memory, sequence, -1, -1)
            if self._prefix:
                self._api.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
        # Each prompt is repeated in place of sampled tokens, so that the clients select different experts.
        token_ids = [[*self._prefix, *islice(cycle(prompt), len(prompt) + output_length)] for prompt in prompts]
        prompt_positions = range(len(self._prefix), len(self._prefix) + len(prompts[0]))
        run_batch = partial(self._run_batch, first_sequence, token_ids)
        return simulate_arrivals(arrival_times, make_batching_step(prompt_positions, output_length, run_batch))

    def _run_batch(
        self, first_sequence: int, token_ids: list[list[int]], positions_by_client: dict[int, range]
    ) -> float:
        start_time = time.perf_counter()
        batch = self._batch
        entries = [(client, position) for client, positions in positions_by_client.items() for position in positions]
        batch.n_tokens = len(entries)
        for index, (client, position) in enumerate(entries):
            batch.token[index] = token_ids[client][position]
            batch.pos[index] = position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = first_sequence + client
            batch.logits[index] = position == positions_by_client[client][-1]
        if self._api.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        self._api.llama_synchronize(self._context)
        return time.perf_counter() - start_time


class OpenVinoBaseline:
    """Uses continuous batching and prefix caching, and otherwise OpenVINO's defaults, which may compute in bfloat16."""

    def __init__(
        self, checkpoint: Path, converted_path: Path, weight_precision: str, kv_precision: str, prompt_lookup: bool
    ) -> None:
        import openvino_genai

        if not converted_path.exists():
            _export_openvino_model(checkpoint, weight_precision, converted_path)
        self._api = openvino_genai
        scheduler_config = openvino_genai.SchedulerConfig()
        scheduler_config.cache_size = 2  # in GB
        scheduler_config.enable_prefix_caching = True
        self._generation_fields = dict(SAMPLING_FIELDS)
        properties: dict[str, Any] = {}
        if kv_precision == "8-bit":
            properties["KV_CACHE_PRECISION"] = "u8"
        if weight_precision == "float32":
            properties["INFERENCE_PRECISION_HINT"] = "f32"
        if prompt_lookup:
            properties["prompt_lookup"] = True
            self._generation_fields |= PROMPT_LOOKUP_FIELDS
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(converted_path, scheduler_config, "CPU", properties)

    def prepare(self, prefix: list[int], num_clients: int, max_length: int) -> None:
        self._prefix = prefix

    def run(self, prompts: list[list[int]], output_length: int, arrival_times: list[float]) -> list[float]:
        import numpy as np
        from openvino import Tensor

        config = self._api.GenerationConfig(max_new_tokens=output_length, do_sample=True, **self._generation_fields)
        running_status = self._api.GenerationStatus.RUNNING
        handles: dict[int, Any] = {}

        def run_step(new_clients: range) -> tuple[float, list[int]]:
            start_time = time.perf_counter()
            for client in new_clients:
                prompt = Tensor(np.array([self._prefix + prompts[client]]))
                handles[client] = self._pipeline.add_request(client, prompt, config)
            self._pipeline.step()
            seconds = time.perf_counter() - start_time
            finished_clients = [client for client, handle in handles.items() if handle.get_status() != running_status]
            for client in finished_clients:
                if len(handles.pop(client).read_all()[0].generated_ids) != output_length:
                    raise RuntimeError(f"OpenVINO did not generate {output_length} tokens")
            return seconds, finished_clients

        return simulate_arrivals(arrival_times, run_step)


def _export_openvino_model(checkpoint: Path, weight_precision: str, output_directory: Path) -> None:
    weight_format = {"16-bit": "fp16", "8-bit": "int8", "float32": "fp32"}[weight_precision]
    partial_directory = Path(f"{output_directory}.partial")
    command = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino", "-m", str(checkpoint)]
    options = ["--task", "text-generation-with-past", "--weight-format", weight_format]
    subprocess.run([*command, *options, str(partial_directory)], check=True)
    partial_directory.rename(output_directory)


def main() -> None:
    name, checkpoint, converted_path, weight_precision, kv_precision = sys.argv[1:]
    # The libraries print to standard output, so the results get their own copy of that descriptor.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    model_arguments = (Path(checkpoint), Path(converted_path), weight_precision, kv_precision)
    baseline: LlamaCppBaseline | OpenVinoBaseline
    if name in (LLAMA_CPP, LLAMA_CPP_FLASH):
        baseline = LlamaCppBaseline(*model_arguments, flash_attention=name == LLAMA_CPP_FLASH)
    else:
        baseline = OpenVinoBaseline(*model_arguments, prompt_lookup=name == OPENVINO_PROMPT_LOOKUP)
    print(json.dumps("ready"), file=results, flush=True)
    for line in sys.stdin:
        method_name, *arguments = json.loads(line)
        print(json.dumps(getattr(baseline, method_name)(*arguments)), file=results, flush=True)


if __name__ == "__main__":
    main()
