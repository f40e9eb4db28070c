"""The public Python API of stateserve, and the classes that cache strategy plug-ins build on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stateserve import _shadowing  # noqa: F401 (it must run before any other package of ours is imported)

# isort: split
from cache.common.errors import UserError
from cache.strategies import BlockRange, CacheComponent, CacheStrategy, PagedKV, RecurrentState, SlidingWindow

if TYPE_CHECKING:
    from server.llm import LLM
    from server.processing.generate_output import GenerateOutput
    from server.processing.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "BlockRange",
    "CacheComponent",
    "CacheStrategy",
    "GenerateOutput",
    "PagedKV",
    "RecurrentState",
    "SamplingParams",
    "SlidingWindow",
    "UserError",
]

#: These are imported on first use, because plug-ins import this package in processes that must not load torch.
_LAZY_MODULES = {
    "LLM": "server.llm",
    "GenerateOutput": "server.processing.generate_output",
    "SamplingParams": "server.processing.sampling_params",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
