"""The examples in docs/teams.md."""

import re
import shlex

import numpy as np
import pytest
import yaml

from embank import AccessDenied, Client, NotFound
from embank_server import Table, publish
from harness.servers import ROOT, serve
from tests.deploy.helm.chart import SHARDED, render

TEXT = (ROOT / "docs/teams.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", TEXT, re.DOTALL))


def test_the_file_the_command_and_the_calls(tmp_path):
    names = "ads/users", "common/places", "search/documents"
    publish(tmp_path / "store", {name: Table(np.ones((9, 2), np.float32)) for name in names})
    (tmp_path / "access.toml").write_text(BLOCKS["toml"])
    words = shlex.split(BLOCKS["sh"].removeprefix("embank-server serve"))
    with serve(*(tmp_path / w if (tmp_path / w).exists() else w for w in words)) as server:
        exec(BLOCKS["python"].replace("127.0.0.1:50051", server.address), {})
        with Client(server.address, token="ads-secret") as ads:
            assert ads.rows("ads/users", [7, 8], min_version=3).tolist() == [[0.5, 0.5], [0, 0]]
            with pytest.raises(NotFound):
                ads.rows("search/documents", [7])
            with pytest.raises(AccessDenied):
                ads.erase("*/users", [8])
        with Client(server.address, token="search-secret") as search:
            assert list(search.tables()) == ["common/places", "search/documents"]


def test_the_helm_values():
    rendered = str(render({"shards": SHARDED["shards"]} | yaml.safe_load(BLOCKS["yaml"])))
    assert rendered.count("--access=/etc/embank/tokens/access.toml") == 1 + len(SHARDED["shards"])
