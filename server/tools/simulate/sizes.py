"""Formats the sizes in a simulation's output, in the kind of unit in which its budgets were given."""

from collections.abc import Iterable

from server.tools.reporting.plots import format_short_size

_DECIMAL_UNITS = ((10**12, "TB"), (10**9, "GB"), (10**6, "MB"), (10**3, "kB"))


class SizeFormat:
    def __init__(self, budgets: Iterable[int | None]) -> None:
        sizes = list(filter(None, budgets))
        self._is_decimal = bool(sizes) and all(size % 10**6 == 0 for size in sizes)

    def format_size(self, num_bytes: int | None) -> str:
        """None is an unlimited budget."""
        if num_bytes is None:
            return "unlimited"
        for unit_bytes, unit in _DECIMAL_UNITS:
            if self._is_decimal and num_bytes >= unit_bytes:
                return f"{num_bytes / unit_bytes:,.1f}".removesuffix(".0") + f" {unit}"
        return format_short_size(num_bytes)
