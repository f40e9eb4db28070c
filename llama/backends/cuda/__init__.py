"""The back end for NVIDIA GPUs: Triton kernels and cuBLAS calls, captured in CUDA graphs."""
