"""The disk cache of compiled kernels. It only saves time: no state of the disk stops the server.

Numba's own cache has no checksum, reads only writable directories, raises on write errors, and has an index that
concurrent processes can corrupt. Here a kernel is one file: a SHA-256 digest, then the pickled compile result.
"""

import logging
import pickle
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from llama.backends.cpu.codegen.cpu_features import HOST
from llama.file_cache import read_cache_file, write_cache_file

logger = logging.getLogger(__name__)


@cache
def _hash_build_inputs() -> str:
    """Hash the sources that any kernel may include, the compiler's version and the instruction set."""
    backends = Path(__file__).parents[2]
    sources = [backends / "batch.py", backends / "op_specs.py", *sorted((backends / "cpu").rglob("*.py"))]
    key = sha256(b"".join(file.read_bytes() for file in sources))
    key.update(f"{sys.implementation.cache_tag} {numba.__version__} {llvmlite.__version__}".encode())
    key.update(f"{sorted(HOST.features)}".encode())
    return key.hexdigest()[:16]


class KernelCache:
    """The cache of one function, with the two methods that Numba's `CFunc.compile` calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._kernel_name = function.__name__.strip("_")

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached compile result, or None if its file is missing, unreadable or corrupt."""
        context.refresh()
        if payload := read_cache_file(self._get_path(signature, context.codegen())):
            return CompileResult._rebuild(context, *pickle.loads(payload))
        logger.info("Compiling the %s kernel for this CPU (first start only)", self._kernel_name)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # their addresses are valid only in this process
            return
        payload = dumps(result._reduce())
        try:
            write_cache_file(self._get_path(signature, result.codegen), payload)
        except (OSError, RuntimeError) as error:
            logger.warning(
                "The %s kernel was not cached, so the next start compiles it again: %s "
                "(XDG_CACHE_HOME sets the cache directory)",
                self._kernel_name,
                error,
            )

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        """Return the path within the cache directory."""
        key = sha256(Path(self._function.__code__.co_filename).read_bytes())
        key.update(f"{self._function.__module__} {signature} {codegen.magic_tuple()}".encode())
        return Path("kernels", _hash_build_inputs(), f"{self._function.__name__}-{key.hexdigest()[:16]}.kernel")
