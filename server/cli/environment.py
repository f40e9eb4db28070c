"""Checks the STATESERVE_ environment variables, and names them in the errors that their values cause."""

import difflib
import logging
import os
import re
from typing import Any

import typer
from typer.core import TyperCommand

from cache.common.errors import UserError

logger = logging.getLogger(__name__)

PREFIX = "STATESERVE_"
# Kubernetes sets these for each Service in the namespace, after the Service's name, as well as NAME_PORT=tcp://IP:PORT.
_SERVICE_SUFFIX = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)$")
_SERVICE_SCHEMES = ("tcp://", "udp://", "sctp://")


def check_environment(known_names: set[str]) -> None:
    """Remove Kubernetes' service variables from `os.environ`, and warn about the other unknown STATESERVE_ names."""
    known_suffixes = [name.removeprefix(PREFIX) for name in known_names]
    for name, value in sorted(os.environ.items()):
        if not name.upper().startswith(PREFIX):
            continue
        if _SERVICE_SUFFIX.search(name) or (name.endswith("_PORT") and value.startswith(_SERVICE_SCHEMES)):
            del os.environ[name]
        elif name not in known_names:
            (closest,) = difflib.get_close_matches(name.upper().removeprefix(PREFIX), known_suffixes, n=1, cutoff=0)
            logger.warning(
                "warning: ignoring unknown environment variable %r; the closest known name is %s",
                name,
                PREFIX + closest,
            )


class EnvironmentCommand(TyperCommand):
    """A command whose errors name the environment variable instead of the flag, if the value came from the variable."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            if error.param and _is_from_environment(ctx, error.param.name):
                error.param_hint = error.param.envvar
            raise

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            variables = {
                param.opts[0]: str(param.envvar) for param in self.params if _is_from_environment(ctx, param.name)
            }
            message = re.sub(r"(?<![\w-])--[\w-]+", lambda flag: variables.get(flag[0], flag[0]), str(error))
            raise UserError(message) from error


def _is_from_environment(context: typer.Context, parameter_name: str | None) -> bool:
    source = context.get_parameter_source(parameter_name or "")
    return source is not None and source.name == "ENVIRONMENT"  # typer does not export the enum
