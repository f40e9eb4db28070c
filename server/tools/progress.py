"""Shows the progress of a run on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from server.tools.reporting.tables import create_console

LOG_INTERVAL_SECONDS = 10.0  # between lines, where standard error is not a terminal


@contextmanager
def create_progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yield a function that counts one of the `total` items as done."""
    console = create_console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=2) as progress:
        task_id = progress.add_task(title, total=total)
        last_log_time = time.monotonic()

        def advance() -> None:
            nonlocal last_log_time
            progress.advance(task_id)
            if not console.is_terminal and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                console.print(f"{title} {progress.tasks[0].completed:.0f}/{total}")

        yield advance
