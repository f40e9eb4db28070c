"""The accuracy of bfloat16 at real head sizes. It needs a GPU, because the interpreter can't multiply bfloat16."""

import pytest
import torch
import transformers as hf

pytest.importorskip("triton")

from tests.utils.checkpoint import save_checkpoint
from tests.utils.engine import make_prompt, make_request, run_requests
from tests.utils.fake_devices import create_cuda_engine, requires_gpu

VOCAB = 4096
_LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 8}
MODELS = {
    "gqa": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 256, "num_attention_heads": 6},
    "mamba": {"hidden_size": 768, "num_hidden_layers": 4},
    "mamba2": {"hidden_size": 512, "num_hidden_layers": 4, "num_heads": 16, "head_dim": 64, "state_size": 128},
    "hybrid": _LLAMA | {"shared_intermediate_size": 2048, "mamba_n_heads": 32, "mamba_d_state": 64},
    "qwen3_5": _LLAMA | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "qwen3-moe": _LLAMA | {"num_experts": 32, "moe_intermediate_size": 256},
    "deepseek-v3": _LLAMA
    | {"num_key_value_heads": 8, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
}


def compute_kl_divergence(expected_logits, logits):
    expected = expected_logits.log_softmax(-1)
    return (expected.exp() * (expected - logits.float().log_softmax(-1))).sum(-1).mean().item()


def generate_with_logits(engine, prompt):
    """Return one request's tokens and the logits at each. Other requests end one by one, so that every kernel runs."""
    executor = engine.model.executor
    execute = executor.execute
    logits = []

    def execute_and_record(batch):
        wait_for_result = execute(batch)
        is_recorded = torch.from_numpy(batch.sampling_params["num_logprobs"] >= 0)
        logits.append(executor.get_logits(len(batch.sampling_params))[is_recorded])
        return wait_for_result

    executor.execute = execute_and_record
    others = [make_request(make_prompt(9 + index, index, VOCAB), 10 + 2 * index, logprobs=None) for index in range(40)]
    output = run_requests(engine, make_request(prompt, 128, prompt_logprobs=0, temperature=1, seed=0), *others)[0]
    return prompt + output.token_ids[:-1], torch.cat(logits)


@torch.no_grad()
def compute_hf_logits(directory, token_ids, dtype):
    model = hf.AutoModelForCausalLM.from_pretrained(directory, dtype=dtype).cuda()
    return model(torch.tensor([token_ids], device="cuda"), use_cache=False).logits[0]


@requires_gpu
@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_error_is_comparable_to_that_of_transformers(name, tmp_path, record_property):
    directory = save_checkpoint(name, tmp_path, torch.bfloat16, vocab_size=VOCAB, **MODELS[name])
    engine = create_cuda_engine(directory, cache_budget=1 << 30)
    token_ids, logits = generate_with_logits(engine, make_prompt(300, 0, VOCAB))
    expected_logits = compute_hf_logits(directory, token_ids, torch.float32)
    divergence = compute_kl_divergence(expected_logits, logits)
    hf_divergence = compute_kl_divergence(expected_logits, compute_hf_logits(directory, token_ids, torch.bfloat16))
    record_property("divergence", f"{name}: {divergence:.1e}, and {hf_divergence:.1e} for transformers")
    assert divergence <= 1.5 * hf_divergence
