"""Compiles a kernel for the types of its arguments, or loads it from the kernel cache."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba.core.ccallback import CFunc

from llama.backends.cpu.codegen.kernel_cache import KernelCache
from llama.backends.cpu.codegen.pointers import JIT_OPTIONS

_compiled: dict[Any, Any] = {}

# llvmlite 0.50 lists its base classes in the wrong order, so it never frees a pass manager: 50 MB after a first start.
binding.ModulePassManager._dispose = binding.FunctionPassManager._dispose = binding.NewPassManager._dispose


def compile_kernel(function: Callable[..., Any], signature: Any) -> Any:
    if (function, signature) not in _compiled:
        # `numba.cfunc` takes the same steps, but has no parameter for the cache.
        kernel: Any = CFunc(function, (signature.args, signature.return_type), locals={}, options=dict(JIT_OPTIONS))
        kernel._cache = KernelCache(function)
        kernel.compile()
        _compiled[function, signature] = kernel
    return _compiled[function, signature]
