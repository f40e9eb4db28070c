"""Formats numbers and tables for a terminal."""

import io
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

MISSING = "–"
UNLIMITED_WIDTH = 1000


def create_console(stderr: bool = False) -> Console:
    """Return a console that prints model names and error messages as plain text, never as markup."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an encoding that lacks Δ must not lose the result
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], note: str = "") -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(header):
        table.add_column(heading, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row)
    console = create_console()
    console.width = UNLIMITED_WIDTH  # Rich would truncate digits to fit a narrow terminal
    console.print(f"\n{title}", style="bold")
    console.print(table)
    if note:
        console.print(note, style="dim")


def format_number(value: float | None, scale: float = 1) -> str:
    """Format `value` times `scale` with about three significant digits and no exponent."""
    if value is None:
        return MISSING
    value *= scale
    if value >= 99.95:
        return f"{value:,.0f}"
    if value >= 9.995:
        return f"{value:,.1f}"
    return f"{value:,.2f}"


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 token" or "1,024 tokens"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
