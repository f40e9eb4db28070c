"""Runs what the containers would run, on loopback and with no container engine."""

import json
import math
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
import tomllib
from pathlib import Path

import httpx
import pytest
import typer.main
import yaml

from server.cli import app
from server.options import ServerOptions
from tests.utils.server import DEVICE, Server, wait_until

DOCKER_DIRECTORY = Path(__file__).parents[2] / "docker"
DOCKERFILE = (DOCKER_DIRECTORY / "Dockerfile").read_text()
SERVICES = yaml.safe_load((DOCKER_DIRECTORY / "compose.yaml").read_text())["services"]
KEY_FILE = "/run/secrets/api_key"
ENV = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}


def requires_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed (Debian: prometheus)")


def parse_image_command(instruction):
    return json.loads(re.search(rf"^{instruction} (\[.*\])$", DOCKERFILE, re.MULTILINE)[1])


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    script = Path(shutil.copy(DOCKER_DIRECTORY / "make-key", tmp_path_factory.mktemp("docker")))
    subprocess.run([script], check=True)
    return script.parent / "secrets" / "api_key"


@pytest.fixture(scope="module")
def server(model_directory, key_file, tmp_path_factory):
    words = SERVICES["server"]["entrypoint"] + SERVICES["server"]["command"]
    command = [word.replace("$$", "$").replace(KEY_FILE, str(key_file)) for word in words]
    env = ENV | {"STATESERVE_MODEL": str(model_directory), "STATESERVE_PORT": "0", "STATESERVE_CACHE_BUDGET": "16MiB"}
    env["STATESERVE_DISK_CACHE"] = str(tmp_path_factory.mktemp("disk-cache"))
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen(command, stderr=log, env=env | {"STATESERVE_DEVICE": DEVICE}) as process,
    ):
        try:
            yield Server(process, Path(log.name), key_file.read_text())
        finally:
            process.kill()


def test_key_file_is_private_and_created_once(key_file):
    key = key_file.read_text()
    subprocess.run([key_file.parents[1] / "make-key"], check=True)
    assert key_file.read_text() == key and len(bytes.fromhex(key)) == 32
    assert key_file.parent.stat().st_mode & 0o077 == 0


def test_image_does_not_serve_without_a_key():
    command = parse_image_command("ENTRYPOINT") + parse_image_command("CMD")
    host = re.search(r"STATESERVE_HOST=(\S+)", DOCKERFILE)[1]
    env = ENV | {"STATESERVE_HOST": host, "STATESERVE_API_KEY": ""}  # as from an empty secret
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "set --api-key" in result.stderr


def test_compose_publishes_on_loopback_only():
    assert {port.partition(":")[0] for service in SERVICES.values() for port in service["ports"]} == {"127.0.0.1"}


def test_build_context_includes_every_package():
    root = DOCKER_DIRECTORY.parent
    wheel_config = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    patterns = (root / ".dockerignore").read_text().splitlines()
    assert [package for package in wheel_config["packages"] if f"!{package}/" not in patterns] == []


def test_compose_passes_the_cache_options_through():
    assert {"STATESERVE_CACHE", "STATESERVE_CACHE_OPTION"} <= set(SERVICES["server"]["environment"])


def test_kubernetes_manifest_matches_the_image_and_the_server(server):
    documents = yaml.safe_load_all((DOCKER_DIRECTORY / "kubernetes.yaml").read_text())
    pod = next(each for each in documents if each["kind"] == "Deployment")["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    known_names = {parameter.envvar for parameter in typer.main.get_command(app).commands["serve"].params}
    assert variables.keys() - known_names == {"HF_TOKEN"}
    cache_path = re.search(r"^VOLUME (\S+)", DOCKERFILE, re.MULTILINE)[1]
    assert {"name": "cache", "mountPath": cache_path} in container["volumeMounts"]
    assert Path(variables["STATESERVE_DISK_CACHE"]).is_relative_to(cache_path)
    assert f"USER {pod['securityContext']['runAsUser']}\n" in DOCKERFILE
    assert f"EXPOSE {container['ports'][0]['containerPort']}\n" in DOCKERFILE
    delay_seconds = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > delay_seconds + ServerOptions.drain_timeout
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert httpx.get(server.url + container[probe]["httpGet"]["path"], trust_env=False).status_code == 200


def test_server_requires_key_except_for_health_check(server):
    assert httpx.get(server.url + "/metrics", trust_env=False).status_code == 401
    subprocess.run(
        parse_image_command(" +CMD"), env=ENV | {"STATESERVE_PORT": server.url.rpartition(":")[2]}, check=True
    )


@requires_program("promtool")
def test_every_alert_fires_on_its_test_series():
    rules = yaml.safe_load((DOCKER_DIRECTORY / "prometheus" / "alerts.yml").read_text())["groups"][0]["rules"]
    cases = Path(__file__).with_name("alerts_test.yml")
    assert {rule["alert"] for rule in rules} == set(re.findall(r"alertname: (\w+)", cases.read_text()))
    subprocess.run(["promtool", "test", "rules", cases], check=True)


@pytest.fixture
def prometheus(server, key_file, tmp_path):
    """Prometheus with our config, except for the server's address, the key's path and the scrape interval."""
    config = shutil.copytree(DOCKER_DIRECTORY / "prometheus", tmp_path / "config") / "prometheus.yml"
    text = config.read_text().replace("server:8000", server.url.removeprefix("http://"))
    config.write_text(text.replace(KEY_FILE, str(key_file)).replace("scrape_interval: 5s", "scrape_interval: 1s"))
    command = ["prometheus", f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}"]
    log = tmp_path / "log"
    with log.open("w") as out, subprocess.Popen([*command, "--web.listen-address=127.0.0.1:0"], stderr=out) as process:
        try:
            wait_until(lambda: "ready to receive" in log.read_text())
            address = re.search(r'"Listening on" address=(\S+)', log.read_text())[1]
            with httpx.Client(base_url=f"http://{address}/api/v1", timeout=60, trust_env=False) as client:
                yield client
        finally:
            process.kill()


@requires_program("prometheus")
def test_every_grafana_and_alert_query_returns_data(server, prometheus):
    def query_values(query):
        response = prometheus.get(
            "/query", params={"query": query.replace("$__rate_interval", "1m")}
        ).raise_for_status()
        return [
            value for series in response.json()["data"]["result"] if math.isfinite(value := float(series["value"][1]))
        ]

    def send_load_and_query():
        server.post("/v1/completions", prompt="a shared start " * 20, n=4, max_tokens=200, ignore_eos=True)
        return query_values(
            "sum(max_over_time(stateserve_cache_tokens[1m]) * rate(stateserve_prefix_cache_hits_total[1m])) > 0"
        )

    wait_until(send_load_and_query, 120)
    panels = json.loads((DOCKER_DIRECTORY / "grafana" / "dashboards" / "stateserve.json").read_text())["panels"]
    (source,) = yaml.safe_load((DOCKER_DIRECTORY / "grafana" / "datasources" / "prometheus.yaml").read_text())[
        "datasources"
    ]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}
    assert [target["expr"] for panel in panels for target in panel["targets"] if not query_values(target["expr"])] == []

    # An alert's left side must exist, or it could never fire. For the identities, it must always have been zero.
    (group,) = prometheus.get("/rules").json()["data"]["groups"]
    for rule in group["rules"]:
        left = re.split(r" (?:>|==|!=) ", rule["query"])[0]
        assert query_values(left), rule["name"]
        if rule["name"].startswith("Bytes"):
            assert set(query_values(f"max_over_time(abs({left})[2m:1s])")) == {0}
