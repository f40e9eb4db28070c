"""Selects the layers that `--full-attention-layers` exempts from the window."""

from collections.abc import Mapping
from dataclasses import replace

from cache.common.errors import UserError
from llama.config import AttentionConfig, BlockConfig, ModelConfig

FLAG = "--full-attention-layers"


def select_full_attention_layers(
    trained: ModelConfig, selection: int | tuple[int, ...], scores: Mapping[int, float] | None = None
) -> tuple[int, ...]:
    """Return ascending layer indices. A count selects the highest `scores`, or without them evenly spaced layers."""
    if trained.latent_attention:
        raise UserError(f"{FLAG} is not implemented for latent attention")
    candidates = _list_layers(trained, only_marked=False)
    if isinstance(selection, int):
        if not 0 <= selection <= len(candidates):
            raise UserError(
                f"{FLAG} must be from 0 to {len(candidates)}, the model's layers with full attention, not {selection}"
            )
        if scores is None:
            return tuple(candidates[(2 * index + 1) * len(candidates) // (2 * selection)] for index in range(selection))
        return tuple(sorted(sorted(candidates, key=lambda index: -scores[index])[:selection]))
    for index in selection:
        if index not in candidates:
            raise UserError(
                f"{FLAG} lists layer {index}, and the layers that store KV for full attention are "
                f"{', '.join(map(str, candidates)) or 'none'}"
            )
    return tuple(sorted(set(selection)))


def mark_full_attention_layers(config: ModelConfig, layer_indices: tuple[int, ...]) -> ModelConfig:
    """Set `keeps_full_attention` in those layers, and in the layers that read their KV."""

    def mark_block(layer_index: int, block: BlockConfig) -> BlockConfig:
        if isinstance(block.body, AttentionConfig) and block.get_kv_layer(layer_index) in layer_indices:
            return replace(block, body=replace(block.body, keeps_full_attention=True))
        return block

    layers = tuple(tuple(mark_block(index, block) for block in layer) for index, layer in enumerate(config.layers))
    return replace(config, layers=layers)


def list_marked_layers(config: ModelConfig) -> list[int]:
    """Return the indices that `mark_full_attention_layers` was given."""
    return _list_layers(config, only_marked=True)


def _list_layers(config: ModelConfig, only_marked: bool) -> list[int]:
    """Return the indices of the layers that store keys and values and have no trained window."""
    return [
        index
        for index, layer in enumerate(config.layers)
        for block in layer
        if isinstance(block.body, AttentionConfig) and block.keeps_state and not block.body.window
        if block.body.keeps_full_attention or not only_marked
    ]
