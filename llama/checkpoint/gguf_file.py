"""Reads the header of a GGUF file. It imports no torch.

The `gguf` package supplies the constants. Its `GGUFReader` is not used, because it creates two arrays for each token of
the vocabulary, which takes many seconds, and doesn't check that a file is complete.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
)

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.checkpoint.gguf_names import list_gguf_splits

MAGIC = b"GGUF"
VERSIONS = (2, 3)
MAX_HEADER_BYTES = 128 << 20
MAX_DIMENSIONS = 4
FLOAT_DTYPES = {
    GGMLQuantizationType.F32: "float32",
    GGMLQuantizationType.F16: "float16",
    GGMLQuantizationType.BF16: "bfloat16",
}
INT4_TYPES = (GGMLQuantizationType.Q4_0, GGMLQuantizationType.Q4_1, GGMLQuantizationType.Q4_K)
#: The modules of a layer that are concatenated into one matrix, which has one format.
_CONCATENATED_MODULES = (("attn_q", "attn_k", "attn_v"), ("ffn_gate", "ffn_up"))
_UINT32 = struct.Struct("<I")
_UINT64 = struct.Struct("<Q")


@dataclass(frozen=True, kw_only=True)
class GGUFTensor:
    file: Path
    offset: int  # of its first byte in `file`
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    ggml_type: GGMLQuantizationType

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.ggml_type]
        return self.shape[-1] // block_size * block_bytes

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def num_bytes(self) -> int:
        return self.num_rows * self.row_bytes

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Return the stored bytes of those rows, uint8 [stop − start, row_bytes]."""
        offset = self.offset + start * self.row_bytes
        num_rows = stop - start
        return np.fromfile(self.file, np.uint8, num_rows * self.row_bytes, offset=offset).reshape(num_rows, -1)


@dataclass(frozen=True, kw_only=True)
class GGUFFile:
    metadata: ConfigReader
    tensors: dict[str, GGUFTensor]

    def is_served_in_int4(self, name: str) -> bool:
        """Whether the matrix `name`, and each one that it is concatenated with, has one of `INT4_TYPES`."""
        layer, _, module = name.removesuffix(".weight").rpartition(".")
        modules = next((group for group in _CONCATENATED_MODULES if module in group), ())
        tensors = [self.tensors.get(other) for other in (name, *(f"{layer}.{each}.weight" for each in modules))]
        return all(tensor.ggml_type in INT4_TYPES and len(tensor.shape) == 2 for tensor in tensors if tensor)


def read_gguf(path: Path) -> GGUFFile:
    """Return the metadata of `path`, and the tensors of all its splits. Raises `UserError` that names a bad file."""
    splits = [_read_split(file) for file in list_gguf_splits(path)]
    metadata = splits[0].metadata
    if (num_splits := metadata.values.get("split.count") or 1) != len(splits):
        raise UserError(f"{path} is one of {num_splits} splits, which must be named like NAME-00001-of-00002.gguf")
    return GGUFFile(
        metadata=metadata, tensors={name: tensor for split in splits for name, tensor in split.tensors.items()}
    )


def _read_split(file: Path) -> GGUFFile:
    try:
        with file.open("rb") as opened:
            if opened.read(len(MAGIC)) != MAGIC:
                raise UserError("it is not a GGUF file, since it doesn't start with the bytes GGUF")
            file_bytes = file.stat().st_size
            with mmap.mmap(opened.fileno(), min(file_bytes, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as buffer:
                split = _HeaderParser(buffer, file).parse_header()
        required_bytes = max((tensor.offset + tensor.num_bytes for tensor in split.tensors.values()), default=0)
        if required_bytes > file_bytes:
            raise UserError(f"it is truncated: its tensors need {required_bytes:,} bytes, and it has {file_bytes:,}")
    except OSError as error:
        raise UserError(f"can't read {file}: {error.strerror}") from None
    except UserError as error:
        raise UserError(f"can't read {file}: {error}") from None
    return split


class _HeaderParser:
    def __init__(self, buffer: mmap.mmap, file: Path) -> None:
        self._buffer = buffer
        self._file = file
        self._position = len(MAGIC)

    def parse_header(self) -> GGUFFile:
        if (version := self._read_integer(_UINT32)) not in VERSIONS:
            raise UserError(f"GGUF version {version} is not supported; the little-endian versions 2 and 3 are")
        num_tensors = self._read_count()
        num_values = self._read_count()
        metadata = ConfigReader(
            {self._read_string(): self._read_value(self._read_integer(_UINT32)) for _ in range(num_values)}
        )
        entries = [self._read_tensor_entry() for _ in range(num_tensors)]
        data_offset = self._position + -self._position % metadata.get_int("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        tensors = {
            name: GGUFTensor(file=self._file, offset=data_offset + offset, shape=shape, ggml_type=ggml_type)
            for name, shape, ggml_type, offset in entries
        }
        return GGUFFile(metadata=metadata, tensors=tensors)

    def _read_tensor_entry(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        name = self._read_string()
        if not 1 <= (num_dimensions := self._read_integer(_UINT32)) <= MAX_DIMENSIONS:
            raise UserError(f"the tensor {name!r} has {num_dimensions} dimensions")
        shape = tuple(reversed([self._read_integer(_UINT64) for _ in range(num_dimensions)]))
        if (type_id := self._read_integer(_UINT32)) not in GGML_QUANT_SIZES:
            raise UserError(f"the tensor {name!r} has the unknown ggml type {type_id}")
        ggml_type = GGMLQuantizationType(type_id)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[ggml_type][0]:
            raise UserError(f"the tensor {name!r} has the shape {shape}, which is invalid for {ggml_type.name}")
        return name, shape, ggml_type, self._read_integer(_UINT64)

    def _read_value(self, value_type: int) -> Any:
        if value_type != GGUFValueType.ARRAY:
            return self._read_elements(value_type, 1)[0]
        element_type = self._read_integer(_UINT32)
        return self._read_elements(element_type, self._read_count())

    def _read_elements(self, value_type: int, count: int) -> list[Any]:
        if value_type == GGUFValueType.STRING:
            return [self._read_string() for _ in range(count)]
        if value_type not in GGUFReader.gguf_scalar_to_np:
            raise UserError(f"its metadata has the unsupported value type {value_type} at byte {self._position:,}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(value_type)])
        return np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype).tolist()

    def _read_string(self) -> str:
        return self._read_bytes(self._read_integer(_UINT64)).decode(errors="replace")

    def _read_count(self) -> int:
        """Return a number of elements, each of which takes at least one byte."""
        count = self._read_integer(_UINT64)
        self._check_remaining_bytes(count)
        return count

    def _read_integer(self, layout: struct.Struct) -> int:
        return layout.unpack(self._read_bytes(layout.size))[0]

    def _read_bytes(self, num_bytes: int) -> bytes:
        self._check_remaining_bytes(num_bytes)
        self._position += num_bytes
        return self._buffer[self._position - num_bytes : self._position]

    def _check_remaining_bytes(self, num_bytes: int) -> None:
        if self._position + num_bytes > len(self._buffer):
            raise UserError(f"it is truncated or corrupt: its header continues past byte {len(self._buffer):,}")
