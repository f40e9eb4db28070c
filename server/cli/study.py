"""`stateserve study`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from cache.common.errors import UserError
from llama.cache_config import MAX_CONTEXT
from llama.options import DEFAULT_MODEL, DeviceName, ModelOptions
from server.cli.parsing import parse_token_counts

MAX_TOKENS_BY_TOPIC = {"attention": 131_072, "window": 8192, "memory": MAX_CONTEXT}
FLAGS_BY_TOPIC = {
    "attention": {"--tokens", "--window", "--sinks", "--device"},
    "window": {"--model", "--tokens", "--window", "--sinks"},
    "ssm": {"--model"},
    "memory": {"--model", "--tokens", "--window", "--sinks"},
}
DEFAULT_ATTENTION_WINDOW = 256


def run_study(
    topic: Annotated[Literal["attention", "window", "ssm", "memory"], Argument(help="The study to run.")],
    output_directory: Annotated[Path, Option("--out", help="The directory for TOPIC.png and TOPIC.json.")] = Path(
        "results"
    ),
    model: Annotated[str | None, Option(help="A hub name or a directory; for ssm, a Mamba checkpoint.")] = None,
    tokens: Annotated[str | None, Option(help="Sequence lengths; one for window.", metavar="N,...")] = None,
    window: Annotated[str | None, Option(help="The window size; several for window.", metavar="N,...")] = None,
    sinks: Annotated[int | None, Option(help="Initial tokens that a window keeps.", show_default="4")] = None,
    device: Annotated[DeviceName | None, Option(help="For attention; auto selects a GPU.", show_default="auto")] = None,
) -> None:
    """Print a table and draw a plot about one topic, from the server's own kernels.

    attention: time and peak memory of naive, tiled and windowed attention.
    window: a real model's quality loss from a sliding window, with and without sinks.
    ssm: S4 as a recurrence and as a convolution, and Mamba's Δ for each token.
    memory: each strategy's bytes against length, for Llama-3-8B or any model.
    """
    from server.tools.reporting.files import create_output_directory

    flag_values = {"--model": model, "--tokens": tokens, "--window": window, "--sinks": sinks, "--device": device}
    for flag, value in flag_values.items():
        if value is not None and flag not in FLAGS_BY_TOPIC[topic]:
            raise UserError(f"study {topic} takes {', '.join(sorted(FLAGS_BY_TOPIC[topic]))} and --out, not {flag}")
    lengths = sorted(parse_token_counts("--tokens", tokens, 2, MAX_TOKENS_BY_TOPIC[topic])) if tokens else []
    windows = sorted(parse_token_counts("--window", window, 1, MAX_CONTEXT)) if window else []
    if topic == "window" and len(lengths) > 1:
        raise UserError(f"study {topic} takes one value of --tokens")
    if topic != "window" and len(windows) > 1:
        raise UserError(f"study {topic} takes one value of --window")
    default_window = DEFAULT_ATTENTION_WINDOW if topic == "attention" else ModelOptions.window
    options = ModelOptions(
        model=model or DEFAULT_MODEL,
        window=windows[0] if windows else default_window,
        sinks=ModelOptions.sinks if sinks is None else sinks,
        device=device or ("auto" if topic == "attention" else "cpu"),
    )
    create_output_directory(output_directory)

    match topic:
        case "attention":
            from server.tools.study.attention import study_attention

            result = study_attention(options, lengths or None)
        case "window":
            from server.tools.study.window import study_window

            result = study_window(options, windows or None, lengths[0] if lengths else None)
        case "ssm":
            from server.tools.study.ssm import study_ssm

            result = study_ssm(model, options)
        case "memory":
            from server.tools.study.memory import study_memory

            result = study_memory(model, options, lengths or None)
    result.present(output_directory, topic)
