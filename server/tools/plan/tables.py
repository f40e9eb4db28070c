"""Prints plans as tables. Every size is in MB."""

from collections.abc import Iterable
from typing import Any

from server.tools.plan.build import Plan, is_plugin
from server.tools.reporting.tables import create_console, format_count, print_table

FIT_NOTE = "Each sequence counts with its peak number of whole blocks up to that length."


def print_plan(plan: Plan, lengths: list[int]) -> None:
    """Print one model's plan, with a row for each strategy and for each other KV precision."""
    as_trained = plan["as_trained"]
    entries = {
        f"{name} (as trained)" if name == as_trained else name: entry for name, entry in plan["strategies"].items()
    }
    for dtype, entry in plan["kv_dtypes"].items():
        if entry["formula"] != plan["strategies"][as_trained]["formula"]:
            entries[f"{as_trained}, {dtype} KV"] = entry
    length_headings = _list_length_headings(lengths)
    print_table(
        "MB per sequence (10⁶ bytes)",
        ["strategy", *length_headings, "formula, in bytes"],
        ([name, *_format_sizes(entry), entry["formula"]] for name, entry in entries.items()),
    )
    if "cache_budget" in plan:
        print_table(
            f"Sequences that fit in {_format_megabytes(plan['cache_budget'])} MB",
            ["strategy", *length_headings],
            ([name, *_format_counts(entry)] for name, entry in entries.items()),
            note=FIT_NOTE,
        )
    console = create_console()
    console.print()
    for name in plan["ssm_smaller_from"]:
        console.print(f"The SSM state is smaller than {name} {_format_crossover(plan, name)}.")
    if plan["ssm_smaller_from"]:
        console.print("The ssm row needs a model that was trained without attention.")
    if "weights_bytes" in plan:
        console.print(f"The weights take {_format_megabytes(plan['weights_bytes'])} MB ({plan['weights_format']}).")
    if plan.get("cache_budget") and "memory_bytes" in plan:
        memory, workspace = (_format_megabytes(plan[key]) for key in ("memory_bytes", "workspace_bytes"))
        console.print(f"The budget is serve's default in {memory} MB, with an estimated {workspace} MB of workspace.")
    for note in _list_notes(plan, lengths):
        console.print(note)


def print_plans(plans: list[Plan], lengths: list[int]) -> None:
    """Print the plans of several models, with a row for each model as trained."""
    length_headings = _list_length_headings(lengths)
    rows = [(plan, plan["strategies"][plan["as_trained"]]) for plan in plans]
    print_table(
        "MB of weights, and MB per sequence as trained (10⁶ bytes)",
        ["model", "weights", "format", "strategy", *length_headings],
        (
            [
                plan["model"],
                _format_megabytes(plan["weights_bytes"]),
                plan["weights_format"],
                plan["as_trained"],
                *_format_sizes(entry),
            ]
            for plan, entry in rows
        ),
    )
    if "cache_budget" in plans[0]:
        print_table(
            "Sequences that fit",
            ["model", "budget in MB", *length_headings],
            ([plan["model"], _format_megabytes(plan["cache_budget"]), *_format_counts(entry)] for plan, entry in rows),
            note=FIT_NOTE,
        )
    console = create_console()
    console.print()
    for plan in plans:
        for note in _list_notes(plan, lengths):
            console.print(f"{plan['model']}: {note}")


def _list_notes(plan: Plan, lengths: list[int]) -> Iterable[str]:
    """Yield what keeps the plan from being served as it stands."""
    if "memory_bytes" in plan and not plan["cache_budget"]:
        required = _format_megabytes(plan["weights_bytes"] + plan["workspace_bytes"])
        memory = _format_megabytes(plan["memory_bytes"])
        yield f"It doesn't fit: the weights and the workspace take {required} MB of {memory} MB."
    if (trained_context := plan.get("trained_context")) and max(lengths) > trained_context:
        yield f"The model was trained for {trained_context:,} tokens."
    if reason := plan.get("unsupported_reason"):
        yield f"stateserve can plan this model but not serve it: {reason}."


def _list_length_headings(lengths: list[int]) -> list[str]:
    return [format_count(length, "token") for length in lengths]


def _format_sizes(entry: dict[str, Any]) -> Iterable[str]:
    return map(_format_megabytes, entry["bytes"].values())


def _format_counts(entry: dict[str, Any]) -> Iterable[str]:
    return map("{:,}".format, entry["max_sequences"].values())


def _format_crossover(plan: Plan, name: str) -> str:
    first_length = plan["ssm_smaller_from"][name]
    if first_length is None:
        return "at no length"
    if (last_length := plan["ssm_smaller_until"].get(name)) is not None:
        return f"from {first_length:,} to {last_length:,} tokens, but not at {last_length + 1:,}"
    if is_plugin(name):  # its formula may decrease beyond the lengths that were searched
        return f"first at {format_count(first_length, 'token')}"
    return f"from {format_count(first_length, 'token')} on"


def _format_megabytes(num_bytes: int) -> str:
    num_decimals = 1 if num_bytes >= 1e6 or not num_bytes else 4
    return f"{num_bytes / 1e6:,.{num_decimals}f}"
