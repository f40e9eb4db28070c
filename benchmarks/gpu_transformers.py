"""`python -m benchmarks.gpu_transformers DIRECTORY NUM_CLIENTS...` times transformers' `generate` on a model's shape.

After its warm-up it prints a line and waits for one on stdin, so that it can compile during other work and then use
the GPU alone. Its last line is a JSON list of output tokens/s, each the better of two runs.
"""

import json
import sys
import time
from typing import Any

import torch
import transformers as hf

from benchmarks.gpu_shapes import OUTPUT_TOKENS, PROMPT_TOKENS


def measure_rate(model: Any, num_clients: int, num_tokens: int, is_compiled: bool) -> float:
    prompts = torch.randint(1000, 30000, (num_clients, PROMPT_TOKENS), device="cuda")
    settings = {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens, "do_sample": False, "pad_token_id": 0}
    start_time = time.perf_counter()
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        cache_implementation="static" if is_compiled else None,
        **settings,
    ).cpu()
    return num_clients * num_tokens / (time.perf_counter() - start_time)


def main() -> None:
    config = hf.AutoConfig.from_pretrained(sys.argv[1])
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # For one client, a Llama is fastest when it is compiled, with a static cache.
    cases = [(num_clients, num_clients == 1 and config.model_type == "llama") for num_clients in map(int, sys.argv[2:])]
    for num_clients, is_compiled in cases:
        for _ in range(2):
            measure_rate(model, num_clients, OUTPUT_TOKENS if is_compiled else 2, is_compiled)
    print("warm", flush=True)
    input()
    rates = [
        max(measure_rate(model, num_clients, OUTPUT_TOKENS, is_compiled) for _ in range(2))
        for num_clients, is_compiled in cases
    ]
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
