"""The layout of a kernel's per-thread scratch buffer."""

from cache.common.math import ceil_div
from llama.backends.cpu.codegen.pointers import get_element_bytes

ALIGNMENT_BYTES = 64  # a cache line, and a vector


class ScratchLayout:
    """Assigns consecutive regions of a scratch buffer, so that one definition gives their offsets and its size."""

    def __init__(self) -> None:
        self.num_floats = 0

    def reserve(self, count: int, element: str = "float32") -> int:
        """Add an aligned region of `count` elements, and return its offset in float32 words."""
        offset = self.num_floats
        self.num_floats += ceil_div(count * get_element_bytes(element), ALIGNMENT_BYTES) * ALIGNMENT_BYTES // 4
        return offset
