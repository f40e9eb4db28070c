"""Parses option values that have their own syntax: sizes, token counts, comma-separated lists and KEY=VALUE pairs."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar

import typer

from cache.common.errors import UserError
from cache.common.units import parse_size

Number = TypeVar("Number", int, float)

MAX_LIST_LENGTH = 32

_TOKEN_COUNT = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([km]?)", re.IGNORECASE | re.ASCII)
_TOKEN_MULTIPLIERS = {"": 1, "k": 1024, "m": 1024**2}  # as in context lengths, where 128k is 131,072
_LAYER_SELECTION = re.compile(r"\d{1,9}( *, *\d{1,9})*,?", re.ASCII)
_FRACTION_WITHOUT_UNIT = re.compile(r"\d*\.\d+\s*b?", re.IGNORECASE)


def parse_size_option(text: str) -> int:
    if _FRACTION_WITHOUT_UNIT.fullmatch(text.strip()):
        raise typer.BadParameter(f"{text!r} needs a unit, as in 0.5GiB: a size is not a fraction of the memory")
    try:
        return parse_size(text)
    except UserError as error:
        raise typer.BadParameter(str(error)) from None


def parse_token_count(text: str) -> int:
    """Parse a count such as 8192, 8k or 1M. Like `int`, it raises `ValueError` for any other `text`."""
    if match := _TOKEN_COUNT.fullmatch(text.strip()):
        count = Fraction(match[1]) * _TOKEN_MULTIPLIERS[match[2].lower()]
        if count.denominator == 1:
            return int(count)
    raise ValueError(f"{text!r} is not a whole number of tokens, like 8192 or 8k")


def create_token_count_parser(minimum: int = 0) -> Callable[[str | int], int]:
    """Return the `parser` of a Typer option that takes one token count. Typer passes it the default value too."""

    def parse_option(value: str | int) -> int:
        try:
            count = parse_token_count(str(value))
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
        if count < minimum:
            raise typer.BadParameter(f"it must be at least {minimum}, not {value}")
        return count

    return parse_option


def parse_token_counts(flag: str, text: str, minimum: int, maximum: int) -> list[int]:
    """Like `parse_number_list`, for counts such as 8192 or 8k."""
    return _parse_list(flag, text, parse_token_count, "token counts (like 8192 or 8k)", minimum, maximum)


def parse_number_list(
    flag: str, text: str, number_type: Callable[[str], Number], minimum: Number, maximum: Number
) -> list[Number]:
    """Return the distinct comma-separated numbers in `text`, in order. Errors name `flag`."""
    return _parse_list(flag, text, number_type, "integers" if number_type is int else "numbers", minimum, maximum)


def _parse_list(
    flag: str, text: str, parse_number: Callable[[str], Number], description: str, minimum: Number, maximum: Number
) -> list[Number]:
    error = UserError(
        f"{flag} takes up to {MAX_LIST_LENGTH} {description} from {minimum} to {maximum}, "
        f"with commas between them and none inside, not {text!r}"
    )
    parts = [part.strip() for part in text.split(",")]
    try:
        values = list(dict.fromkeys(map(parse_number, parts)))
    except ValueError:
        raise error from None
    has_thousands_separator = any(part[0] == "0" and part[1:2].isdigit() for part in parts)  # 1,024 is not 1 and 24
    is_in_range = all(minimum <= value <= maximum for value in values)
    if has_thousands_separator or len(values) > MAX_LIST_LENGTH or not is_in_range:
        raise error
    return values


def parse_layer_selection(text: str | None) -> int | tuple[int, ...] | None:
    """Parse `--full-attention-layers`: a count, or indices with commas. A trailing comma makes one number an index."""
    if text is None:
        return None
    if not _LAYER_SELECTION.fullmatch(text.strip()):
        raise UserError(f"--full-attention-layers takes a count, or layer indices such as 3,9,20, not {text!r}")
    if "," not in text:
        return int(text)
    return tuple(map(int, text.strip().removesuffix(",").split(",")))


def parse_cache_options(pairs: Sequence[str] | None) -> dict[str, str]:
    """Return the keys and values of `--cache-option`. The strategy's registry entry converts and validates them."""
    options: dict[str, str] = {}
    for pair in pairs or ():
        key, separator, value = pair.partition("=")
        if not (separator and key.isidentifier()):
            raise UserError(f"--cache-option takes KEY=VALUE, such as chunk_size=64, not {pair!r}")
        if key in options:
            raise UserError(f"--cache-option sets {key} twice, to {options[key]!r} and {value!r}")
        options[key] = value
    return options
