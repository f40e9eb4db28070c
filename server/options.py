"""The options of the HTTP server, and the parsing of options that are passed as Python keywords."""

import ipaddress
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from cache.common.errors import UserError
from cache.common.units import parse_size
from llama.options import NEGATED_FIELDS, ModelOptions

GenerationConfigName = Literal["auto", "none"]
LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]

_KEYWORD_SERVER_FIELDS = ("tokenizer", "chat_template", "generation_config")  # these also apply without HTTP
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]+)?")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_SIZE_FIELDS = ("cache_budget", "host_cache_budget", "disk_cache_budget")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    tokenizer: str | None = None
    chat_template: str | None = None  # the path of a Jinja file
    served_model_name: str | None = None
    generation_config: GenerationConfigName = "auto"
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    no_api_key: bool = False
    metrics_key: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()  # each is from `parse_origin`
    log_level: LogLevel = "info"
    log_format: LogFormat = "text"
    force_drafts: bool = False  # --drafts; see `resolve_drafts`
    max_queue: int = 1024
    drain_timeout: int = 25  # less than the 30 seconds after which Kubernetes sends SIGKILL
    stall_timeout: int = 120
    replicas: int | None = None
    max_replicas: int | None = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        if (self.max_replicas or self.ray_address) and not self.replicas:
            raise UserError("--max-replicas and --ray-address need --replicas")
        if self.max_replicas and self.replicas and self.max_replicas < self.replicas:
            raise UserError(f"--max-replicas {self.max_replicas} is less than --replicas {self.replicas}")
        if not all(map(_is_valid_key, self.api_keys)):
            raise UserError("an --api-key must be printable ASCII with no spaces, and not empty")
        if self.metrics_key is not None and not _is_valid_key(self.metrics_key):
            raise UserError("--metrics-key must be printable ASCII with no spaces, and not empty")
        if self.metrics_key in self.api_keys:
            raise UserError("--metrics-key must differ from every --api-key, or it could generate")
        if "*" in self.allowed_origins and not self.api_keys:
            raise UserError("--allow-origin '*' needs --api-key, or every web page could use this server")
        if self.api_keys and self.no_api_key:
            raise UserError("--api-key and --no-api-key contradict each other")
        if not (is_loopback(self.host) or self.api_keys or self.no_api_key):
            raise UserError(
                f"--host {self.host} accepts remote clients: set --api-key, or --no-api-key to serve anyone"
            )

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or self.replicas or 1


def _is_valid_key(key: str) -> bool:
    return bool(key) and key.isascii() and key.isprintable() and " " not in key


def parse_origin(text: str) -> str:
    """Return the value of `--allow-origin` as a browser writes it in the Origin header."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise UserError(f"--allow-origin takes SCHEME://HOST[:PORT], such as http://localhost:3000, not {text!r}")
    return origin.removesuffix(f":{_DEFAULT_PORTS.get(origin.partition(':')[0])}")


def resolve_drafts(model: ModelOptions, options: ServerOptions) -> tuple[bool, str]:
    """Return whether the server allows speculative decoding, and the reason.

    It makes a stream's timing depend on its text, which an observer on the network path can measure even through TLS.
    So it is off by default if any option suggests remote clients, directly or through a proxy.
    """
    if not model.drafts:
        if options.force_drafts:
            raise UserError("--drafts and --no-drafts contradict each other")
        return False, "--no-drafts is set"
    if options.force_drafts:
        return True, "--drafts is set"
    if not is_loopback(options.host):
        cause = "--host is not loopback"
    elif options.api_keys:
        cause = "--api-key is set"
    elif options.allowed_hosts:
        cause = "--allow-host is set"
    else:
        return True, "loopback server with no --api-key or --allow-host"
    return False, f"{cause}, and stream timing would leak information about the text; --drafts enables it"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_keyword_options(model: object, keywords: Mapping[str, Any]) -> tuple[ModelOptions, ServerOptions]:
    """Validate the arguments of `LLM`. A keyword is a field of `ModelOptions` or a flag's name; None is the default."""
    types = get_type_hints(ModelOptions)
    del types["host_share"]
    types |= {name: get_type_hints(ServerOptions)[name] for name in _KEYWORD_SERVER_FIELDS}
    negated_names = {f"no_{name}": name for name in NEGATED_FIELDS}
    aliases = negated_names | {"cache_option": "cache_options"}

    values: dict[str, Any] = {}
    for keyword, value in {"model": model, **keywords}.items():
        name = aliases.get(keyword, keyword)
        if name not in types:
            raise UserError(_describe_unknown_keyword(keyword, [*types, *aliases]))
        if value is None:
            continue
        value = _convert_keyword_value(keyword, name, value, types[name])
        if keyword in negated_names:
            value = not value
        if values.setdefault(name, value) != value:
            alias = next(alias for alias, target in aliases.items() if target == name)
            raise UserError(f"{name} and {alias} contradict each other")
    if values.get("threads", 1) < 1:
        raise UserError(f"threads must be at least 1, not {values['threads']}")
    server_values = {name: values.pop(name) for name in _KEYWORD_SERVER_FIELDS if name in values}
    return ModelOptions(**values), ServerOptions(**server_values)


def _describe_unknown_keyword(keyword: str, valid_keywords: list[str]) -> str:
    if keyword in ("api_key", "allow_host", "allow_origin", *get_type_hints(ServerOptions)):
        return f"{keyword} applies only to `stateserve serve`, and LLM starts no HTTP server"
    if matches := get_close_matches(keyword, valid_keywords, n=1):
        return f"{keyword} is not an option of LLM; did you mean {matches[0]}?"
    return f"{keyword} is not an option of LLM; its options are {', '.join(valid_keywords)}"


def _convert_keyword_value(keyword: str, name: str, value: Any, field_type: Any) -> Any:
    """Convert the `value` that was passed as `keyword` to the type of the field `name`."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(field_type) is Literal and value not in get_args(field_type):
        raise UserError(f"{keyword} must be one of {', '.join(get_args(field_type))}, not {value!r}")
    try:
        if name in _SIZE_FIELDS and isinstance(value, str):
            return parse_size(value)
        if name == "cache_options":
            # The values become the text that --cache-option would have.
            options = msgspec.convert(value, dict[str, str | bool | int | float])
            return {key: each if isinstance(each, str) else json.dumps(each) for key, each in options.items()}
        return msgspec.convert(value, field_type)
    except (msgspec.ValidationError, UserError) as error:
        raise UserError(f"{keyword}={value!r} is invalid: {error}") from None
