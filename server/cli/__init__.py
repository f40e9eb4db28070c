"""The `stateserve` command. Each subcommand imports its heavy dependencies only when it runs."""

import logging
import sys
from importlib.metadata import version
from typing import Annotated, cast

import typer
from typer.core import TyperGroup

from cache.common.errors import UserError
from server.cli.compare import run_compare
from server.cli.environment import EnvironmentCommand, check_environment
from server.cli.loadtest import run_loadtest
from server.cli.plan import run_plan
from server.cli.profile import run_profile
from server.cli.serve import run_serve
from server.cli.simulate import run_simulate
from server.cli.study import run_study
from server.log_config import configure_logging

logger = logging.getLogger(__name__)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("serve", cls=EnvironmentCommand)(run_serve)
app.command("plan", cls=EnvironmentCommand)(run_plan)
app.command("loadtest", cls=EnvironmentCommand)(run_loadtest)
app.command("simulate", cls=EnvironmentCommand)(run_simulate)
app.command("profile", cls=EnvironmentCommand)(run_profile)
app.command("compare", cls=EnvironmentCommand)(run_compare)
app.command("study", cls=EnvironmentCommand)(run_study)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"stateserve {version('stateserve')}")
        raise typer.Exit


@app.callback()
def prepare_process(
    context: typer.Context,
    show_version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Serve Llama-family and state-space models, and account for every byte that a sequence costs."""
    configure_logging()
    commands = cast(TyperGroup, context.command).commands.values()
    check_environment({str(option.envvar) for command in commands for option in command.params if option.envvar})


def main() -> None:
    configure_logging()
    try:
        app(prog_name="stateserve")
    except UserError as error:
        logger.error("error: %s", error)
        sys.exit(1)
