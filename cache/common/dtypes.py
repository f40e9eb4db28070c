"""The sizes of the element types that weights and cached state can have."""

from typing import NamedTuple


class KVBits(NamedTuple):
    key: int
    value: int


ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int16": 2, "int8": 1}
#: The KV dtypes that pack two elements into a byte, and the bits of their elements.
PACKED_KV_BITS = {"int4": KVBits(key=4, value=4), "k8v4": KVBits(key=8, value=4)}
PACKED_HEAD_DIM_MULTIPLE = 8  # so that a packed vector is whole 32-bit words
#: In these KV dtypes, each key and each value has a float32 scale.
SCALED_KV_DTYPES = ("int8", *PACKED_KV_BITS)
SCALE_BYTES = 4


def get_kv_element_bytes(dtype: str) -> float:
    """Return the mean size of an element of a key and one of a value."""
    return sum(PACKED_KV_BITS[dtype]) / 16 if dtype in PACKED_KV_BITS else ELEMENT_BYTES[dtype]
