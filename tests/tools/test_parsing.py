"""The syntax of sizes and token counts on the command line."""

import pytest
import typer

from cache.common.errors import UserError
from server.cli.parsing import create_token_count_parser, parse_size_option, parse_token_counts


@pytest.mark.parametrize(
    ("text", "expected"),
    [("8k,32k", [8192, 32768]), ("128K, 1M", [131072, 1048576]), ("1.5k,1536,7", [1536, 7]), ("2048", [2048])],
)
def test_token_counts_take_binary_suffixes(text, expected):
    assert parse_token_counts("--tokens", text, 1, 2**20) == expected


@pytest.mark.parametrize("text", ["", "k", "8k,", "8kb", "0.1k", "1.5", "-8k", "1,024", "0", "2M", "1e3", "9" * 5000])
def test_invalid_token_counts_are_rejected(text):
    with pytest.raises(UserError, match="--tokens takes up to 32 token counts"):
        parse_token_counts("--tokens", text, 1, 2**20)


def test_single_token_count_is_checked_against_its_minimum():
    parse_option = create_token_count_parser(minimum=2)
    assert (parse_option("4k"), parse_option(256)) == (4096, 256)
    with pytest.raises(typer.BadParameter, match="at least 2"):
        parse_option("1")


@pytest.mark.parametrize("text", ["0.5", ".9", "1.0", " 1.5 B"])
def test_fractional_size_needs_a_unit(text):
    with pytest.raises(typer.BadParameter, match="needs a unit"):
        parse_size_option(text)
