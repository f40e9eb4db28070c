"""A model's tensors by their checkpoint names, read one at a time so that none is in memory twice."""

import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from cache.common.errors import UserError
from llama.backends.quantized_weights import Int4Weight, Weight, dequantize, map_rows
from llama.checkpoint.download import WEIGHT_FILES, list_weight_files
from llama.checkpoint.gguf_names import is_gguf
from llama.checkpoint.quantized_modules import PARAMETER_NAMES, SCALE_NAMES, UNUSED_PARAMETERS, ModuleDecoder
from llama.config import ModelConfig
from llama.system_resources import get_process_memory_limits, is_out_of_memory

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
#: Tensors that checkpoints store and that don't affect the logits.
_IGNORED_TENSORS = re.compile(
    r"""
    (^|\.) (
        rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached) | position_ids  # derived from the config
        | self_attn\.(bias|masked_bias)  # the causal mask
        | v_head\.summary\.(weight|bias)  # the value head of reinforcement learning
    ) $
    """,
    re.VERBOSE,
)


#: The modules of a single expert that a tensor of all experts concatenates, for checkpoints that store them separately.
_EXPERT_MODULES = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


class Weights(ABC):
    """The tensors of `ModelConfig.list_tensors`. Each lookup creates its tensor on `device`, and keeps no reference."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self.specs = config.list_tensors()
        self.device = device

    @abstractmethod
    def __getitem__(self, name: str) -> Tensor: ...

    def read_weight(self, name: str) -> Weight:
        """Like a lookup, except that a matrix that is stored in 4 bits is not dequantized."""
        return self[name]

    def __contains__(self, name: str) -> bool:
        return name in self.specs


class _StoredTensor(NamedTuple):
    name: str  # as the file spells it
    file: Path
    load: Callable[[], Weight]


class CheckpointWeights(Weights):
    """The weights in a checkpoint's `directory`, which may also be the path of a GGUF file."""

    def __init__(self, config: ModelConfig, device: torch.device, directory: Path) -> None:
        super().__init__(config, device)
        if config.unsupported_reason:
            raise UserError(config.unsupported_reason)
        files = [directory] if is_gguf(directory) else list_weight_files(directory)
        if not files:
            raise UserError(f"{directory} has no {' or '.join(WEIGHT_FILES)}; --random-weights serves its shape alone")
        names = config.module_names
        self._stored = _index_checkpoint(files, config)
        self._decoder = None
        self._quantized_modules: dict[str, dict[str, _StoredTensor]] = {}  # by weight name, then by parameter name
        if config.quantization:
            self._decoder = ModuleDecoder(config.quantization, getattr(torch, config.dtype))
            self._group_quantized_modules()
        self._expert_parts = {name: parts for name in self.specs if (parts := self._find_expert_parts(name))}

        embedding = f"{names.embedding}.weight"
        head = f"{names.head}.weight"
        if config.tie_word_embeddings and head in self._stored and embedding not in self._stored:
            self._stored[embedding] = self._stored.pop(head)  # a tied matrix may be stored under either name
            if head in self._quantized_modules:
                self._quantized_modules[embedding] = self._quantized_modules.pop(head)
        for name in self._list_used_names():
            if name not in self._stored:
                raise UserError(f"the config calls for the tensor {name}, which is missing from {directory}")
        # As in transformers, a stored head that differs from the embedding overrides tie_word_embeddings.
        if config.tie_word_embeddings and head in self._stored:
            if head not in self._quantized_modules and _is_identical(*map(self._read_tensor, (head, embedding))):
                del self._stored[head]
            else:
                self.specs[head] = self.specs[embedding]

    def check_unused_tensors(self) -> None:
        """Raise UserError if the checkpoint stores a tensor that could affect the logits and is not in `specs`."""
        for name in sorted(self._stored.keys() - self._list_used_names()):
            if _IGNORED_TENSORS.search(name) or (name.endswith(".bias") and not self._read_tensor(name).any()):
                continue
            stored = self._stored[name]
            raise UserError(
                f"{stored.file} stores the tensor {stored.name}, which the model that the config describes "
                "does not use; the config does not match the weights, or this architecture is not supported"
            )

    def __getitem__(self, name: str) -> Tensor:
        return dequantize(self.read_weight(name))

    def read_weight(self, name: str) -> Weight:
        shape = self.specs[name].shape
        if parts := self._expert_parts.get(name):
            num_experts, num_rows, num_columns = shape
            part_shape = (num_experts * num_rows // len(parts), num_columns)
            return self._stack_parts(parts, part_shape).view(shape)
        if self._has_transposed_experts(name):
            return self._read_expert(name, (shape[0], shape[2], shape[1])).mT.contiguous().to(self.device)
        return map_rows(self._read_checked(name, shape), lambda rows: rows.to(self.device))

    def _group_quantized_modules(self) -> None:
        """Replace the tensors of each quantized module by one entry, under the name of its weight."""
        self._stored = {name: stored for name, stored in self._stored.items() if not re.search(UNUSED_PARAMETERS, name)}
        for name in list(self._stored):
            module, _, leaf = name.rpartition(".")
            if leaf in SCALE_NAMES and name in self._stored:
                scales = self._stored[name]
                self._quantized_modules[f"{module}.weight"] = {
                    parameter: self._stored.pop(f"{module}.{parameter}")
                    for parameter in PARAMETER_NAMES
                    if f"{module}.{parameter}" in self._stored
                }
                self._stored[f"{module}.weight"] = scales._replace(name=scales.name.rpartition(".")[0])

    def _list_used_names(self) -> list[str]:
        return [part for name in self.specs for part in self._expert_parts.get(name, [name])]

    def _find_expert_parts(self, name: str) -> list[str]:
        """Return the tensors that make up `name`, in order, if it is of all experts and they are stored separately."""
        module, _, leaf = name.rpartition(".")
        if leaf not in _EXPERT_MODULES or name in self._stored:
            return []
        num_experts = self.specs[name].shape[0]
        return [f"{module}.{index}.{part}.weight" for index in range(num_experts) for part in _EXPERT_MODULES[leaf]]

    def _stack_parts(self, names: list[str], shape: tuple[int, ...]) -> Tensor:
        """Unlike `torch.stack`, this holds only one part beside the result."""
        dtype = self._read_expert(names[0], shape).dtype
        stacked = torch.empty(len(names), *shape, dtype=dtype, device=self.device)
        for index, name in enumerate(names):
            part = self._read_expert(name, shape)
            stacked = stacked.to(torch.promote_types(stacked.dtype, part.dtype))
            stacked[index] = part
        return stacked

    def _has_transposed_experts(self, name: str) -> bool:
        """Whether `name` is stored as [num_experts, in_features, out_features], as some checkpoints' experts are.

        Either of the experts' two tensors may be square, but not both, so both are checked.
        """
        module, _, leaf = name.rpartition(".")
        siblings = [f"{module}.gate_up_proj", f"{module}.down_proj"]
        if leaf not in _EXPERT_MODULES or not all(sibling in self._stored for sibling in siblings):
            return False
        return all(self._read_tensor(other).shape[1:] == self.specs[other].shape[:0:-1] for other in siblings)

    def _read_expert(self, name: str, shape: tuple[int, ...]) -> Tensor:
        weight = self._read_checked(name, shape)
        if self._decoder and isinstance(weight, Int4Weight):
            self._decoder.log_widening("experts")
        return dequantize(weight)

    def _read_checked(self, name: str, shape: tuple[int, ...]) -> Weight:
        stored = self._stored[name]
        label = f"{stored.name} in {stored.file}"
        if self._decoder and (module := self._quantized_modules.get(name)):
            parameters = {key: dequantize(_load_stored(parameter)) for key, parameter in module.items()}
            try:
                return self._decoder.decode_module(parameters, shape)
            except UserError as error:
                raise UserError(f"the quantized module {label}: {error}") from None
        tensor = _load_stored(stored)
        if tensor.shape != shape:
            raise UserError(f"{label} has the shape {tuple(tensor.shape)}, and the config calls for {shape}")
        if tensor.dtype not in _DTYPES:
            raise UserError(f"{label} is {tensor.dtype}; weights must be bfloat16, float16 or float32")
        return tensor

    def _read_tensor(self, name: str) -> Tensor:
        return dequantize(_load_stored(self._stored[name]))


def has_int4_weights(config: ModelConfig, path: Path) -> bool:
    """Whether the checkpoint at `path` has matrices that may stay in 4 bits."""
    if is_gguf(path):
        from llama.checkpoint.gguf_file import read_gguf  # other checkpoints don't need the gguf package

        file = read_gguf(path)
        return any(map(file.is_served_in_int4, file.tensors))
    return config.quantization is not None and any(num_bits <= 4 for num_bits in config.quantization.bit_widths)


def _load_stored(stored: _StoredTensor) -> Weight:
    with _convert_read_errors(stored.file):
        return map_rows(stored.load(), Tensor.detach)


def _index_checkpoint(files: list[Path], config: ModelConfig) -> dict[str, _StoredTensor]:
    """Return the tensors in `files` that `config` doesn't ignore, under the names that the model reads."""
    names = config.module_names
    tensors: dict[str, _StoredTensor] = {}
    for file in files:
        with _convert_read_errors(file):
            loaders = _index_file(file, config)
        for stored_name, load in loaders.items():
            name = stored_name
            for pattern, replacement in names.aliases:
                name = re.sub(pattern, replacement, name)
            if any(re.match(pattern, name) for pattern in names.ignored):
                continue
            if name in tensors and tensors[name].name != stored_name:
                raise UserError(f"{file} stores {stored_name}, which is another name for {tensors[name].name}")
            tensors[name] = _StoredTensor(name=stored_name, file=file, load=load)
    return tensors


def _is_identical(first: Tensor, second: Tensor) -> bool:
    """Like `torch.equal`, except that a NaN equals a NaN."""
    return first.shape == second.shape and not ((first != second) & ~(first.isnan() & second.isnan())).any()


@contextmanager
def _convert_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors, pickle and zip each have their own exception types
        if is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0] or "unexpected end of file"
        raise UserError(f"can't read weights from {file}: {reason}") from None


def _index_file(file: Path, config: ModelConfig) -> dict[str, Callable[[], Weight]]:
    """Return a function that loads each tensor in `file`, by name."""
    if is_gguf(file):
        from llama.checkpoint.gguf_weights import index_gguf  # other checkpoints don't need the gguf package

        return index_gguf(file, config)
    if file.suffix == ".safetensors":
        with _open_safetensors(file) as opened:
            return {name: partial(_read_safetensor, file, name) for name in opened.keys()}  # noqa: SIM118
    state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return {name: partial(state.__getitem__, name) for name in state}


def _open_safetensors(file: Path) -> safe_open:
    # With mmap, each live tensor counts the whole file against RLIMIT_AS and RLIMIT_DATA.
    return safe_open(file, "pt", backend="pread" if get_process_memory_limits() else "mmap")


def _read_safetensor(file: Path, name: str) -> Tensor:
    # Each tensor gets its own mapping, so that freeing the tensor removes its pages from the resident set.
    with _open_safetensors(file) as opened:
        tensor: Tensor = opened.get_tensor(name)
        return tensor
