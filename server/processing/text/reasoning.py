"""The tags around a model's reasoning, and the levels of `reasoning_effort`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, get_args

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    start: str
    end: str
    padding: str = ""  # on the inner side of each tag
    separator: str = ""  # before the content

    @property
    def closing(self) -> str:
        return self.padding + self.end + self.separator

    def format_reasoning(self, text: str) -> str:
        return self.start + self.padding + text + self.closing


THINK = ReasoningFormat(start="<think>", end="</think>", padding="\n", separator="\n\n")
REASONING_FORMATS = (
    THINK,
    ReasoningFormat(start="[THINK]", end="[/THINK]"),
    ReasoningFormat(start="<|channel>thought", end="<channel|>", padding="\n"),
)


def find_reasoning_format(strings: Collection[str]) -> ReasoningFormat | None:
    """Return the format with a tag in `strings`, which is a template's source or a set of tokens."""
    return next((each for each in REASONING_FORMATS if each.start in strings or each.end in strings), None)


def list_effort_variables(effort: ReasoningEffort) -> list[dict[str, Any]]:
    """Return alternative template variables for `effort`, best first, since a template may reject some levels."""
    is_enabled = effort != "none"
    switches = {"enable_thinking": is_enabled, "thinking": is_enabled}
    names = ["none", "off"]
    if is_enabled:
        levels = get_args(ReasoningEffort)[:0:-1]  # of two that are equally near, the higher comes first
        names = sorted(levels, key=lambda level: abs(levels.index(level) - levels.index(effort)))
    return [*(switches | {"reasoning_effort": name} for name in names), switches]
