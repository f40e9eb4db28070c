"""Per-sequence state: cache strategies, their formulas, and the block pool that holds them. It imports no torch."""
