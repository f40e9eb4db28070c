"""The parsers of routers, which the families with a mixture of experts share."""

from dataclasses import replace

from cache.common.errors import UserError
from llama.checkpoint.config_reader import ConfigReader
from llama.config import RoutingConfig

MAX_EXPERTS = 4096


def parse_routing(reader: ConfigReader, num_experts_key: str, top_k_key: str = "num_experts_per_tok") -> RoutingConfig:
    """Return a softmax router whose selected weights are normalized."""
    num_experts = reader.get_int(num_experts_key, maximum=MAX_EXPERTS)
    return RoutingConfig(num_experts=num_experts, top_k=reader.get_int(top_k_key, maximum=num_experts))


def parse_groups(reader: ConfigReader, routing: RoutingConfig) -> RoutingConfig:
    """Return `routing` limited to the best `topk_group` of `n_group` groups."""
    num_groups = reader.get_int("n_group", 1)
    if num_groups == 1:
        return routing
    group_size, remainder = divmod(routing.num_experts, num_groups)
    if remainder or group_size < routing.num_group_scores:
        raise UserError(
            f"n_group ({num_groups}) must divide the {routing.num_experts} experts into groups of at least "
            f"{routing.num_group_scores}"
        )
    top_groups = reader.get_int("topk_group", maximum=num_groups)
    if top_groups * group_size < routing.top_k:
        raise UserError(f"topk_group ({top_groups}) leaves fewer experts than num_experts_per_tok ({routing.top_k})")
    return replace(routing, num_groups=num_groups, top_groups=top_groups)


def parse_sigmoid_routing(reader: ConfigReader) -> RoutingConfig:
    """Return DeepSeek V3's router."""
    routing = replace(
        parse_routing(reader, "n_routed_experts"),
        scoring="sigmoid",
        normalizes=reader.get_bool("norm_topk_prob"),
        num_group_scores=2,
    )
    return parse_groups(reader, routing)


def check_activation(reader: ConfigReader) -> None:
    """Raise `UserError` unless `hidden_act` is SiLU, which is the default gate of `MoEConfig`."""
    reader.get_choice("hidden_act", ("silu", "swish"), "silu")
