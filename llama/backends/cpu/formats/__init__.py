"""The storage formats of the weights and of the KV cache. `registry.py` chooses the format of each matrix."""
