"""Applies the cache options to a checkpoint's config: which mixer each layer runs, and which strategy stores it."""

from collections import Counter
from dataclasses import MISSING, dataclass, replace
from functools import cached_property
from typing import Any

from cache.common.dtypes import PACKED_HEAD_DIM_MULTIPLE, PACKED_KV_BITS, SCALED_KV_DTYPES
from cache.common.errors import UserError
from cache.common.math import ceil_div
from cache.layout import CacheLayout
from cache.strategies import (
    AttentionLayers,
    CacheStrategy,
    LatentKV,
    LatentWindow,
    PagedKV,
    RecurrentState,
    SlidingWindow,
)
from cache.strategies.registry import (
    BUILTIN_STRATEGIES,
    get_option_fields,
    load_strategy_class,
    parse_strategy_options,
)
from llama.config import (
    AttentionConfig,
    KVMixerConfig,
    LatentAttentionConfig,
    MixerConfig,
    ModelConfig,
    RecurrentConfig,
    SSMConfig,
)
from llama.full_attention_layers import mark_full_attention_layers, select_full_attention_layers
from llama.options import ModelOptions

UNBOUNDED_CONTEXT = 1_048_576
MAX_CONTEXT = 2**30  # positions are int32
BLOCK_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
MAX_STATE_SIZE = 1024
NUM_CHECKED_POSITIONS = 4096  # of a strategy's visible range, at start; later ones are checked in each step


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    """How a model stores its sequences' state under a set of options."""

    name: str  # a registered strategy's, or "hybrid"
    trained_config: ModelConfig
    model_config: ModelConfig  # as served
    strategies: dict[MixerConfig, CacheStrategy]  # one for each distinct mixer of `model_config`
    max_context: int
    notices: tuple[str, ...]  # to log at start

    @cached_property
    def layout(self) -> CacheLayout:
        return CacheLayout(list(self.strategies.values()))

    def count_dropped_tokens(self, num_tokens: int) -> int:
        """Return how many of a sequence's `num_tokens` tokens no attention layer sees any longer."""
        kv_strategies = [strategy for strategy in self.strategies.values() if isinstance(strategy, PagedKV)]
        return min((num_tokens - strategy.count_retained_tokens(num_tokens) for strategy in kv_strategies), default=0)

    def check_visible_ranges(self) -> None:
        """Raise `UserError` if a strategy's queries would read blocks that it doesn't keep."""
        for strategy in self.strategies.values():
            if isinstance(strategy, PagedKV):
                for position in range(min(self.max_context, NUM_CHECKED_POSITIONS)):
                    blocks = strategy.get_required_blocks(position, position + 1)
                    strategy.list_first_visible(blocks, position, position + 1)


def build_cache_config(trained: ModelConfig, options: ModelOptions, default_kv_dtype: str = "float16") -> CacheConfig:
    """`default_kv_dtype` is what `--kv-dtype auto` resolves to. Every back end's has the same size."""
    _check_ranges(options)
    selection = _StrategySelection(options, default_kv_dtype)
    _check_support(trained, options, selection)
    config = trained
    if options.cache == "window" and options.full_attention_layers is not None:
        config = mark_full_attention_layers(
            config, select_full_attention_layers(trained, options.full_attention_layers)
        )
    served_mixers = {mixer: selection.adapt_mixer(mixer, trained) for mixer in set(config.mixers)}
    config = _select_longrope_factors(config.replace_mixers(served_mixers), options)
    _check_packed_support(config, options)
    strategies = {
        mixer: selection.build_strategy(mixer, num_layers) for mixer, num_layers in Counter(config.mixers).items()
    }
    return CacheConfig(
        name=_get_strategy_name(config, options),
        trained_config=trained,
        model_config=config,
        strategies=strategies,
        max_context=_compute_max_context(config, options, selection),
        notices=tuple(_list_notices(trained, config, options)),
    )


def build_alternative_configs(trained: ModelConfig, options: ModelOptions) -> dict[str, CacheConfig]:
    """Return the model's shape under each built-in strategy and the selected one, even if the weights don't suit it."""
    names = _list_builtin_names(trained, options)
    if options.cache not in ("auto", *names):
        names.append(options.cache)
    options = replace(options, random_weights=True, max_context=None)
    configs = {}
    for name in names:
        alternative = replace(
            options,
            cache=name,
            cache_options=options.cache_options if name == options.cache else {},
            kv_heads=None if name == "mha" else options.kv_heads,
        )
        configs[name] = build_cache_config(trained, alternative)
    if trained.kv_mixers and trained.recurrent:
        configs["hybrid"] = build_cache_config(trained, replace(options, cache="auto", cache_options={}))
    return configs


def _list_builtin_names(trained: ModelConfig, options: ModelOptions) -> list[str]:
    """Return the built-in strategies under which the model has a shape with these options."""
    if not trained.kv_mixers:
        return ["ssm"]
    if not trained.latent_attention:
        return [name for name in BUILTIN_STRATEGIES if name != "latent"]
    if options.kv_heads or options.kv_dtype in SCALED_KV_DTYPES:  # only the expanded heads have these options
        return ["mha", "gqa", "ssm"]
    return [name for name in BUILTIN_STRATEGIES if name != "gqa"]


class _StrategySelection:
    """The strategy class that `--cache` names, with its options."""

    def __init__(self, options: ModelOptions, default_kv_dtype: str) -> None:
        self._options = options
        self._kv_dtype = default_kv_dtype if options.kv_dtype == "auto" else options.kv_dtype
        self._class: type[PagedKV] | type[RecurrentState] = PagedKV
        self._class_options: dict[str, Any] = {}
        if options.cache != "auto":
            self._class = load_strategy_class(options.cache)
            # --window and --sinks set the options of those names, unless a strategy has its own defaults.
            flags = {"window": options.window, "sinks": options.sinks}
            fields = get_option_fields(self._class)
            values = {key: value for key, value in flags.items() if key in fields and fields[key].default is MISSING}
            self._class_options = parse_strategy_options(options.cache, values | options.cache_options)
        elif options.cache_options:
            raise UserError("--cache-option needs --cache, to name the strategy that it configures")
        self.is_recurrent = issubclass(self._class, RecurrentState)
        self.is_latent = issubclass(self._class, LatentKV)
        #: The class that stores latent attention, or None if the selection needs a key and a value for each head.
        self.latent_class: type[PagedKV] | None = None
        if options.cache == "auto":
            self.latent_class = LatentKV
        elif self._class is SlidingWindow:
            self.latent_class = LatentWindow
        elif issubclass(self._class, LatentKV):
            self.latent_class = self._class

    def adapt_mixer(self, mixer: MixerConfig, trained: ModelConfig) -> MixerConfig:
        """Return the mixer as it is served. Its `window` stays set only if the selected strategy sees further back."""
        if isinstance(mixer, RecurrentConfig):
            return mixer
        if self.is_recurrent:
            return trained.recurrent or SSMConfig(
                kind=self._options.ssm,
                num_channels=trained.hidden_size,
                state_size=self._options.state_size,
                dt_rank=ceil_div(trained.hidden_size, 16),
            )
        if isinstance(mixer, LatentAttentionConfig) and not self.latent_class:
            mixer = _expand_latent_attention(mixer)
        if isinstance(mixer, AttentionConfig):
            mixer = replace(mixer, num_kv_heads=self._options.kv_heads or mixer.num_kv_heads)
            mixer = replace(mixer, num_kv_heads=self.build_kv_strategy(mixer).num_kv_heads)
        max_visible = self.build_kv_strategy(mixer).max_visible_tokens
        return replace(mixer, window=None) if mixer.window and max_visible and max_visible < mixer.window else mixer

    def build_strategy(self, mixer: MixerConfig, num_layers: int) -> CacheStrategy:
        """Return the strategy for `num_layers` layers of a mixer that `adapt_mixer` returned."""
        if isinstance(mixer, RecurrentConfig):
            shape: dict[str, Any] = {
                "num_layers": num_layers,
                "block_size": self._options.block_size,
                "dtype": self._options.state_dtype,
                "num_channels": mixer.num_channels,
                "state_size": mixer.state_size,
                "num_groups": mixer.num_groups,
                "num_conv_channels": mixer.num_conv_channels,
                "conv_state_size": max(0, mixer.conv_kernel - 1),
            }
            return self._class(**shape, **self._class_options) if self.is_recurrent else RecurrentState(**shape)
        if mixer.window:  # a layer never sees further back than it was trained to
            layers = self._describe_layers(mixer, num_layers)
            window_class = LatentWindow if isinstance(mixer, LatentAttentionConfig) else SlidingWindow
            return window_class.from_attention_layers(layers, window=mixer.window, sinks=0)
        return self.build_kv_strategy(mixer, num_layers)

    def build_kv_strategy(self, mixer: KVMixerConfig, num_layers: int = 1) -> PagedKV:
        if mixer.keeps_full_attention:
            return PagedKV.from_attention_layers(self._describe_layers(mixer, num_layers))
        strategy_class = self.latent_class if isinstance(mixer, LatentAttentionConfig) else self._class
        assert strategy_class and issubclass(strategy_class, PagedKV)
        return strategy_class.from_attention_layers(self._describe_layers(mixer, num_layers), **self._class_options)

    def _describe_layers(self, mixer: KVMixerConfig, num_layers: int) -> AttentionLayers:
        needs_float = isinstance(mixer, LatentAttentionConfig) and self._kv_dtype == "int16"
        return AttentionLayers(
            num_layers=num_layers,
            block_size=self._options.block_size,
            dtype="float16" if needs_float else self._kv_dtype,
            num_heads=mixer.num_heads,
            num_kv_heads=mixer.num_kv_heads,
            head_dim=mixer.head_dim,
        )


def _expand_latent_attention(mixer: LatentAttentionConfig) -> AttentionConfig:
    """Return the multi-head attention that stores as many bytes as the keys and values that `mixer` derives."""
    return AttentionConfig(
        num_heads=mixer.num_heads,
        num_kv_heads=mixer.num_heads,
        head_dim=2 * ceil_div(mixer.nope_dim + mixer.rope_dim + mixer.value_dim, 4),  # rotation needs an even size
        scale=mixer.scale,
        rope=mixer.rope,
        window=mixer.window,
    )


def _select_longrope_factors(config: ModelConfig, options: ModelOptions) -> ModelConfig:
    """LongRoPE has one set of frequencies up to its original context, and one for longer sequences.

    Cached keys can't change sets, so all sequences use the long one if `--max-context` needs it, and else the short.
    """
    rope = config.attention.rope if config.attention else None
    if not rope or rope.kind != "longrope":
        return config
    original_context = rope.scaling["original_max_position_embeddings"]
    if (options.max_context or 0) <= original_context:
        return replace(config, trained_context=original_context)
    rope = replace(rope, uses_long_factor=True)
    return config.replace_mixers({mixer: replace(mixer, rope=rope) for mixer in config.kv_mixers})


def _check_ranges(options: ModelOptions) -> None:
    if options.block_size not in BLOCK_SIZES:
        raise UserError(f"--block-size must be a power of two up to {BLOCK_SIZES[-1]}, not {options.block_size}")
    for flag, value, minimum, maximum in (
        ("--window", options.window, 1, MAX_CONTEXT),
        ("--sinks", options.sinks, 0, UNBOUNDED_CONTEXT),
        ("--kv-heads", options.kv_heads, 1, MAX_CONTEXT),
        ("--state-size", options.state_size, 1, MAX_STATE_SIZE),
        ("--max-context", options.max_context, 2, MAX_CONTEXT),
    ):
        if value is not None and not minimum <= value <= maximum:
            raise UserError(f"{flag} must be from {minimum} to {maximum:,}, not {value}")


def _check_support(trained: ModelConfig, options: ModelOptions, selection: _StrategySelection) -> None:
    if trained.unsupported_reason and not options.random_weights:
        raise UserError(trained.unsupported_reason)
    if not trained.kv_mixers:
        hint = "needs attention layers, and this model has none; use --cache ssm or auto"
        if options.cache != "auto" and not selection.is_recurrent:
            raise UserError(f"--cache {options.cache} {hint}")
        if options.kv_heads:
            raise UserError(f"--kv-heads {hint}")
        return
    if trained.latent_attention:
        _check_latent_support(options, selection)
    elif selection.is_latent:
        raise UserError(
            f"--cache {options.cache} needs latent attention (MLA), and this model has none; use --cache auto, mha, "
            "gqa or window"
        )
    if selection.is_recurrent and not options.random_weights:
        raise UserError(
            f"--cache {options.cache} can't run weights that were trained with attention; use --cache auto, mha, gqa "
            "or window, serve a Mamba checkpoint, or add --random-weights to measure this shape"
        )
    num_heads = trained.kv_mixers[0].num_heads
    if options.kv_heads and options.cache == "mha" and options.kv_heads != num_heads:
        raise UserError(f"--cache mha stores all {num_heads} heads; use --cache gqa with --kv-heads")
    if options.kv_heads and num_heads % options.kv_heads:
        divisors = ", ".join(str(count) for count in range(1, num_heads + 1) if num_heads % count == 0)
        raise UserError(f"--kv-heads must divide the model's {num_heads} heads: one of {divisors}")


def _check_latent_support(options: ModelOptions, selection: _StrategySelection) -> None:
    if not selection.latent_class:
        if not options.random_weights:
            raise UserError(
                f"--cache {options.cache} can't run weights that were trained with latent attention; use --cache "
                "auto, latent or window, or add --random-weights to measure this shape"
            )
    elif options.kv_heads:
        raise UserError("latent attention stores one vector for all heads; leave out --kv-heads")
    elif options.kv_dtype in SCALED_KV_DTYPES:
        raise UserError(
            f"--kv-dtype {options.kv_dtype} can't store latent attention; use auto, float16, bfloat16 or float32"
        )


def _check_packed_support(config: ModelConfig, options: ModelOptions) -> None:
    if options.kv_dtype not in PACKED_KV_BITS:
        return
    for mixer in config.kv_mixers:
        if mixer.head_dim % PACKED_HEAD_DIM_MULTIPLE:
            raise UserError(
                f"--kv-dtype {options.kv_dtype} needs a head size that is a multiple of {PACKED_HEAD_DIM_MULTIPLE}, "
                f"and this model's is {mixer.head_dim}; use int8"
            )
        if options.block_size == 1:
            raise UserError(f"--kv-dtype {options.kv_dtype} needs a --block-size of 2 or more")


def _list_notices(trained: ModelConfig, config: ModelConfig, options: ModelOptions) -> list[str]:
    notices = []
    if options.random_weights:
        notices.append("The weights are random: sizes and speeds are real, but the text is meaningless.")
    else:
        notices += dict.fromkeys(
            f"Mean-pooling {original.num_kv_heads} KV heads into {served.num_kv_heads} is lossy: "
            "the model was not trained that way, and its output will be worse."
            for original, served in zip(trained.kv_mixers, config.kv_mixers, strict=True)
            if served.num_kv_heads % original.num_kv_heads
        )
    if config.trained_context != trained.trained_context:
        notices.append(
            f"LongRoPE uses its frequencies for up to {config.trained_context} tokens. A larger --max-context, up to "
            f"{trained.trained_context}, selects its long-context frequencies for all sequences."
        )
    if options.cache not in ("auto", *BUILTIN_STRATEGIES) and (num_layers := _count_windowed_layers(config)):
        notices.append(f"{num_layers} layers keep their trained window, since --cache {options.cache} sees further.")
    return notices


def _count_windowed_layers(config: ModelConfig) -> int:
    return sum(1 for mixer in config.kv_mixers if mixer.window)


def _get_strategy_name(config: ModelConfig, options: ModelOptions) -> str:
    if options.cache != "auto":
        return options.cache
    if not config.kv_mixers:
        return "ssm"
    if config.recurrent:
        return "hybrid"
    if _count_windowed_layers(config):
        return "window"
    if config.latent_attention:
        return "latent"
    return "mha" if all(mixer.num_kv_heads == mixer.num_heads for mixer in config.kv_mixers) else "gqa"


def _compute_max_context(config: ModelConfig, options: ModelOptions, selection: _StrategySelection) -> int:
    mixers = config.kv_mixers
    trained_context = config.trained_context
    if trained_context is None or (not mixers and not config.has_learned_positions):
        return options.max_context or UNBOUNDED_CONTEXT
    # Rotary positions are relative, so only the distance to the furthest visible token must be a trained one.
    is_rotary = any(mixer.rope for mixer in mixers)
    can_slide = is_rotary and not any(mixer.keeps_full_attention for mixer in mixers)
    if can_slide and (max_visible := selection.build_kv_strategy(mixers[0]).max_visible_tokens):
        if max_visible > trained_context:
            return min(options.max_context or trained_context, trained_context)
        return options.max_context or UNBOUNDED_CONTEXT
    if options.max_context and options.max_context > trained_context and not options.random_weights:
        hint = "; --cache window generates past it" if can_slide else ""
        raise UserError(f"--max-context {options.max_context} is beyond the trained context of {trained_context}{hint}")
    return options.max_context or min(trained_context, MAX_CONTEXT)
