"""Chooses the cache variants under which a model is compared, and a budget that suits all of them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from cache.capacity import compute_formula_bytes
from cache.common.errors import UserError
from cache.common.math import ceil_div
from cache.common.units import format_size
from cache.strategies import CacheStrategy, PagedKV
from cache.strategies.registry import BUILTIN_STRATEGIES, get_option_fields, load_strategy_class, parse_strategy_options
from llama.cache_config import CacheConfig, build_cache_config
from llama.config import AttentionConfig, LatentAttentionConfig, ModelConfig
from llama.full_attention_layers import select_full_attention_layers
from llama.options import ModelOptions
from llama.planning.as_trained import find_as_trained
from server.tools.reporting.tables import format_count

BUDGET_GRANULARITY_BYTES = 32 << 20
QUANTIZED_KV_DETAILS = {"int8": "in 8 bits", "k8v4": "with 8-bit keys and 4-bit values", "int4": "in 4 bits"}


@dataclass(frozen=True, kw_only=True)
class CacheVariant:
    """One row of the report: a cache strategy with its options."""

    name: str  # identifies the row in report.json
    label: str
    detail: str
    options: ModelOptions
    cache_config: CacheConfig
    is_usable: bool = True  # False if the trained weights can't run with this strategy
    is_as_trained: bool = False

    def compute_peak_bytes(self, num_tokens: int) -> int:
        layout = self.cache_config.layout
        return layout.count_peak_pages(num_tokens) * layout.page_bytes

    def describe(self, max_length: int) -> dict[str, Any]:
        """Return the part of the report row that needs no measurement, with the formula up to `max_length` tokens."""
        strategies = self.cache_config.layout.strategies
        return {
            "name": self.name,
            "label": self.label,
            "detail": self.detail,
            "usable": self.is_usable,
            "as_trained": self.is_as_trained,
            "dropped_tokens": self.cache_config.count_dropped_tokens(max_length),
            "formula": " + ".join(strategy.format_formula() for strategy in strategies),
            "formula_curve": _compute_formula_curve(strategies, max_length),
        }


def _compute_formula_curve(strategies: Sequence[CacheStrategy], max_length: int) -> list[list[int]]:
    """Return the vertices [length, bytes] of the polyline through the formula's value at every length."""
    sizes = [compute_formula_bytes(strategies, length) for length in range(max_length + 1)]
    return [
        [length, sizes[length]]
        for length in range(1, max_length + 1)
        if length in (1, max_length) or sizes[length] - sizes[length - 1] != sizes[length + 1] - sizes[length]
    ]


def build_variants(config: ModelConfig, options: ModelOptions) -> list[CacheVariant]:
    """Return the built-in variants that suit the model, followed by the plug-in that `options.cache` names, if any.

    Exactly one of them is the model as trained.
    """
    if options.cache_options:  # reject invalid ones even if no variant uses that strategy
        build_cache_config(config, replace(options, kv_heads=None, random_weights=True))
    builder = _VariantBuilder(config, options)
    if config.attention:
        variants = builder.build_attention_variants(config.attention)
    elif config.latent_attention:
        variants = builder.build_latent_variants(config.latent_attention)
    else:
        variants = builder.build_ssm_variants()
    default = builder.build_default_variant()
    as_trained = find_as_trained({variant.name: variant.cache_config for variant in variants}, default.cache_config)
    if as_trained is None:
        variants.insert(0, default)
    variants = [replace(variant, is_as_trained=variant.name == (as_trained or default.name)) for variant in variants]
    if options.cache not in ("auto", *BUILTIN_STRATEGIES):
        variants.append(builder.build_plugin_variant(reserved_names=[variant.name for variant in variants]))
    return variants


class _VariantBuilder:
    def __init__(self, config: ModelConfig, options: ModelOptions) -> None:
        self._config = config
        self._options = options

    def build_default_variant(self) -> CacheVariant:
        return self._build_variant("auto", "As trained", "the checkpoint's own state")

    def build_ssm_variants(self) -> list[CacheVariant]:
        return [
            self._build_variant("ssm", "SSM", "float32 state"),
            self._build_variant("ssm16", "SSM, 16-bit", "bfloat16 state", state_dtype="bfloat16"),
        ]

    def build_attention_variants(self, attention: AttentionConfig) -> list[CacheVariant]:
        options = self._options
        num_gqa_heads = options.kv_heads or _choose_num_gqa_heads(attention)
        pooled_num_heads = None if num_gqa_heads == attention.num_kv_heads else num_gqa_heads
        mha_detail = _describe_kv_heads(attention.num_heads, attention)
        gqa_detail = _describe_kv_heads(num_gqa_heads, attention)
        return [
            self._build_variant("mha", "MHA", mha_detail, cache="mha"),
            self._build_variant("gqa", "GQA", gqa_detail, cache="gqa", kv_heads=pooled_num_heads),
            *self._build_quantized_variants(attention),
            *self._build_bounded_variants(),
        ]

    def _build_quantized_variants(self, attention: AttentionConfig) -> list[CacheVariant]:
        heads = _describe_kv_heads(attention.num_kv_heads, attention)
        variants = []
        for dtype, precision in QUANTIZED_KV_DETAILS.items():
            with suppress(UserError):  # not every head size and block size can be packed
                variants.append(self._build_variant(dtype, f"{dtype} KV", f"{heads}, {precision}", kv_dtype=dtype))
        return variants

    def build_latent_variants(self, attention: LatentAttentionConfig) -> list[CacheVariant]:
        latent_detail = f"one vector of {attention.head_dim} for each token, as trained"
        return [
            self._build_variant("mha", "MHA", "keys and values instead of the latent", cache="mha"),
            self._build_variant("latent", "Latent", latent_detail, cache="latent"),
            *self._build_bounded_variants(),
        ]

    def _build_bounded_variants(self) -> list[CacheVariant]:
        """Return the variants in which some layers' state doesn't grow with the sequence."""
        window_flags = {"window": self._options.window, "sinks": self._options.sinks}
        window_options = parse_strategy_options("window", window_flags | self._get_cache_options("window"))
        window_detail = "the last {window:,} tokens and {sinks} sinks".format(**window_options)
        ssm_detail = "its recurrent layers instead of attention"
        if self._config.ssm or not self._config.recurrent:
            mixer_kind = self._config.ssm.kind if self._config.ssm else self._options.ssm
            ssm_detail = f"{mixer_kind.capitalize()} instead of attention"
        return [
            self._build_variant("window", "Window", window_detail, cache="window"),
            *self._build_mixed_variants(window_detail),
            self._build_variant("ssm", "SSM", ssm_detail, cache="ssm"),
        ]

    def _build_mixed_variants(self, window_detail: str) -> list[CacheVariant]:
        """Return the window with `--full-attention-layers`, in 16 bits and in each packed KV dtype."""
        layers = self._options.full_attention_layers
        if layers is None:
            return []
        num_layers = len(select_full_attention_layers(self._config, layers))
        detail = f"full attention in {format_count(num_layers, 'layer')}, and elsewhere {window_detail}"
        variants = [self._build_variant("mixed", "Mixed", detail, "window", full_attention_layers=layers)]
        for dtype in ("k8v4", "int4"):
            changes = {"full_attention_layers": layers, "kv_dtype": dtype}
            with suppress(UserError):
                variants.append(self._build_variant(f"mixed-{dtype}", f"Mixed, {dtype}", detail, "window", **changes))
        return variants

    def build_plugin_variant(self, reserved_names: Sequence[str]) -> CacheVariant:
        name = self._options.cache
        strategy_class = load_strategy_class(name)
        row_name = f"plugin:{name}" if name in reserved_names else name
        variant = self._build_variant(row_name, f"Plug-in {name}", strategy_class.__name__, cache=name)
        variant.cache_config.check_visible_ranges()  # fail before the other variants are measured
        settings = {
            key: getattr(strategy, key)
            for strategy in variant.cache_config.layout.strategies
            if type(strategy) is strategy_class
            for key in get_option_fields(strategy_class)
        }
        return replace(variant, detail=", ".join([variant.detail, *(f"{key}={settings[key]}" for key in settings)]))

    def _build_variant(self, name: str, label: str, detail: str, cache: str = "auto", **changes: Any) -> CacheVariant:
        options = replace(self._options, cache=cache, cache_options=self._get_cache_options(cache), kv_heads=None)
        strategy_class = PagedKV if cache == "auto" else load_strategy_class(cache)
        is_usable = _can_run_weights(self._config, options)
        # Options that the strategy ignores are reset, to keep them out of the row's serve command.
        unused_names = {"window", "sinks", "full_attention_layers"} - set(get_option_fields(strategy_class))
        if is_usable:
            unused_names |= {"ssm", "state_size"}
        options = replace(options, **{name: getattr(ModelOptions, name) for name in unused_names})
        options = replace(options, random_weights=options.random_weights or not is_usable, **changes)
        return CacheVariant(
            name=name,
            label=label,
            detail=detail,
            options=options,
            cache_config=build_cache_config(self._config, options),
            is_usable=is_usable,
        )

    def _get_cache_options(self, strategy_name: str) -> dict[str, str]:
        """--cache-option configures only the strategy that --cache names."""
        return self._options.cache_options if strategy_name == self._options.cache else {}


def _can_run_weights(config: ModelConfig, options: ModelOptions) -> bool:
    """Return whether `serve` accepts the strategy of `options` for trained weights of this shape."""
    try:
        build_cache_config(replace(config, unsupported_reason=None), replace(options, random_weights=False))
    except UserError:
        return False  # if the cause is not the weights, it recurs with random ones
    return True


def _choose_num_gqa_heads(attention: AttentionConfig) -> int:
    """A model trained with MHA has its heads pooled to at most a quarter, at a loss that the report shows."""
    num_heads = attention.num_heads
    if attention.num_kv_heads < num_heads:
        return attention.num_kv_heads
    return max(divisor for divisor in range(1, max(1, num_heads // 4) + 1) if num_heads % divisor == 0)


def _describe_kv_heads(num_kv_heads: int, trained: AttentionConfig) -> str:
    if num_kv_heads == trained.num_kv_heads:
        origin = "as trained"
    elif num_kv_heads % trained.num_kv_heads:
        origin = f"pooled from {trained.num_kv_heads}"
    else:
        origin = f"copied from {trained.num_kv_heads}"
    return f"{format_count(num_kv_heads, 'KV head')}, {origin}"


def choose_budget(requested_bytes: int | None, variants: list[CacheVariant], num_tokens: int) -> int:
    """Return a budget in which every variant holds one sequence of `num_tokens` tokens.

    The default is the smallest such budget, rounded up to `BUDGET_GRANULARITY_BYTES`.
    """
    largest = max(variants, key=lambda variant: variant.compute_peak_bytes(num_tokens))
    required_bytes = largest.compute_peak_bytes(num_tokens)
    if requested_bytes is not None and requested_bytes < required_bytes:
        raise UserError(
            f"{largest.label} needs {required_bytes:,} bytes ({format_size(required_bytes)}) for one sequence of "
            f"{num_tokens:,} tokens; raise --cache-budget or lower --tokens"
        )
    return requested_bytes or ceil_div(required_bytes, BUDGET_GRANULARITY_BYTES) * BUDGET_GRANULARITY_BYTES
