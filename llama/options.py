"""The options that decide how a model is loaded and how its state is cached. Each field is named after its flag."""

from dataclasses import dataclass, field
from typing import Literal

KVDtype = Literal["auto", "float16", "bfloat16", "float32", "int8", "k8v4", "int4"]
StateDtype = Literal["float32", "bfloat16"]
SSMName = Literal["mamba", "s4"]
WeightsName = Literal["auto", "int8", "int4"]
DeviceName = Literal["auto", "cpu", "cuda"]
BackendName = Literal["auto", "reference"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEGATED_FIELDS = ("prefix_cache", "drafts")  # their flags are --no-NAME


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str = DEFAULT_MODEL
    revision: str | None = None  # of a hub repository: a branch, a tag or a commit
    cache: str = "auto"  # or the name of a registered strategy
    cache_options: dict[str, str] = field(default_factory=dict, hash=False)  # each is a --cache-option KEY=VALUE
    cache_budget: int | None = None
    host_cache_budget: int | None = None
    disk_cache: str | None = None  # a directory
    disk_cache_budget: int | None = None
    block_size: int = 16
    max_context: int | None = None
    prefix_cache: bool = True
    drafts: bool = True
    kv_dtype: KVDtype = "auto"
    state_dtype: StateDtype = "float32"
    window: int = 1024
    sinks: int = 4
    #: Under the window strategy: the indices of the layers that keep full attention, or their number.
    full_attention_layers: int | tuple[int, ...] | None = None
    kv_heads: int | None = None
    ssm: SSMName = "mamba"
    state_size: int = 16
    weights: WeightsName = "auto"
    random_weights: bool = False
    device: DeviceName = "auto"
    threads: int | None = None  # for the CPU back end; by default, the cores that the process may use
    host_share: float = 1.0  # the fraction of the host's memory for this replica; it has no flag
    backend: BackendName = "auto"
