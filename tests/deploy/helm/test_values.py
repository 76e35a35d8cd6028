import json
import re

import pytest
import yaml

from tests.deploy.helm.chart import (
    CHART,
    EVERYTHING,
    IN_A_BUCKET,
    MONITORING,
    RANKERS,
    SHARDED,
    helm,
    pod_of,
    render,
    strings_as,
)


def test_the_default_is_one_read_only_server():
    objects = render({})
    assert sorted(objects) == [
        ("CronJob", "embank-upkeep"),
        ("Deployment", "embank-server"),
        ("NetworkPolicy", "embank"),
        ("PersistentVolumeClaim", "embank-store"),
        ("Service", "embank"),
        ("Service", "embank-server"),
        ("ServiceAccount", "embank"),
    ]
    pod = pod_of(objects, "server")
    assert all(each.get("readOnly") for each in pod["containers"][0]["volumeMounts"][1:])
    assert pod["enableServiceLinks"] is False


def test_a_bucket_needs_no_claim_and_routers_get_no_credentials():
    objects = render(IN_A_BUCKET)
    assert not any(kind == "PersistentVolumeClaim" for kind, _ in objects)
    annotations = objects["ServiceAccount", "embank"]["metadata"]["annotations"]
    assert annotations == IN_A_BUCKET["serviceAccount"]["annotations"]
    [shard], [router] = (pod_of(objects, each)["containers"] for each in ("shard-users", "router"))
    assert shard["env"] == [{"name": "AWS_REGION", "value": "eu-west-1"}]
    assert shard["envFrom"] == [{"secretRef": {"name": "7"}}]
    assert not router["env"] and "envFrom" not in router


def test_other_namespaces_reach_only_what_is_opened_to_them():
    def peers(objects, component, port):
        labels = objects["Deployment", f"embank-{component}"]["spec"]["selector"]["matchLabels"]
        policies = [each["spec"] for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
        own = [
            each
            for each in policies
            if each["podSelector"]["matchLabels"].items() <= labels.items()
        ]
        rules = [
            rule for each in own for rule in each["ingress"] if {"port": port} in rule["ports"]
        ]
        return [peer for rule in rules for peer in rule["from"]] if own else "anyone"

    namespace, default, opened = {"podSelector": {}}, render({}), render(EVERYTHING)
    assert peers(default, "server", 50051) == peers(default, "server", 9464) == [namespace]
    assert peers(opened, "router", 50051) == [namespace, RANKERS]
    assert peers(opened, "shard-users", 50051) == [namespace]
    assert peers(opened, "shard-users", 9464) == [namespace, MONITORING]
    assert peers(render({"networkPolicy": {"enabled": False}}), "server", 50051) == "anyone"


@pytest.mark.parametrize(
    ("cache", "limits", "size_bytes"),
    [
        ({"emptyDir": {"sizeLimit": "100Gi"}}, {}, 100 << 30),
        ({"emptyDir": {"sizeLimit": "1.5G"}}, {"ephemeral-storage": "1Ti"}, 15 * 10**8),
        ({"emptyDir": {"sizeLimit": 2 * 10**9}}, {}, 2 * 10**9),
        ({}, {"ephemeral-storage": "500Mi"}, 500 << 20),
        ({"hostPath": {"path": "/cache"}}, {"ephemeral-storage": "500Mi"}, None),
        ({}, {}, None),
    ],
)
def test_the_cache_stays_under_the_size_at_which_its_pod_is_evicted(cache, limits, size_bytes):
    store = {"s3": {"url": "s3://models", "cacheVolume": cache}}
    objects = render({"store": store, "server": {"resources": {"limits": limits}}})
    [container] = pod_of(objects, "server")["containers"]
    flags = [each for each in container["args"] if each.startswith("--max-cache-bytes")]
    assert flags == ([f"--max-cache-bytes={size_bytes // 10 * 9}"] if size_bytes else [])
    has_scratch = {"name": "scratch", "mountPath": "/cache/scratch"} in container["volumeMounts"]
    assert has_scratch == ("emptyDir" in cache)


@pytest.mark.parametrize(
    ("store", "one_node"),
    [
        ({}, True),
        ({"claim": {"accessModes": ["ReadWriteMany"]}}, False),
        ({"existingClaim": "tables", "oneNode": True}, True),
        ({"s3": {"url": "s3://models"}}, False),
    ],
)
def test_pods_that_share_one_nodes_volume_stay_together_and_can_leave_it(store, one_node):
    values = {"store": store, "server": {"replicas": 2}, "upkeep": {"enabled": True}}
    objects = render(values | {"shards": {"a": {"tables": ["*"]}}})
    for component in "shard-a", "upkeep":
        assert ("podAffinity" in pod_of(objects, component)["affinity"]) == one_node
    assert (("PodDisruptionBudget", "embank-shard-a") in objects) != one_node
    assert not pod_of(objects, "router")["affinity"]


def test_services_and_budgets_select_their_own_pods():
    objects = render(EVERYTHING)
    pods = {
        name: each["spec"]["template"]["metadata"]["labels"]
        for (kind, name), each in objects.items()
        if kind == "Deployment"
    }

    def selected(labels):
        return [name for name, own in pods.items() if labels.items() <= own.items()]

    assert selected(objects["Service", "embank"]["spec"]["selector"]) == ["embank-router"]
    assert len(pods) == 3
    for name in pods:
        service, budget = (
            objects[kind, name]["spec"] for kind in ("Service", "PodDisruptionBudget")
        )
        assert service["clusterIP"] == "None"
        assert (
            selected(service["selector"]) == selected(budget["selector"]["matchLabels"]) == [name]
        )
        scaled = ("HorizontalPodAutoscaler", name) in objects
        assert ("replicas" in objects["Deployment", name]["spec"]) != scaled


def test_a_shard_overrides_the_server_values_for_itself_alone():
    values = EVERYTHING | {"server": {"gpus": 1}}
    values["shards"] = values["shards"] | {"cold": {"tables": ["old/*"], "gpus": 0}}
    objects = render(values)
    for shard, gpus, device in (
        ("items", 2, "cuda:0,cuda:1"),
        ("users", 1, "cuda:0"),
        ("cold", 0, "cpu"),
    ):
        [container] = pod_of(objects, f"shard-{shard}")["containers"]
        assert container["resources"].get("limits", {}).get("nvidia.com/gpu", 0) == gpus
        assert f"--device={device}" in container["args"]


def test_a_shard_with_partitions_is_a_deployment_for_each_share():
    objects = render(
        {"shards": {"old": {"partitions": 2}, "new": {"partitions": "3", "tables": ["t"]}}}
    )
    places = [("new", at, 3) for at in range(3)] + [("old", at, 2) for at in range(2)]
    addresses = []
    for name, index, count in places:
        component = f"shard-{name}-{index}-of-{count}"
        arguments = pod_of(objects, component)["containers"][0]["args"]
        assert f"--partition={index}/{count}" in arguments
        assert ("--tables=t" in arguments) == (name == "new")
        assert ("Service", f"embank-{component}") in objects
        addresses.append(f"--shard=dns:///embank-{component}.ranking.svc:50051")
    assert pod_of(objects, "router")["containers"][0]["args"][1:6] == addresses


def test_each_gpu_gets_a_worker_and_a_rollout_needs_no_spare_one():
    patient = {"rollingUpdate": {"maxUnavailable": 0}}
    shards = {"cpu": {}, "gpu": {"gpus": 2}, "spare": {"gpus": 1, "strategy": patient}}
    objects = render({"shards": {name: own | {"tables": [name]} for name, own in shards.items()}})
    for shard, workers, unavailable in ("cpu", 1, 0), ("gpu", 2, 1), ("spare", 1, 0):
        strategy = objects["Deployment", f"embank-shard-{shard}"]["spec"]["strategy"]
        assert strategy == {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": unavailable}}
        assert f"--workers={workers}" in pod_of(objects, f"shard-{shard}")["containers"][0]["args"]


def test_the_rules_are_those_of_the_rule_file():
    rules = yaml.safe_load((CHART / "files/alerts.yaml").read_bytes())
    assert render(EVERYTHING)["PrometheusRule", "embank"]["spec"] == rules


@pytest.mark.parametrize("value", [20261227, 0, 1.5, True, False, "1e5"])
def test_a_string_may_be_written_as_a_number_or_a_boolean(value):
    text = json.dumps(value).strip('"')
    objects = render(strings_as(value))
    assert objects == render(strings_as(text))
    [container] = pod_of(objects, "shard-7")["containers"]
    assert container["image"] == f"{text}:{text}"
    assert {f"--tables={text}", text} <= set(container["args"])


def test_numbers_from_set_and_flags_of_ones_own():
    flags = "--set", "image.tag=20261227093000123,server.extraArgs={--io-threads,4}"
    text = helm("template", "embank", {"global": {"a": 1}}, *flags).stdout
    assert 'image: "embank:20261227093000123"' in text
    assert re.search(r'- "--io-threads"\s+- "4"', text)


def test_releases_that_differ_by_a_dot_get_names_of_their_own():
    assert not render({}, "a.b").keys() & render({}, "a-b").keys()


def test_the_longest_names_fit():
    objects = render({"shards": {"s" * 20: {"tables": ["*"]}}}, release="r" * 53)
    assert max(len(name) for _, name in objects) <= 63


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"shards": {"Users": {"tables": ["u"]}}}, "lower-case letters"),
        ({"server": {"partitions": 2}}, "a value of one of the shards"),
        ({"shards": {"a": {"partitions": 1}, "a-0-of-1": {"tables": ["u"]}}}, "is named"),
        ({"shards": {"users": {"tables": "u*"}}}, "/shards/users/tables"),
        ({"shards": {"users": {"replicas": 2}}}, "shards.users.tables must list"),
        ({"shards": {"users": {"tables": ["u"], "replica": 2}}}, "'replica' not allowed"),
        ({"replicas": 2}, "'replicas' not allowed"),
        ({"server": {"autoscaling": {"enable": True}}}, "'enable' not allowed"),
        ({"allowAnonymousWrites": "false"}, "/allowAnonymousWrites"),
        ({"image": {"tag": 2**53 + 1}}, "tag: YAML has read"),
        ({"allowWrites": True}, "allowWrites needs"),
        (SHARDED | {"tokens": SHARDED["tokens"] | {"accessKey": "a"}}, "does not go with"),
        ({"service": {"type": "LoadBalancer"}}, "needs networkPolicy.callers"),
        ({"store": {"claim": {"accessModes": ["ReadWriteOncePod"]}}}, "is ReadWriteOncePod"),
        ({"tokens": {"secretName": "keys"}}, "goes together with"),
        ({"tls": {"requireClientCertificates": True}}, "needs tls.secretName"),
        (SHARDED | {"tokens": SHARDED["tokens"] | {"routerKey": ""}}, "needs tokens.routerKey"),
        ({"store": {"existingClaim": "a", "volume": {"emptyDir": {}}}}, "exclude each other"),
        ({"store": {"s3": {"url": "s3://models"}, "subPath": "a"}}, "store.s3.url excludes"),
        ({"store": {"s3": {"region": "eu-west-1"}}}, "need store.s3.url"),
    ],
)
def test_values_that_cannot_work_are_refused(values, cause):
    assert cause in helm("template", "embank", values).stderr
