"""Random weights for `--random-weights`, which serves a config's shape with no checkpoint."""

import math
import zlib

import torch
from torch import Tensor

from llama.checkpoint.weights import Weights
from llama.config import ModelConfig

#: A tensor's seed is a hash of its layer index and this label, or of its own name if it has none. Changing a label
#: changes the output of every seeded request.
_SEED_LABELS = {
    "q_proj": "q",
    "k_proj": "k",
    "v_proj": "v",
    "o_proj": "out",
    "gate_proj": "gate",
    "up_proj": "up",
    "gate_up_proj": "gate_up",
    "down_proj": "down",
    "in_proj": "in",
    "out_proj": "out",
    "conv1d": "conv",
    "x_proj": "select",
    "dt_proj": "dt",
    "dt_proj.bias": "dt_bias",
}


class RandomWeights(Weights):
    """Values that depend only on a tensor's role, shape and device, scaled so that activations stay near one."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self._dtype = getattr(torch, config.dtype)
        self._norm_offset = config.norm_offset
        self._seed_keys = _build_seed_keys(config)

    def __getitem__(self, name: str) -> Tensor:
        spec = self.specs[name]
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(self._seed_keys.get(name, name).encode()))
        values = torch.empty(spec.shape, dtype=self._dtype, device=self.device)
        if spec.initializer == "ones":
            return values.fill_(1)
        if spec.initializer == "norm":
            return values.fill_(1 - self._norm_offset)
        if spec.initializer == "A_log":
            return values.uniform_(0, math.log(16), generator=generator)
        if spec.initializer == "dt_bias":
            return values.uniform_(math.log(0.001), math.log(0.1), generator=generator)
        bound = math.sqrt(3 / spec.shape[-1])
        return values.uniform_(-bound, bound, generator=generator)


def _build_seed_keys(config: ModelConfig) -> dict[str, str]:
    """Map tensor names to keys that don't depend on how a family names its modules."""
    modules = config.module_names
    keys = {
        f"{modules.embedding}.weight": "embedding",
        f"{modules.position_embedding}.weight": "positions",
        f"{modules.head}.weight": "head",
    }
    for layer_name, block in config.iter_blocks():
        layer_index = layer_name.rpartition(".")[2]
        for name in block.body.list_tensors(config.hidden_size):
            module, dot, parameter = name.removesuffix(".weight").partition(".")
            label = _SEED_LABELS.get(name, _SEED_LABELS.get(module, module) + dot + parameter)
            keys[f"{layer_name}.{block.get_tensor_name(name)}"] = f"{layer_index}.{label}"
    return keys
