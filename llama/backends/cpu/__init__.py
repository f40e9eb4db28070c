"""The CPU back end: Numba kernels, recorded once in a graph that a thread pool replays without the GIL."""
