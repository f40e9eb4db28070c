"""Presents a comparison as a table in the terminal, and as a self-contained HTML page."""

from itertools import pairwise
from pathlib import Path

from cache.common.errors import UserError
from cache.common.units import format_size
from server.tools.compare import charts, recommendation
from server.tools.compare.charts import Report
from server.tools.compare.recommendation import Row, get_as_trained_row
from server.tools.reporting import plots
from server.tools.reporting.files import write_json, write_text
from server.tools.reporting.html import render_page
from server.tools.reporting.tables import MISSING, create_console, format_count, format_number, print_table

MEMORY_CHARTS = (charts.plot_memory, charts.plot_capacity)
LOAD_CHARTS = (charts.plot_throughput, charts.plot_ttft, charts.plot_tpot, charts.plot_end_to_end_latency)


def present_report(report: Report, directory: Path) -> None:
    """Write and print `report`. Then raise `UserError` if a measurement contradicts its formula."""
    header, summary_rows = _build_summary_table(report)
    write_json(directory / "report.json", report)
    write_text(directory / "report.html", _render_html(report, header, summary_rows))
    plots.save_png(charts.create_overview_figure(report), directory / "report.png")
    budget = plots.format_short_size(report["budget_bytes"])
    title = f"{report['model']} with {budget} of cache, on {report['machine']}"
    print_table(title, header, summary_rows, note=_describe_samples(report))
    _print_recommendation(report)
    create_console().print(f"\nWrote {directory / 'report.html'}, with report.json and report.png beside it")
    if num_mismatches := _count_mismatches(report):
        raise UserError(f"at {num_mismatches} points, the measured bytes are not the formula plus padding")


def _print_recommendation(report: Report) -> None:
    console = create_console()
    for row in report["strategies"]:
        console.print(f"\n{row['label']}: {row['verdict']}.\n  {row['command']}")
    console.print(f"\nRecommended: {_get_recommended_row(report)['label']}", style="bold")
    console.print(f"{report['recommendation']['reason']}\n  {report['recommendation']['command']}")


def _get_recommended_row(report: Report) -> Row:
    return next(row for row in report["strategies"] if row["name"] == report["recommendation"]["name"])


def _describe_samples(report: Report) -> str:
    """Return the size of each sample behind the summary table."""
    as_trained = get_as_trained_row(report["strategies"])
    sentences = [f"Speeds are of one run of {format_count(as_trained['load'][-1]['succeeded'], 'request')}."]
    if report["quality"]:
        sentences.append(f"KL(as trained ‖ strategy) and perplexity are of {report['quality']['tokens']:,} tokens.")
    if as_trained["retrieval"]:
        lengths = dict.fromkeys(f"{sample['length']:,}" for sample in as_trained["retrieval"]["samples"])
        sentences.append(f"Passkeys are in texts of {' / '.join(lengths)} tokens.")
    return " ".join(sentences)


def _count_mismatches(report: Report) -> int:
    points = (point for row in report["strategies"] for point in row["memory"])
    return sum(1 for point in points if point["measured_bytes"] != point["formula_bytes"] + point["padding_bytes"])


def _build_summary_table(report: Report) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows, for the greatest length and the greatest concurrency."""
    first_row = report["strategies"][0]
    length = first_row["memory"][-1]["length"]
    num_clients = first_row["load"][-1]["scenario"]["clients"]
    header = [
        "Strategy",
        f"Bytes at\n{length:,} tokens",
        "Sequences\nthat fit",
        f"Tokens/s,\n{format_count(num_clients, 'client')}",
        "TTFT,\np90 in ms",
        "KL (lower\nis better)",
        "Perplexity",
        "Passkeys\nretrieved",
    ]
    rows = [
        [
            row["label"] if row["usable"] else f"{row['label']} ({charts.UNUSABLE_LABEL})",
            _format_bytes_cell(row),
            f"{row['memory'][-1]['sequences_that_fit']:,}",
            format_number(row["load"][-1]["output_tokens_per_second"]),
            format_number(row["load"][-1]["first_token"]["p90"], 1000),
            *_format_quality_cells(row),
            "{retrieved} of {total}".format(**row["retrieval"]) if row["retrieval"] else MISSING,
        ]
        for row in report["strategies"]
    ]
    return header, rows


def _format_bytes_cell(row: Row) -> str:
    """If the formula is not monotonic, one measurement is not representative: add its exact length and the peak."""
    point = row["memory"][-1]
    text = format_size(point["measured_bytes"])
    if all(earlier <= later for (_, earlier), (_, later) in pairwise(row["formula_curve"])):
        return text
    if point["tokens"] != point["length"]:
        text += f" at {point['tokens']:,}"
    return f"{text} (peak {format_size(point['peak_bytes'])})"


def _format_quality_cells(row: Row) -> list[str]:
    if row["quality"]:
        return [f"{row['quality']['kl']:.1e}", f"{row['quality']['perplexity']:,.2f}"]
    return [MISSING, "random weights" if row["random_weights"] else MISSING]


def _render_html(report: Report, header: list[str], summary_rows: list[list[str]]) -> str:
    as_trained = get_as_trained_row(report["strategies"])
    return render_page(
        "server.tools.compare",
        "report.html",
        report=report,
        header=header,
        summary_rows=summary_rows,
        num_mismatches=_count_mismatches(report),
        sample_note=_describe_samples(report),
        as_trained=as_trained,
        recommended=_get_recommended_row(report),
        is_retrieval_informative=recommendation.is_retrieval_informative(as_trained),
        max_kl=recommendation.MAX_KL,
        min_retrieval_ratio=recommendation.MIN_RETRIEVAL_RATIO,
        get_row_color=charts.get_row_color,
        quality_charts=[charts.create_chart_figure(plot, report) for plot in charts.list_quality_plots(report)],
        memory_charts=[charts.create_chart_figure(plot, report) for plot in MEMORY_CHARTS],
        load_charts=[charts.create_chart_figure(plot, report) for plot in LOAD_CHARTS],
    )
