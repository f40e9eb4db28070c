"""The host side of each operation: it owns the prepared weights, chooses tile sizes, and launches the kernels."""
