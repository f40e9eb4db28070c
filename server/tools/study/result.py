"""The result of a study: a table, a note and a figure."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from server.tools.reporting.files import write_json
from server.tools.reporting.plots import save_png
from server.tools.reporting.tables import MISSING, create_console, print_table


class Column(NamedTuple):
    heading: str
    format_value: Callable[[Any], str]


@dataclass(frozen=True, kw_only=True)
class StudyResult:
    title: str
    rows: list[dict[str, Any]]  # their keys are those of the JSON file
    columns: dict[str, Column]  # for the keys that the table shows
    note: str
    figure: Figure

    def present(self, directory: Path, topic: str) -> None:
        """Print the table, and write `topic`.png and `topic`.json to `directory`."""
        cells = (
            [MISSING if row[key] is None else column.format_value(row[key]) for key, column in self.columns.items()]
            for row in self.rows
        )
        print_table(self.title, [column.heading for column in self.columns.values()], cells, self.note)
        png_path = directory / f"{topic}.png"
        json_path = directory / f"{topic}.json"
        save_png(self.figure, png_path)
        write_json(json_path, {"title": self.title, "note": self.note, "rows": self.rows})
        create_console().print(f"\nWrote {png_path} and {json_path}")
