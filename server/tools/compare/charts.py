"""The report's charts. Each `plot_*` function draws all strategies on the given axes."""

import itertools
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from server.tools.compare.recommendation import MAX_KL, Row, get_as_trained_row
from server.tools.reporting import plots

Report = dict[str, Any]

MARKERS = "oosvPD^X*hp"  # the shapes distinguish strategies whose points coincide
MAX_LABEL_WIDTH = 16  # a wider tick label would push the title out of the figure
UNUSABLE_LABEL = "needs other weights"


def get_row_color(row: Row) -> str:
    return plots.get_strategy_color(row["name"]) if row["usable"] else plots.MUTED


def _format_label(row: Row) -> str:
    return textwrap.fill(row["label"], MAX_LABEL_WIDTH, max_lines=3, placeholder="…")


def _iter_styled_rows(report: Report) -> Iterator[tuple[Row, dict[str, Any]]]:
    for row, marker in zip(report["strategies"], itertools.cycle(MARKERS)):
        style = {"color": get_row_color(row), "marker": marker, "label": _format_label(row), "linestyle": "-"}
        if not row["usable"]:
            style |= {"label": f"{style['label']} ({UNUSABLE_LABEL})", "linestyle": ":", "markerfacecolor": "none"}
        yield row, style


def plot_memory(axes: Axes, report: Report) -> None:
    for row, style in _iter_styled_rows(report):
        curve = zip(*row["formula_curve"], strict=True)
        axes.plot(*curve, color=style["color"], linestyle=style.pop("linestyle"), linewidth=1.3, alpha=0.6)
        lengths = [point["tokens"] for point in row["memory"]]
        axes.plot(lengths, [point["measured_bytes"] for point in row["memory"]], linestyle="", clip_on=False, **style)
    axes.set(title="Bytes of one sequence", xlabel="Tokens (points are measured, lines are the formulas)")
    axes.set_xlim(left=0)
    axes.locator_params("x", nbins=5)
    plots.set_tick_format(axes.xaxis)
    plots.set_bytes_y_axis(axes, logarithmic=False)


def plot_capacity(axes: Axes, report: Report) -> None:
    _plot_bars(axes, report, lambda row: row["memory"][-1]["sequences_that_fit"], "{:,}".format)
    axes.locator_params("x", integer=True)
    length = report["strategies"][0]["memory"][-1]["length"]
    budget = plots.format_short_size(report["budget_bytes"])
    axes.set(title=f"Sequences of {length:,} tokens that fit in {budget}", xlabel="Sequences (higher is better)")


def plot_retrieval(axes: Axes, report: Report) -> None:
    total = get_as_trained_row(report["strategies"])["retrieval"]["total"]
    _plot_bars(axes, report, lambda row: row["retrieval"]["retrieved"], lambda count: f"{count} of {total}")
    axes.set_xlim(0, 1.2 * total)
    axes.set_xticks([0, total])
    axes.set(title="Passkeys retrieved", xlabel="Passkeys (higher is better)")


def plot_kl_divergence(axes: Axes, report: Report) -> None:
    _plot_bars(axes, report, lambda row: row["quality"]["kl"], "{:.1e}".format)
    axes.set_xlim(0, max(MAX_KL, axes.get_xlim()[1]))
    axes.locator_params("x", nbins=5)
    num_tokens = report["quality"]["tokens"]
    axes.set(title="KL from the model as trained", xlabel=f"Nats per token, on {num_tokens:,} tokens (lower is better)")


def _plot_bars(
    axes: Axes, report: Report, get_value: Callable[[Row], float], format_value: Callable[[float], str]
) -> None:
    """A strategy that the weights can't use gets no bar, so that it never looks like the best choice."""
    rows = report["strategies"]
    values = [get_value(row) if row["usable"] else 0 for row in rows]
    bars = axes.barh(
        range(len(rows)),
        values,
        tick_label=list(map(_format_label, rows)),
        color=list(map(get_row_color, rows)),
        height=0.6,
    )
    labels = [format_value(value) if row["usable"] else UNUSABLE_LABEL for row, value in zip(rows, values, strict=True)]
    axes.bar_label(bars, labels, padding=5)
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.grid(visible=False)


def plot_throughput(axes: Axes, report: Report) -> None:
    _plot_load(axes, report, "Throughput", "Output tokens/s", lambda run: run["output_tokens_per_second"])


def plot_ttft(axes: Axes, report: Report) -> None:
    _plot_load(axes, report, "Time to first token (TTFT)", "Seconds, p90", lambda run: run["first_token"]["p90"])


def plot_tpot(axes: Axes, report: Report) -> None:
    _plot_load(axes, report, "Time per output token (TPOT)", "ms, p50", lambda run: 1000 * run["between_tokens"]["p50"])


def plot_end_to_end_latency(axes: Axes, report: Report) -> None:
    _plot_load(axes, report, "End-to-end latency", "Seconds, p50", lambda run: run["end_to_end"]["p50"])


def _plot_load(axes: Axes, report: Report, title: str, unit: str, get_value: Callable[[dict[str, Any]], float]) -> None:
    """Plot `get_value` of each load test run against its number of clients."""
    concurrencies = [run["scenario"]["clients"] for run in report["strategies"][0]["load"]]
    for row, style in _iter_styled_rows(report):
        axes.plot(concurrencies, [get_value(run) for run in row["load"]], **style)
    plots.set_log2_x_axis(axes, concurrencies, "Clients")
    plots.set_tick_format(axes.yaxis)
    axes.set(title=title, ylabel=unit, ylim=(0, 1.05 * axes.get_ylim()[1]))


def create_chart_figure(plot: Callable[[Axes, Report], None], report: Report) -> Figure:
    figure, (axes,) = plots.create_panels()
    plot(axes, report)
    if axes.lines:
        plots.add_legend(figure, axes)
    return figure


def list_quality_plots(report: Report) -> list[Callable[[Axes, Report], None]]:
    """Return the plots of those quality measures that the report has."""
    as_trained = get_as_trained_row(report["strategies"])
    plots_by_key = {"retrieval": plot_retrieval, "quality": plot_kl_divergence}
    return [plot for key, plot in plots_by_key.items() if as_trained[key]]


def create_overview_figure(report: Report) -> Figure:
    panel_plots = [plot_memory, plot_capacity, *list_quality_plots(report)]
    num_rows = 2 if len(panel_plots) == 4 else 1
    title = f"{report['model']}, measured by stateserve compare"
    figure, panels = plots.create_panels(len(panel_plots) // num_rows, num_rows, title)
    for axes, plot in zip(panels, panel_plots, strict=True):
        plot(axes, report)
    plots.add_legend(figure, panels[0], num_columns=len(report["strategies"]))
    return figure
