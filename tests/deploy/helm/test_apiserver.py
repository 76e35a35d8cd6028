"""A real kube-apiserver, with no node behind it, accepts the chart under the restricted level."""

import http.client
import json
import secrets
import ssl
import subprocess
from contextlib import ExitStack, closing, suppress

import pytest
import trustme

from harness.servers import wait_until
from harness.tools import tool
from tests.deploy.helm.chart import EVERYTHING, IN_A_BUCKET, helm, strings_as
from tests.server.router.clusters import free_address


class ApiServer:
    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        self._address, self._token = free_address(), secrets.token_hex()
        ca = trustme.CA()
        ca.cert_pem.write_to_path(folder / "ca.pem")
        identity = ca.issue_cert("127.0.0.1")
        identity.cert_chain_pems[0].write_to_path(cert := folder / "cert.pem")
        identity.private_key_pem.write_to_path(key := folder / "key.pem")
        (folder / "tokens").write_text(f"{self._token},test,1,system:masters\n")
        etcd = f"http://{free_address()}"
        self.run(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://{free_address()}",
        )
        process = self.run(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self._address.partition(':')[2]}",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=TaintNodesByCondition",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--tls-cert-file={cert}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder / 'tokens'}",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        wait_until(lambda: process.poll() is not None or self.has("/readyz"), 120)
        assert process.poll() is None, (folder / "kube-apiserver.log").read_text()

    def run(self, program, *flags):
        log = self._stack.enter_context((self._folder / f"{program}.log").open("w"))
        process = subprocess.Popen([tool(program), *flags], stdout=log, stderr=log)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def request(self, path, body=None):
        """The status and the text."""
        trust = ssl.create_default_context(cafile=self._folder / "ca.pem")
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        with closing(http.client.HTTPSConnection(self._address, context=trust)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def has(self, path):
        with suppress(ConnectionError):
            return self.request(path)[0] == 200

    def create(self, path, body):
        status, text = self.request(path, body)
        assert status == 201, text

    def helm_flags(self):
        """A configuration of its own, so that no other cluster can be reached."""
        cluster = {
            "server": f"https://{self._address}",
            "certificate-authority": str(self._folder / "ca.pem"),
        }
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (path := self._folder / "kubeconfig").touch(0o600)
        path.write_text(json.dumps(config))
        return (
            f"--kubeconfig={path}",
            "--kube-context=test",
            f"--kube-apiserver={cluster['server']}",
        )


def define_without_schema(api, kind):
    """Stands for one of the Prometheus Operator's definitions."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    wait_until(lambda: api.has(f"/apis/{group}/v1/{plural}"))


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        yield ApiServer(stack, folder)


def test_every_object_and_pod_is_accepted_under_the_restricted_level(api):
    for kind in "ServiceMonitor", "PrometheusRule":
        define_without_schema(api, kind)
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    api.create("/api/v1/namespaces", {"metadata": {"name": "ranking", "labels": restricted}})
    for release, values in ("plain", {}), ("full", EVERYTHING), ("bucket", IN_A_BUCKET):
        installed = helm("install", release, values, "--namespace=ranking", *api.helm_flags())
        assert (installed.returncode, installed.stderr) == (0, "")

    # The level is enforced on pods, which no controller is here to create.
    pods = "/api/v1/namespaces/ranking/pods?fieldValidation=Strict"
    deployments = json.loads(api.request("/apis/apps/v1/namespaces/ranking/deployments")[1])
    assert len(deployments["items"]) == 7
    for deployment in deployments["items"]:
        spec = deployment["spec"]["template"]["spec"]
        api.create(pods, {"metadata": {"name": deployment["metadata"]["name"]}, "spec": spec})
    job = json.loads(
        api.request("/apis/batch/v1/namespaces/ranking/cronjobs/plain-embank-upkeep")[1]
    )
    spec = job["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    api.create(pods, {"metadata": {"name": "upkeep"}, "spec": spec})
    del spec["securityContext"]
    status, text = api.request(pods, {"metadata": {"name": "control"}, "spec": spec})
    assert status == 403 and "violates PodSecurity" in text

    recreate = {"strategy": {"type": "Recreate"}}
    numbers = strings_as(20261227) | {"server": recreate}
    for action, release, namespace, values in (
        ("upgrade", "plain", "ranking", {"server": recreate}),
        ("install", "2026.12", "default", numbers),
    ):
        done = helm(action, release, values, f"--namespace={namespace}", *api.helm_flags())
        assert (done.returncode, done.stderr) == (0, "")
    upgraded = api.request("/apis/apps/v1/namespaces/ranking/deployments/plain-embank-server")[1]
    assert json.loads(upgraded)["spec"]["strategy"] == {"type": "Recreate"}


def test_the_scheduler_puts_a_new_pod_beside_the_old_only_if_the_volume_needs_it(api):
    def schedule(release, name):
        path = f"/apis/apps/v1/namespaces/nodes/deployments/{release}-embank-server"
        pod = json.loads(api.request(path)[1])["spec"]["template"]
        pod["metadata"]["name"] = name = f"{release}-{name}"
        pod["spec"]["volumes"][1] = {"name": "store", "emptyDir": {}}  # Nothing here binds a claim.
        api.create(pods, pod)
        return wait_until(
            lambda: json.loads(api.request(f"{pods}/{name}")[1])["spec"].get("nodeName")
        )

    pods, room = "/api/v1/namespaces/nodes/pods", {"cpu": "64", "memory": "256Gi", "pods": "100"}
    api.create("/api/v1/namespaces", {"metadata": {"name": "nodes"}})
    for node in "abc":
        metadata = {"name": node, "labels": {"kubernetes.io/hostname": node}}
        api.create("/api/v1/nodes", {"metadata": metadata, "status": {"allocatable": room}})
    api.run("kube-scheduler", api.helm_flags()[0], "--secure-port=0", "--leader-elect=false")
    for release, mode, nodes in ("own", None, 1), ("once", "Once", 1), ("many", "Many", 3):
        if mode:
            spec = {
                "accessModes": [f"ReadWrite{mode}"],
                "resources": {"requests": {"storage": "1"}},
            }
            claim = {"metadata": {"name": release}, "spec": spec}
            api.create("/api/v1/namespaces/nodes/persistentvolumeclaims", claim)
        values = {"store": {"existingClaim": release if mode else ""}}
        assert not helm("install", release, values, "--namespace=nodes", *api.helm_flags()).stderr
        assert len({schedule(release, name) for name in ("old", "new", "third")}) == nodes
