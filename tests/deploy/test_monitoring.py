import contextlib
import json
import re
import socket
import subprocess
import urllib.parse

import numpy as np
import pytest
import yaml

from embank import Client, Feature, NotFound
from embank_server import Table, publish
from harness.servers import DIRECT, ROOT, launch, serve, wait_until
from harness.tools import tool

DEPLOY = ROOT / "deploy"
RULES = DEPLOY / "helm/embank/files/alerts.yaml"
ALERTS = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
PANEL_QUERIES = [
    target["expr"].replace("$job", ".+").replace("$__rate_interval", "1m")
    for panel in json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    for target in panel.get("targets", [])
]


def test_each_alert_fires_when_it_should():
    cases = ROOT / "tests/deploy/alerts_test.yaml"
    subprocess.run([tool("promtool"), "test", "rules", cases], check=True)
    assert all(f'alertname="{rule["alert"]}"' in cases.read_text() for rule in ALERTS)


def test_the_runbook_has_a_section_for_each_alert():
    sections = re.findall(r"^## (\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert sections == [rule["alert"] for rule in ALERTS]


def test_the_compose_file_mounts_files_that_exist_and_publishes_on_loopback():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    sources = [volume.split(":")[0] for service in services for volume in service["volumes"]]
    files = [DEPLOY / source for source in sources if source.startswith("./")]
    assert len(files) == 5
    assert all(file.is_file() for file in files)
    assert all(port.startswith("127.0.0.1:") for service in services for port in service["ports"])


@contextlib.contextmanager
def prometheus(folder, servers):
    """Yields a function that runs a query. The configuration is the Compose file's, sped up."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())
    targets = [urllib.parse.urlsplit(server.metrics_url).netloc for server in servers]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = targets
    config |= {"global": {"scrape_interval": "1s"}, "rule_files": [str(RULES)]}
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [
        f"--config.file={folder}/prometheus.yaml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    ]

    def query(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with DIRECT.open(url, timeout=30) as response:
            return [float(each["value"][1]) for each in json.load(response)["data"]["result"]]

    with subprocess.Popen([tool("prometheus"), *flags], stderr=subprocess.PIPE) as process:
        try:
            assert any(b"Server is ready" in line for line in process.stderr)
            yield query
        finally:
            process.kill()


def test_prometheus_finds_data_for_every_panel_and_alert(tmp_path):
    publish(tmp_path / "store", {"t": Table(np.ones((4, 2), np.float32))})
    feature = Feature("t", output="padded", max_length=2, missing="zero")
    with (
        serve(tmp_path / "store") as server,
        launch("route", "--shard", server.address) as router,
        prometheus(tmp_path, [server, router]) as query,
        Client(router.address) as client,
    ):

        def under_load(expression):
            client.lookup([feature], {"t": [[1, 9, 2], []]})
            with pytest.raises(NotFound):
                client.rows("t", [9])
            return np.isfinite(query(expression)).any()

        alerts = [rule["expr"] for rule in ALERTS]
        series = set(re.findall(r"\b(?:embank|process)_\w+", " ".join(alerts)))
        for expression in [*PANEL_QUERIES, *series]:
            if "embank_gpu_" not in expression:
                wait_until(lambda expression=expression: under_load(expression), timeout_s=60)
        for expression in alerts:
            if "seconds_bucket" not in expression:  # Whether lookups are slow is up to the machine.
                assert (query(expression) != []) == ("missing_ids" in expression), expression
