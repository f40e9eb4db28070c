"""Turns options into the arguments of `stateserve serve`."""

import shlex
from dataclasses import asdict

from llama.options import NEGATED_FIELDS, ModelOptions


def build_serve_arguments(options: ModelOptions, tokenizer: str | None) -> list[str]:
    """Return the model, and a flag for each option that is not at its default."""
    defaults = asdict(ModelOptions())
    settings = {name: value for name, value in asdict(options).items() if value != defaults[name]}
    settings.pop("model", None)
    if tokenizer:
        settings["tokenizer"] = tokenizer
    flags = []
    for name, value in settings.items():
        flag_name = name.replace("_", "-")
        if name == "cache_options":
            for key, option_value in value.items():
                flags += ["--cache-option", f"{key}={option_value}"]
        elif name in NEGATED_FIELDS:
            flags.append(f"--no-{flag_name}")
        elif isinstance(value, tuple):
            flags += [f"--{flag_name}", ",".join(map(str, value)) + ("," if len(value) == 1 else "")]
        elif value is True:
            flags.append(f"--{flag_name}")
        else:
            flags += [f"--{flag_name}", str(value)]
    if options.model.startswith("-"):
        return [*flags, "--", options.model]
    return [options.model, *flags]


def format_serve_command(options: ModelOptions, tokenizer: str | None) -> str:
    """Return the command, quoted for a POSIX shell."""
    return shlex.join(["stateserve", "serve", *build_serve_arguments(options, tokenizer)])
