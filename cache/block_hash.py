"""Block hashes for the prefix cache. Each covers the salt and every token up to the end of its block."""

from array import array
from bisect import bisect_left
from hashlib import sha256


class BlockHashChain:
    def __init__(self, salt: bytes, block_size: int) -> None:
        self.hashes: list[bytes] = []
        self._root_hash = sha256(b"salt" + salt).digest()
        self._block_size = block_size

    def extend(self, token_ids: list[int], num_tokens: int) -> None:
        """Hash the full blocks among the first `num_tokens` of `token_ids` that have no hash yet."""
        block_size = self._block_size
        block_hash = self.hashes[-1] if self.hashes else self._root_hash
        for start in range(len(self.hashes) * block_size, num_tokens - block_size + 1, block_size):
            block_hash = sha256(block_hash + array("i", token_ids[start : start + block_size]).tobytes()).digest()
            self.hashes.append(block_hash)

    def count_common_blocks(self, other: "BlockHashChain") -> int:
        # After their first difference, two chains differ in every block, so a binary search finds it.
        indices = range(min(len(self.hashes), len(other.hashes)))
        return bisect_left(indices, True, key=lambda index: self.hashes[index] != other.hashes[index])
