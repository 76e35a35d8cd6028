"""Routers and shards as real processes."""

import socket

from harness.servers import launch


def route(*shards, flags=()):
    return launch("route", *(word for shard in shards for word in ("--shard", shard)), *flags)


def only(*globs):
    return [word for glob in globs for word in ("--tables", glob)]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"
