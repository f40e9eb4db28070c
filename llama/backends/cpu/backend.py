"""Creates the CPU back end."""

from typing import cast

import torch

from llama.backends.base import Backend, Ops, OpsProtocol
from llama.backends.cpu.attention_dispatch import PackedAttention
from llama.backends.cpu.executor import BATCH_LIMITS, CpuExecutor
from llama.backends.cpu.experts_dispatch import PackedExperts
from llama.backends.cpu.gemm_dispatch import PackedLinear
from llama.backends.cpu.graph import CpuActivations, KernelGraph
from llama.backends.cpu.latent_dispatch import PackedLatentAttention
from llama.backends.cpu.ops import CpuOps, PackedConvolution, PackedDeltaRule, PackedNorm, PackedScan
from llama.backends.non_finite_tokens import NonFiniteTokens
from llama.config import ModelConfig
from llama.options import ModelOptions
from llama.system_resources import count_usable_cores

_TypedOps = OpsProtocol[
    CpuActivations,
    PackedLinear,
    PackedNorm,
    PackedAttention,
    PackedConvolution,
    PackedScan,
    PackedDeltaRule,
    PackedLatentAttention,
    PackedExperts,
]


def create_backend(config: ModelConfig, options: ModelOptions) -> Backend:
    num_threads = options.threads or count_usable_cores()
    torch.set_num_threads(num_threads)
    graph = KernelGraph(BATCH_LIMITS.max_num_batched_tokens, num_threads)
    non_finite_tokens = NonFiniteTokens()
    ops: _TypedOps = CpuOps(config, options, graph, non_finite_tokens)
    return Backend(ops=cast(Ops, ops), executor=CpuExecutor(graph, non_finite_tokens))
