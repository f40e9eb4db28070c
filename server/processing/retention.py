"""Parses the request field `prompt_cache_retention`."""

import re

MAX_RETENTION_DAYS = 7

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_TERM = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhd]) ?")
_DURATION = re.compile(f"(?:{_TERM.pattern}){{1,{len(_UNIT_SECONDS)}}}")
_DEFAULT_POLICY_NAMES = ("in-memory", "in_memory")  # OpenAI has used both spellings


def parse_retention_seconds(text: str) -> float:
    """Return the seconds of a duration such as "5m" or "1h30m", and 0 for the default policy. Raises `ValueError`."""
    text = text.strip().lower()
    if text in _DEFAULT_POLICY_NAMES:
        return 0.0
    if not _DURATION.fullmatch(text):
        raise ValueError("expected 'in-memory', or a duration with the unit s, m, h or d, such as '5m' or '24h'")
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _TERM.findall(text))
    if seconds > MAX_RETENTION_DAYS * _UNIT_SECONDS["d"]:
        raise ValueError(f"{text!r} is longer than the limit of {MAX_RETENTION_DAYS} days")
    return seconds
