"""The dashboard in headless Chromium, against a real server."""

import re

import httpx
import pytest
from playwright.sync_api import expect
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from server.dashboard import PUBLIC_PATHS
from tests.tools.conftest import HTML, TOKEN_TEXTS
from tests.utils.server import serve

API_KEY = "secret"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(markup_checkpoint):
    options = ("--served-model-name", HTML, "--cache-budget", "1MiB", "--cache", "window", "--window", 64)
    with serve(markup_checkpoint, *options, key=API_KEY) as server:
        yield server


def submit_api_key(page, key=API_KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Connect").click()


@pytest.fixture
def live_page(page, server):
    page.goto(server.url)
    submit_api_key(page)
    expect(page.locator("#status")).to_have_text("Live")
    return page


def submit_prompt(page, prompt, max_tokens):
    page.get_by_label("Try a prompt").fill(prompt)
    page.get_by_label("Tokens", exact=True).fill(str(max_tokens))
    page.get_by_label("Temperature").fill("0")
    page.get_by_role("button", name="Generate").click()


def force_token(page, spelling):
    """Make the model generate only the token `spelling`, by adding a logit bias to the page's requests."""
    bias = {"logit_bias": {TOKEN_TEXTS.index(spelling): 100}}
    page.route("**/generate", lambda route: route.continue_(post_data=route.request.post_data_json | bias))


def test_only_static_files_are_public_and_wrong_key_is_reported(page, server):
    statuses = {path: httpx.get(server.url + path, trust_env=False).status_code for path in [*PUBLIC_PATHS, "/arena"]}
    assert statuses == dict.fromkeys(PUBLIC_PATHS, 200) | {"/arena": 401}
    page.goto(server.url)
    submit_api_key(page, "wrong")
    expect(page.locator("#key-note")).to_contain_text("rejected")
    submit_api_key(page)
    expect(page.locator("#key-form")).to_be_hidden()


def test_html_is_shown_as_text(live_page, server):
    force_token(live_page, HTML)
    submit_prompt(live_page, f"<script>window.injected = 1</script>{HTML}", 3)
    expect(live_page.locator("#completion-note")).to_contain_text("3 tokens")
    assert live_page.inner_text("#completion") == HTML * 3
    assert live_page.inner_text("#model") == HTML
    assert live_page.locator("img[src=x]").count() == 0 and live_page.evaluate("window.injected") is None
    assert all(url.startswith(server.url + "/") for url in live_page.requested)


def test_text_uses_the_chat_template_unless_raw_completion_is_chosen(live_page):
    def send_prompt(prompt):
        with live_page.expect_request("**/generate") as request:
            submit_prompt(live_page, prompt, 1)
        expect(live_page.locator("#completion-note")).to_contain_text("1 token")
        return {name: value for name, value in request.value.post_data_json.items() if name in ("prompt", "messages")}

    assert send_prompt("Why?") == {"messages": [{"role": "user", "content": "Why?"}]}
    assert send_prompt("[5, 6]") == {"prompt": [5, 6]}
    live_page.get_by_label("Raw completion").check()
    assert send_prompt("Why?") == {"prompt": "Why?"}


def test_model_without_a_chat_template_gets_a_raw_prompt(page, server):
    models = server.client.get("/v1/models").json()
    models["data"][0]["has_chat_template"] = False
    page.route("**/v1/models", lambda route: route.fulfill(json=models))
    page.goto(server.url)
    submit_api_key(page)
    expect(page.locator("#status")).to_have_text("Live")
    expect(page.get_by_label("Raw completion")).to_be_hidden()
    with page.expect_request("**/generate") as request:
        submit_prompt(page, "Why?", 1)
    assert request.value.post_data_json["prompt"] == "Why?"
    expect(page.locator("#completion-note")).to_contain_text("1 token")


@pytest.mark.parametrize(("spelling", "expected"), [("a", "Cut off at the Tokens limit"), ("</s>", "The model ended")])
def test_finish_reason_is_shown(live_page, spelling, expected):
    force_token(live_page, spelling)
    submit_prompt(live_page, "Why?", 3)
    expect(live_page.locator("#completion-note")).to_contain_text(expected)


def test_streaming_completion_updates_gauges_and_can_be_stopped(live_page, server):
    force_token(live_page, "a")
    submit_prompt(live_page, "[5, 6, 7]", 1_000_000)
    expect(live_page.locator("#completion")).to_contain_text("aaaa")
    expect(live_page.locator("#running")).to_have_text("1")
    expect(live_page.locator("#identity")).to_contain_text(re.compile(r"= formula 17\sKiB .* to the byte"))
    expect(live_page.locator("#strategies .serving")).to_contain_text(re.compile(r"Window17\sKiB"))  # (64 + 4) · 256
    live_page.get_by_role("button", name="Stop").click()
    expect(live_page.locator("#active")).to_have_text(re.compile(r"^0\sB"))
    assert server.wait_until_idle()["request_success_total", "abort"] == 1
    assert "L" in live_page.get_attribute("#memory-chart path.formula", "d")
    expect(live_page.locator("#page-map-note")).to_contain_text(re.compile(r"256 pages of 4\sKiB"))


def test_other_clients_prompts_never_reach_the_page(live_page, server):
    server.generate("a private matter, long enough to be kept for reuse", max_tokens=4)
    for path in ("metrics", "arena"):
        with live_page.expect_response(f"**/{path}") as response:
            pass
        assert "private" not in response.value.text()
    assert "private" not in live_page.content()
    assert {url.removeprefix(server.url) for url in live_page.requested} <= {
        *PUBLIC_PATHS,
        "/v1/models",
        "/metrics",
        "/arena",
    }


def test_request_errors_and_lost_connection_are_shown(live_page):
    submit_prompt(live_page, "[9999]", 1)
    expect(live_page.locator("#completion-note.error")).to_contain_text("9999")
    live_color = live_page.locator("#status").evaluate("element => getComputedStyle(element).color")
    live_page.route("**/metrics", lambda route: route.abort())
    expect(live_page.locator("#status")).to_have_text("No connection")
    expect(live_page.locator("#status")).not_to_have_css("color", live_color)
    live_page.unroute("**/metrics")
    expect(live_page.locator("#status")).to_have_text("Live")


def test_replicas_are_summed_and_identity_violation_is_shown(live_page):
    series = ("num_requests_running{", 'cache_bytes{state="active",')
    text = "".join(f'stateserve_{name}replica="{value}"}} {value}.0\n' for name in series for value in (2, 3))
    live_page.route("**/metrics", lambda route: route.fulfill(body=text))
    expect(live_page.locator("#running")).to_have_text("5")
    expect(live_page.locator("#identity.error")).to_contain_text("≠")


@pytest.mark.parametrize("name", ["chunked", "constructor", 'a"b\\c}', HTML, "x" * 200])
def test_any_strategy_and_state_kind_is_shown_as_text(live_page, name):
    registry = CollectorRegistry()
    Gauge("stateserve_cache_projected_bytes", "", ["strategy"], registry=registry).labels(name).set(2048)
    cache_bytes = Gauge("stateserve_cache_bytes", "", ["kind", "state"], registry=registry)
    cache_bytes.labels(name, "active").set(2048)
    cache_bytes.labels(name, "reusable").set(4096)
    cache_bytes.labels("kv", "active").set(1024)
    live_page.route("**/metrics", lambda route: route.fulfill(body=generate_latest(registry)))
    expect(live_page.locator("#strategies .name")).to_have_text([name])
    expect(live_page.locator("#state-kinds")).to_contain_text(f"{name} 2 KiB, kv 1 KiB")
    expect(live_page.locator("#active")).to_have_text("3 KiB")
    assert live_page.locator("img[src=x]").count() == 0
    assert live_page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")


def test_request_between_two_polls_reaches_the_chart_and_the_strategies(live_page, server):
    expect(live_page.locator("#strategies-note")).to_contain_text("Send a request")
    server.generate([7] * 20, max_tokens=1)  # it ends in its first step, so no gauge ever shows it
    expect(live_page.locator("#strategies-note")).to_contain_text("20 tokens of the last 1 finished request")
    expect(live_page.locator("#strategies .serving")).to_contain_text("Window5 KiB")  # 20 · 256
    expect(live_page.locator("#memory-chart .legend")).to_contain_text("Finished request8 KiB")  # two blocks
    assert live_page.get_attribute("#memory-chart path.dot", "d").count("M") == 1


def test_page_stays_live_while_the_engine_is_in_a_long_step(live_page):
    pending_routes = []
    live_page.route("**/arena", lambda route: pending_routes.append(route))
    expect(live_page.locator("#step-note")).to_contain_text(re.compile(r"run for ([6-9]|\d\d)\ss"))
    assert live_page.inner_text("#status") == "Live" and len(pending_routes) == 1
    pending_routes[0].continue_()
    live_page.unroute("**/arena")
    expect(live_page.locator("#step-note")).to_be_hidden()


def test_rates_span_whole_steps(live_page):
    """After 4 idle seconds, each step takes 8 seconds and prefills 512 tokens."""
    rates = live_page.evaluate("""async () => {
        const { History } = await import("./dashboard/history.js");
        const { MetricsSnapshot } = await import("./dashboard/metrics.js");
        const history = new History();
        for (let time = -4; time < 20; time += 0.5) {
            const numTokens = 512 * Math.max(0, Math.floor(time / 8));
            const snapshot = new MetricsSnapshot(`stateserve_prefill_tokens_total ${numTokens}`);
            history.record(Object.assign(snapshot, { time }), time <= 0 || time % 8 === 0);
        }
        return history.points.filter(({ time }) => time > 0).map(({ prefillRate }) => prefillRate);
    }""")
    assert set(rates) == {512 / 8}


def test_tiers_and_miss_reasons_are_shown(live_page):
    samples = {
        "prefix_cache_queries_total": 1000,
        "prefix_cache_hits_total": 600,
        'cache_tier_hit_tokens_total{tier="disk"}': 200,
        'prefix_cache_miss_tokens_total{reason="evicted"}': 300,
        'cache_tier_bytes{tier="disk"}': 1 << 20,
        'cache_tier_budget_bytes{tier="disk"}': 1 << 30,
        "cache_evicted_bytes_total": 2048,
    }
    text = "".join(f"stateserve_{name} {value}\n" for name, value in samples.items())
    live_page.route("**/metrics", lambda route: route.fulfill(body=text))
    expected_rows = ["Hit: block pool40040%", "Hit: disk20020%", "Miss: evicted30030%"]
    expect(live_page.locator("#lookups > div")).to_have_text(expected_rows)
    expect(live_page.locator("#tiers > div").last).to_have_text("Disk1 MiBof 1 GiB")
    expect(live_page.locator("#tiers-note")).to_contain_text("2 KiB evicted")


def test_completion_reports_its_prefix_hit(live_page):
    submit_prompt(live_page, str([9] * 40), 1)
    expect(live_page.locator("#completion-note")).to_contain_text("Prefix hit: 0 of 40 tokens")
    submit_prompt(live_page, str([9] * 40), 1)
    expect(live_page.locator("#completion-note")).to_contain_text("Prefix hit: 32 of 40 tokens")


@pytest.mark.slow
def test_restarted_server_replaces_the_previous_state(page, markup_checkpoint):
    with serve(markup_checkpoint, "--cache", "window", "--window", 64, key=API_KEY) as first_server:
        locked_page = page.context.browser.new_page()
        locked_page.goto(first_server.url)
        expect(locked_page.locator("#status")).to_have_text("Locked")
        page.goto(first_server.url)
        submit_api_key(page)
        expect(page.locator("#tags")).to_contain_text("Window of 64 tokens + 4 sinks")
        first_server.generate([7] * 20, max_tokens=1)
        expect(page.locator("#strategies-note")).to_contain_text("20 tokens")
        # A hidden tab doesn't poll, so it never sees that the server was down.
        page.evaluate("Object.defineProperty(document, 'hidden', { value: true, configurable: true })")
    with serve(markup_checkpoint, "--cache", "mha", "--port", httpx.URL(first_server.url).port):
        page.evaluate("delete document.hidden")
        expect(page.locator("#strategies .serving")).to_contain_text("MHA0 B")
        expect(page.locator("#strategies-note")).to_contain_text("Send a request")
        expect(page.locator("#tags")).not_to_contain_text("Window")
        expect(locked_page.locator("#status")).to_have_text("Live")
        locked_page.close()


def test_page_supports_dark_mode_and_narrow_viewport(live_page):
    background = "getComputedStyle(document.body).backgroundColor"
    light = live_page.evaluate(background)
    live_page.emulate_media(color_scheme="dark")
    assert live_page.evaluate(background) != light
    live_page.set_viewport_size({"width": 340, "height": 700})
    assert live_page.evaluate("document.documentElement.scrollWidth") <= 340
