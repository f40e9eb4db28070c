"""Back ends run a model's operations: reference (plain torch), cpu (Numba) and cuda (Triton)."""
