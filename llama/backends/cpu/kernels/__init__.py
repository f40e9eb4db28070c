"""The CPU kernels. `KernelGraph.add_kernel` describes their calling convention."""
