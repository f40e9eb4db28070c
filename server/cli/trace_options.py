"""The options that `loadtest` and `simulate` share: a trace's scaling, and the latency targets."""

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from cache.common.errors import UserError
from server.tools.slo import LatencySLO

if TYPE_CHECKING:
    from server.tools.traces.trace import Trace

logger = logging.getLogger(__name__)

TRACE_HELP = "A request trace: Mooncake's, Azure's, BurstGPT's, or your own JSON Lines or CSV."

TimeScale = Annotated[
    float, Option(help="Multiplies the arrival times: 2 halves the rate.", metavar="X", rich_help_panel="Trace")
]
LengthScale = Annotated[
    float, Option(help="Multiplies all lengths, shared prefixes included.", metavar="X", rich_help_panel="Trace")
]
TimeUnit = Annotated[
    Literal["auto", "s", "ms"],
    Option(help="The timestamps' unit. auto is ms with Mooncake's field names, or else s.", rich_help_panel="Trace"),
]
FirstTokenTarget = Annotated[
    float, Option(help="The target for the time to first token (TTFT), in seconds.", min=0, rich_help_panel="Results")
]
BetweenTokensTarget = Annotated[
    float, Option(help="The target for the time per output token (TPOT), in seconds.", min=0, rich_help_panel="Results")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.", rich_help_panel="Results")]


def load_trace(
    path: Path, max_requests: int | None, time_unit: Literal["auto", "s", "ms"], time_scale: float, length_scale: float
) -> "Trace":
    """Read and scale a trace, and log its size, which shows a wrong unit at once."""
    from server.tools.traces.reader import read_trace

    trace = read_trace(path, max_requests, time_unit).scale_time(time_scale).scale_lengths(length_scale)
    logger.info("%s", trace.describe())
    return trace


def create_slo(first_token_target: float, between_tokens_target: float) -> LatencySLO:
    if not (math.isfinite(first_token_target) and math.isfinite(between_tokens_target)):
        raise UserError("--first-token-target and --between-tokens-target must be finite numbers of seconds")
    return LatencySLO(first_token=first_token_target, between_tokens=between_tokens_target)
