"""The rendered commands, as plain processes. Folders stand for volumes, and ports for services."""

import re
import subprocess
import sys
import urllib.error
from contextlib import ExitStack

import numpy as np
import pytest
import trustme
import yaml
from click.testing import CliRunner

from embank import Client, Feature, NotFound, Tls
from embank_server import Table, publish
from embank_server.cli import main
from embank_server.store.erasure import erasing
from embank_server.store.listing import describe
from embank_server.store.log.history import Retention
from embank_server.store.reader import Store
from embank_server.store.upkeep.pruning import save_retention
from harness.servers import DIRECT, START_TIMEOUT_S, Server, launch, wait_until
from tests.deploy.helm.chart import SHARDED, pod_of, render
from tests.server.access.files import caller
from tests.server.router.clusters import free_address
from tests.server.store.contents import files, vectors
from tests.support.manual import Shell, blocks

PROBES = "startupProbe", "readinessProbe", "livenessProbe"
TABLES = ["users", "item: $(HOME)"]


def local_arguments(objects, component, folder, services):
    pod = pod_of(objects, component)
    [container] = pod["containers"]
    volumes = {each["name"] for each in pod["volumes"]}
    mounts = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}
    assert set(mounts.values()) == volumes
    ports = {each["name"]: each["containerPort"] for each in container.get("ports", ())}
    arguments = list(container["args"])
    for flag, port in ("--listen", "grpc"), ("--metrics-listen", "metrics"):
        if ports:
            arguments.remove(f"{flag}=0.0.0.0:{ports[port]}")  # `launch` picks free ports.

    def local(argument):
        assert "$(" not in argument.replace("$$", "")
        if found := re.fullmatch(r"--shard=dns:///(.*)\.ranking\.svc:(\d+)", argument):
            assert objects["Service", found[1]]["spec"]["ports"][0]["port"] == int(found[2])
            return f"--shard=dns:///{services[found[1]].address}"
        mount = rf"(^|=)({'|'.join(mounts)})"
        argument = re.sub(mount, lambda found: f"{found[1]}{folder / mounts[found[2]]}", argument)
        return argument.replace("$$", "$")

    return list(map(local, arguments))


def passing_probes(objects, component, address):
    """Those that a kubelet would count as passed."""
    [container] = pod_of(objects, component)["containers"]
    passing = []
    for probe in PROBES:
        assert container[probe]["httpGet"]["port"] == "metrics"
        try:
            with DIRECT.open(f"http://{address}{container[probe]['httpGet']['path']}", timeout=30):
                passing.append(probe)
        except urllib.error.HTTPError as error:
            error.close()
    return tuple(passing)


def start(stack, objects, component, folder, services):
    server = stack.enter_context(launch(*local_arguments(objects, component, folder, services)))
    assert passing_probes(objects, component, server.metrics_url.split("/")[2]) == PROBES
    return server


def fill_store(folder):
    tables = {name: Table(np.full((2, 1), at, np.float32)) for at, name in enumerate(TABLES)}
    publish(folder / "store", tables)


def look_up(client):
    features = [Feature(name) for name in TABLES]
    return client.lookup(features, {name: [[1]] for name in TABLES}).pooled.tolist()


def test_the_default_server_waits_unready_for_its_store(tmp_path):
    (tmp_path / "store").mkdir()
    objects, metrics = render({"drainDelaySeconds": 0}), free_address()
    arguments = local_arguments(objects, "server", tmp_path, {})
    ports = "--listen=127.0.0.1:0", f"--metrics-listen={metrics}"
    command = [sys.executable, "-m", "embank_server", *arguments, *ports]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    server = Server(subprocess.Popen(command, **pipes))
    try:
        wait_until(lambda: "waiting for the first import" in server.log(), START_TIMEOUT_S)
        assert passing_probes(objects, "server", metrics) == ("startupProbe", "livenessProbe")
        fill_store(tmp_path)
        server.wait_until_serving()
        assert passing_probes(objects, "server", metrics) == PROBES
        with Client(server.address) as client:
            assert look_up(client) == [[0, 1]]
    finally:
        server.stop()
    assert server.process.returncode == 0


def test_the_default_job_removes_erased_rows_from_the_read_only_store(tmp_path):
    objects, path = render({}), tmp_path / "store"
    path.mkdir()

    def on_disk():
        everything = b"".join(files(path).values())
        return {number for number in (7.5, 8.5) if vectors(number).tobytes() in everything}

    def run_job():
        done = CliRunner().invoke(main, local_arguments(objects, "upkeep", tmp_path, {}))
        assert done.exit_code == 0, done.output

    assert not any(
        each.get("readOnly") for each in pod_of(objects, "upkeep")["containers"][0]["volumeMounts"]
    )
    run_job()
    publish(path, {"users": Table(vectors(7.5, 8.5), keys=[7, 8])})
    save_retention(Store(path), Retention(days=0))
    erasing.erase(Store(path), erasing.Asked("users", [7]))
    assert on_disk() == {7.5, 8.5}
    run_job()
    assert on_disk() == {8.5}


def test_the_documented_shards_follow_the_documented_rollout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "store").symlink_to("models")
    publish("models", {"mon/user_age": Table(np.ones((1, 1)))})
    shards = yaml.safe_load(blocks("helm.md", "yaml")[0])["shards"]
    globs = {name: {"tables": shard["tables"]} for name, shard in shards.items()}
    objects = render({"shards": globs, "drainDelaySeconds": 0})
    exec(blocks("updates.md", "python")[0], {})
    monday, tuesday, switch, drops, *_ = blocks("updates.md", "sh")

    def first_rows(day, version):
        features = [Feature(name, table=f"{day}/{name}") for name in ("user_age", "movies")]
        return client.lookup(features, {"user_age": [[0]], "movies": [[0]]}, min_version=version)

    with ExitStack() as stack:
        services = {
            f"embank-shard-{name}": start(stack, objects, f"shard-{name}", tmp_path, {})
            for name in shards
        }
        router = start(stack, objects, "router", tmp_path, services)
        client = stack.enter_context(Client(router.address, timeout_s=60))
        publish("models", {"tue/user_age": Table(np.full((1, 1), 2.0))})
        for age, (day, script) in enumerate([("monday", monday), ("tuesday", tuesday + switch)], 1):
            Shell().run(script)
            reply = first_rows("live", version := Store("models").head())
            assert reply["user_age"].tolist() == [[age]]
            np.testing.assert_allclose(reply["movies"], np.load(f"{day}.npy")[:1], atol=0.02)
        Shell().run(drops)
        assert first_rows("tue", version + 1)["user_age"].tolist() == [[2]]
        with pytest.raises(NotFound):
            first_rows("mon", version + 1)


def test_shards_and_router_with_mutual_tls_and_tokens(tmp_path):
    fill_store(tmp_path)
    for volume in "tls", "tokens":
        (tmp_path / volume).mkdir()
    team = caller("team", read=TABLES[:1], write=TABLES[:1])
    others = caller("router", read=["*"]) + caller("w", read=["*"], write=["*"])
    for key, token in ("router", "router-secret"), ("access", team + others):
        (tmp_path / "tokens" / key).write_text(token)
    ca, name = trustme.CA(), "embank.ranking.svc"
    files = {each: tmp_path / "tls" / each for each in ("ca.crt", "tls.crt", "tls.key")}
    identity = ca.issue_cert(name)
    pems = ca.cert_pem, identity.cert_chain_pems[0], identity.private_key_pem
    for pem, path in zip(pems, files.values(), strict=True):
        pem.write_to_path(path)

    tokens = {"secretName": "keys", "accessKey": "access", "routerKey": "router"}
    objects = render(SHARDED | {"drainDelaySeconds": 0, "tokens": tokens})
    with ExitStack() as stack:
        services = {
            f"embank-{shard}": start(stack, objects, shard, tmp_path, {})
            for shard in ("shard-users", "shard-items")
        }
        router = start(stack, objects, "router", tmp_path, services)
        assert router.metric("embank_shard_tables") == 2
        tls = Tls(ca=files["ca.crt"], cert=files["tls.crt"], key=files["tls.key"], server_name=name)
        with Client(router.address, tls=tls, token="w-secret") as client:
            assert look_up(client) == [[0, 1]]
            client.upsert({name: ([1], [[7.0]]) for name in TABLES})
            assert look_up(client) == [[7, 7]]
        with Client(router.address, tls=tls, token="team-secret") as client:
            assert list(client.tables()) == [TABLES[0]]
            version = client.upsert({TABLES[0]: ([1], [[8.0]])})
            assert client.rows(TABLES[0], [1]).tolist() == [[8]]
            with pytest.raises(NotFound):
                look_up(client)
        assert describe(Store(tmp_path / "store").header(version))["callers"] == ["team"]
        assert sum(each.metric("embank_caller_ids_total") for each in services.values()) >= 1
