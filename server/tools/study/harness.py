"""Runs one operation of a back end in isolation, and records the inputs that a real layer passes to it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from cache.common.math import ceil_div
from llama.backends.base import Activations, Backend, Ops, PreparedOp
from llama.backends.op_specs import AttentionSpec, LayerCacheRef, LinearSpec, ScanSpec
from llama.backends.reference.backend import ReferenceExecutor, ReferenceOps
from llama.cache_config import CacheConfig, build_cache_config
from llama.checkpoint.random_weights import RandomWeights
from llama.checkpoint.weights import CheckpointWeights
from llama.config import AttentionConfig, BlockConfig, MixerConfig, ModelConfig
from llama.loader import LoadedModel, Model, create_backend
from llama.models.base import Decoder
from llama.options import ModelOptions
from server.llm import LLM, SamplingParams
from server.tools.study.quality import compute_prompt_logits

Operation = Callable[[Activations], Activations]

#: Prepares an operation on a back end, with its state at the given location in the cache.
OperationFactory = Callable[[Ops, LayerCacheRef], Operation]

_PREFILL_ONLY = SamplingParams(max_tokens=0)


def build_single_layer_config(mixer: MixerConfig, hidden_size: int, vocab_size: int) -> ModelConfig:
    return ModelConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        layers=((BlockConfig(name="mixer", body=mixer, input_norm="norm"),),),
        norm_eps=1e-5,
        tie_word_embeddings=True,
        trained_context=None,
        dtype="float32",
    )


class SingleOpModel:
    """A model of one operation, which the engine runs like any other.

    `inputs` [num_tokens, input_width] are its position embeddings, and its head is the identity, so its logits are the
    operation's outputs [num_tokens, output_width]. `options` select the back end and the cache strategy.
    """

    def __init__(
        self,
        mixer: MixerConfig,
        create_operation: OperationFactory,
        inputs: Tensor,
        output_width: int,
        options: ModelOptions,
    ) -> None:
        self._num_tokens, input_width = inputs.shape
        config = build_single_layer_config(mixer, input_width, output_width)
        self._backend = create_backend(config, options)
        ops = self._backend.ops
        self.device = ops.device
        # Studies compare algorithms, on inputs that float16 represents exactly and that int16 would round.
        self._cache_config = build_cache_config(config, options, default_kv_dtype="float16")

        def prepare_exact(weight: Tensor) -> PreparedOp[LinearSpec]:
            return ops.prepare_linear(LinearSpec(weight=weight.to(self.device), precision="exact"))

        # A prompt's last position has no logits, so one row is added.
        self._position_embedding = prepare_exact(torch.cat([inputs, inputs[:1]]))
        self._token_embedding = prepare_exact(inputs.new_zeros(output_width, input_width))
        self._head = prepare_exact(torch.eye(output_width))
        cache = LayerCacheRef(strategy_index=0, block_layout=self._cache_config.layout.blocks[0], layer_index=0)
        self._operation = create_operation(ops, cache)

    def forward(self) -> Activations:
        ops = self._backend.ops
        outputs = self._operation(ops.embed(self._token_embedding, self._position_embedding, 1.0))
        return ops.compute_logits(ops.gather_logit_rows(outputs), self._head)

    def allocate_memory(self) -> None:
        """Allocate the cache and the workspace. Call this before `prefill` and `compute_outputs`."""
        self._model = _start_model(self._backend, self._cache_config, self, self._num_tokens + 1)
        self._llm = LLM.from_model(self._model, prefix_cache=False)

    def prefill(self) -> None:
        """Run the operation on all inputs as a prompt is run: in full steps, with no output kept."""
        self._llm.generate([[0] * self._num_tokens], _PREFILL_ONLY)

    def compute_outputs(self) -> Tensor:
        return compute_prompt_logits(self._model, [0] * (self._num_tokens + 1))


def create_attention_model(
    config: AttentionConfig, qkv: Tensor, options: ModelOptions, template: AttentionSpec | None = None
) -> SingleOpModel:
    """`options.cache` determines the visible range, and `template` supplies the rotary embedding and the norms."""

    def create_operation(ops: Ops, cache: LayerCacheRef) -> Operation:
        if template:
            spec = replace(template, config=config, cache=cache)
        else:
            spec = AttentionSpec(config=config, cache=cache, dtype=qkv.dtype)
        prepared = ops.prepare_attention(spec)
        return lambda x: ops.attend(x, prepared)

    return SingleOpModel(config, create_operation, qkv, config.num_heads * config.head_dim, options)


class ActivationRecorder(ReferenceOps):
    """Runs a model on `token_ids` as far as the mixer `config.mixers[mixer_index]`, and records that mixer's inputs.

    The weights are read from `directory`, or are random if it is None.
    """

    inputs: Tensor  # [num_tokens, width]: the qkv of `attend`, or the dt of `scan`
    attention_spec: AttentionSpec  # set if the mixer is attention
    scan_spec: ScanSpec  # set if it is an SSM

    def __init__(
        self, config: ModelConfig, mixer_index: int, token_ids: list[int], directory: Path | None = None
    ) -> None:
        super().__init__(torch.device("cpu"))
        config = _truncate_after_mixer(config, mixer_index)
        cache_config = build_cache_config(config, ModelOptions())
        weights = CheckpointWeights(config, self.device, directory) if directory else RandomWeights(config, self.device)
        backend = Backend(ops=cast(Ops, self), executor=ReferenceExecutor(self))
        model = _start_model(backend, cache_config, Decoder(backend.ops, cache_config, weights), len(token_ids))
        step_inputs: list[Tensor] = []
        llm = LLM.from_model(model, prefix_cache=False)
        llm.generate([token_ids], _PREFILL_ONLY, on_step=lambda: step_inputs.append(self._last_inputs))
        self.inputs = torch.cat(step_inputs)

    def attend(self, qkv: Tensor, op: AttentionSpec) -> Tensor:
        self._last_inputs = qkv
        self.attention_spec = op
        return super().attend(qkv, op)

    def scan(self, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, z: Tensor, op: ScanSpec) -> Tensor:
        self._last_inputs = dt
        self.scan_spec = op
        return super().scan(x, dt, B, C, z, op)


def _truncate_after_mixer(config: ModelConfig, mixer_index: int) -> ModelConfig:
    num_mixers = 0
    for layer_index, layer in enumerate(config.layers):
        for block_index, block in enumerate(layer):
            if block.keeps_state:
                num_mixers += 1
            if num_mixers > mixer_index:
                return replace(config, layers=(*config.layers[:layer_index], layer[: block_index + 1]))
    raise IndexError(f"mixer_index is {mixer_index}, and the model has {num_mixers} mixers")


def _start_model(backend: Backend, cache_config: CacheConfig, model: Model, length: int) -> LoadedModel:
    """Capture `model`, and allocate a cache in which one sequence of `length` tokens can prefill in full steps."""
    executor = backend.executor
    layout = cache_config.layout
    num_step_blocks = ceil_div(min(length, executor.limits.max_num_batched_tokens), layout.block_size)
    num_pages = layout.count_peak_pages(length) + num_step_blocks * sum(block.num_pages for block in layout.blocks)
    executor.capture_graphs(model.forward, layout, length)
    executor.allocate_cache(num_pages)
    return LoadedModel(
        ops=backend.ops,
        executor=executor,
        cache_config=cache_config,
        decoder=model,
        budget_bytes=num_pages * layout.page_bytes,
    )
