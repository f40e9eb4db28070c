"""The tiers below the block pool: pinned host memory and disk."""
