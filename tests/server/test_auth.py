"""Keys, hosts and origins."""

import re

import httpx
import pytest

from cache.common.errors import UserError
from server import dashboard
from server.options import ServerOptions, parse_origin
from tests.server.conftest import KEYS, METRICS_KEY, ORIGIN
from tests.utils.engine import make_prompt


def test_key_is_required_except_on_public_paths(keyed_server):
    public = {"/health", "/docs", "/openapi.json", *dashboard.PUBLIC_PATHS}
    with httpx.Client(base_url=keyed_server.url, trust_env=False) as anonymous_client:
        for path in public:
            assert anonymous_client.get(path).status_code == 200
        for path, (method,) in anonymous_client.get("/openapi.json").json()["paths"].items():
            for value in (None, "Bearer", "Bearer wrong", f"Basic {KEYS[0]}", f"Bearer {KEYS[0]}x", b"Bearer \xff"):
                response = anonymous_client.request(method, path, headers={"Authorization": value} if value else {})
                assert response.status_code == (200 if path in public else 401)


def test_docs_page_loads_only_public_assets_of_the_server(keyed_server):
    with httpx.Client(base_url=keyed_server.url, trust_env=False) as anonymous_client:
        urls = re.findall(r'(?:src|href)="([^"]+)"', anonymous_client.get("/docs").text)
        assert len(urls) >= 2 and all(url.startswith("/docs/") for url in urls)
        assert {anonymous_client.get(url).status_code for url in urls} == {200}


def test_metrics_key_opens_only_the_metrics(keyed_server):
    headers = {"Authorization": f"Bearer {METRICS_KEY}"}
    statuses = {
        path: keyed_server.client.request(method, path, headers=headers).status_code
        for path, (method,) in keyed_server.client.get("/openapi.json").json()["paths"].items()
    }
    assert {path for path, status in statuses.items() if status != 401} == {"/metrics", "/health"}
    assert statuses["/metrics"] == 200


def test_x_api_key_header_selects_the_same_tenant(keyed_server):
    body = {"prompt": make_prompt(40, seed=42), "max_tokens": 1}
    keyed_server.post("/generate", **body)
    headers = {"Authorization": "Bearer unused", "x-api-key": KEYS[0]}
    assert keyed_server.client.post("/generate", json=body, headers=headers).json()["usage"]["cached_tokens"] == 32


@pytest.mark.parametrize("server_name", ["keyed_server", "no_tokenizer_server"])
def test_cors_allows_only_the_named_origin(request, server_name):
    server = request.getfixturevalue(server_name)
    preflight_headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, expected in ((ORIGIN, ORIGIN), ("http://app.test:3001", None), ("null", None)):
        headers = {"Origin": origin}
        preflight = httpx.options(server.url + "/generate", headers=headers | preflight_headers, trust_env=False)
        response = server.client.post("/generate", json={"prompt": [5], "max_tokens": 1}, headers=headers)
        assert [each.headers.get("access-control-allow-origin") for each in (preflight, response)] == [expected] * 2
        assert preflight.is_success == bool(expected)
        assert response.is_success == bool(expected or server_name == "keyed_server")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("HTTPS://App.test:443/", "https://app.test"), ("http://[::1]:8080", "http://[::1]:8080"), ("*", "*")],
)
def test_origin_is_normalized(text, expected):
    assert parse_origin(text) == expected


@pytest.mark.parametrize("text", ["app.test", "https://app.test/chat", "null", "https://*.test", ""])
def test_invalid_origin_is_rejected(text):
    with pytest.raises(UserError, match="SCHEME://HOST"):
        parse_origin(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"allowed_origins": ("*",)}, "needs --api-key"), ({"api_keys": ("a",), "metrics_key": "a"}, "must differ")],
)
def test_unsafe_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        ServerOptions(**options)


def test_keys_never_share_prefixes(keyed_server):
    def count_cached_tokens(key):
        body = {"prompt": make_prompt(40, seed=41), "max_tokens": 1}
        response = keyed_server.client.post("/generate", json=body, headers={"Authorization": f"bearer {key}"})
        return response.json()["usage"]["cached_tokens"]

    assert [count_cached_tokens(key) for key in (*KEYS, *KEYS)] == [0, 0, 32, 32]


def test_secrets_stay_out_of_the_log_and_the_metrics(keyed_server):
    keyed_server.generate("secret prompt", cache_salt="secret salt", max_tokens=1)
    keyed_server.client.post("/generate?secret", json={"prompt": "secret", "secret": 1})
    output = keyed_server.log + keyed_server.client.get("/metrics").text
    assert not any(secret in output for secret in ("secret", *KEYS))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1234"}, 200),
        ({"Host": "[::1]:1234"}, 200),
        ({"Host": "LLM.test"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Host": "localhost:1234", "Origin": "http://localhost:1234"}, 200),
        ({"Host": "localhost:1234", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "https://llm.test"}, 200),
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_keyless_server_rejects_foreign_hosts_and_origins(tiny_server, headers, status):
    response = tiny_server.client.post(
        "/tokenize", content='{"prompt": "a"}', headers=headers | {"Content-Type": "text/plain"}
    )
    assert response.status_code == status
    preflight = tiny_server.client.options("/tokenize", headers=headers | {"Access-Control-Request-Method": "POST"})
    assert not any(name.startswith("access-control") for name in (*response.headers, *preflight.headers))
