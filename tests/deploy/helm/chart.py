"""The chart, and values that turn on all of it."""

import json
import subprocess

import yaml

from harness.servers import ROOT
from harness.tools import tool

CHART = ROOT / "deploy/helm/embank"

SHARDED = {
    "shards": {"users": {"tables": ["user*"]}, "items": {"tables": ["item: $(HOME)", "genres"]}},
    "allowWrites": True,
    "tls": {"secretName": "embank-tls", "requireClientCertificates": True},
    "tokens": {"secretName": "keys", "readKey": "read", "writeKey": "write", "routerKey": "router"},
}
RANKERS = {"namespaceSelector": {"matchLabels": {"team": "ranking"}}}
MONITORING = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
EVERYTHING = SHARDED | {
    "shards": {
        "users": {"tables": ["user*"], "replicas": 2, "autoscaling": {"enabled": True}},
        "items": {"tables": ["item*"], "replicas": 3, "gpus": 2, "workers": 2},
    },
    "router": {"autoscaling": {"enabled": True}},
    "image": {"pullSecrets": ["registry"]},
    "store": {"existingClaim": "tables", "subPath": "production"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "prometheusRule": {"enabled": True},
    "networkPolicy": {"callers": [RANKERS], "scrapers": [MONITORING]},
}
IN_A_BUCKET = SHARDED | {
    "store": {"s3": {"url": "s3://models/embank", "region": "eu-west-1", "secretName": 7}},
    "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/embank"}},
}


def strings_as(value):
    """Values with `value` wherever a string is free to be anything."""
    labels = {"day": value}
    variables = [{"name": "DAY", "value": value}]
    expression = {"key": "day", "operator": "In", "values": [value]}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}
    own = {
        "extraArgs": [value],
        "env": variables,
        "initContainers": [{"name": "first", "image": value, "args": [value], "env": variables}],
        "podAnnotations": labels,
        "nodeSelector": labels,
        "tolerations": [{"key": value, "value": value}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
    }
    return {
        "image": {"repository": value, "tag": value, "pullSecrets": [value]},
        "store": {"subPath": value, "claim": {"storageClassName": value}},
        "router": own,
        "shards": {7: own | {"tables": [value]}, "labels": {"tables": [value]}},
        "allowWrites": True,
        "tls": {"secretName": value, "serverName": value},
        "tokens": dict.fromkeys(["secretName", "readKey", "writeKey", "routerKey"], value),
        "networkPolicy": {"callers": [{"namespaceSelector": {"matchLabels": labels}}]},
        "upkeep": {"enabled": True, "env": variables},
        "service": {"annotations": labels},
        "serviceMonitor": {"enabled": True, "labels": labels},
        "prometheusRule": {"enabled": True, "labels": labels},
    }


def helm(action, release, values, *flags):
    command = [tool("helm"), action, release, CHART, "--values", "-", *flags]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values, release="embank"):
    """The objects by kind and name."""
    rendered = helm("template", release, values, "--namespace", "ranking")
    assert rendered.returncode == 0, rendered.stderr
    objects = filter(None, yaml.safe_load_all(rendered.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pod_of(objects, component):
    if component == "upkeep":
        return objects["CronJob", "embank-upkeep"]["spec"]["jobTemplate"]["spec"]["template"][
            "spec"
        ]
    return objects["Deployment", f"embank-{component}"]["spec"]["template"]["spec"]
