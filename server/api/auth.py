"""Checks API keys. A server with no key checks Host and Origin instead, against DNS rebinding and CSRF."""

from collections.abc import Mapping
from hashlib import sha256
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from server import dashboard
from server.api.errors import APIError
from server.options import ServerOptions, is_loopback

DOCS_ASSETS_PATH = "/docs/assets"
_DOCS_ASSETS = [f"{DOCS_ASSETS_PATH}/{name}" for name in ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png")]
PUBLIC_PATHS = frozenset({"/health", "/docs", "/openapi.json", *_DOCS_ASSETS, *dashboard.PUBLIC_PATHS})


class AuthMiddleware:
    def __init__(self, app: ASGIApp, options: ServerOptions, tenants_by_key: Mapping[str, bytes] | None = None) -> None:
        """A key's tenant is its digest, unless `tenants_by_key` gives another."""
        self._app = app
        # Digests are compared, so that the time that a comparison takes reveals nothing about the keys.
        self._tenants_by_digest = {}
        for key in options.api_keys:
            digest = sha256(key.encode()).digest()
            self._tenants_by_digest[digest] = tenants_by_key[key] if tenants_by_key else digest
        self._metrics_key_digest = sha256(options.metrics_key.encode()).digest() if options.metrics_key else None
        self._allowed_origins = options.allowed_origins
        self._checks_host = is_loopback(options.host) or bool(options.allowed_hosts)
        self._allowed_hosts = {_parse_host_name(name) for name in options.allowed_hosts} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (error := self._check_request(scope)):
            await error.to_response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_request(self, scope: Scope) -> APIError | None:
        headers = dict(scope["headers"])
        digests = _hash_request_keys(headers)
        for digest in digests:
            if digest in self._tenants_by_digest:
                scope["tenant"] = self._tenants_by_digest[digest]  # salts the prefix cache
                return None
        if scope["path"] == "/metrics" and self._metrics_key_digest:
            return None if self._metrics_key_digest in digests else _make_key_error()
        if self._tenants_by_digest:
            return None if scope["path"] in PUBLIC_PATHS else _make_key_error()
        return self._check_host_and_origin(headers)

    def _check_host_and_origin(self, headers: dict[bytes, bytes]) -> APIError | None:
        host = headers.get(b"host", b"").decode("latin-1")
        origin = headers.get(b"origin", b"").decode("latin-1")
        name = _parse_host_name(host)
        if self._checks_host and host and not is_loopback(name) and name not in self._allowed_hosts:
            return APIError(403, f"the Host {host!r} is not this server's; --allow-host adds names")
        is_same_origin = origin.partition("://")[2] == host or _parse_host_name(origin) in self._allowed_hosts
        if origin and not is_same_origin and origin not in self._allowed_origins:
            return APIError(403, f"pages from the Origin {origin!r} may not use this server; --allow-origin adds it")
        return None


def _hash_request_keys(headers: dict[bytes, bytes]) -> list[bytes]:
    """Return the digests of the bearer token and of Anthropic's `x-api-key`. Some clients send both."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    keys = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
    return [sha256(key.strip()).digest() for key in keys if key]


def _make_key_error() -> APIError:
    return APIError(401, "send a valid key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'", code="invalid_api_key")


def _parse_host_name(text: str) -> str:
    """`text` is a URL, or a host with or without a port."""
    try:
        return urlsplit(text if "://" in text else f"//{text}").hostname or ""
    except ValueError:
        return ""
