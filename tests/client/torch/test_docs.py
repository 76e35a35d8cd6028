"""The guide's examples, from top to bottom."""

import re
import shlex

import pytest
import torch
from click.testing import CliRunner

from embank_server.cli import main
from embank_server.store.reader import Store
from harness.servers import ROOT


@pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")
def test_the_models_page(store, server, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "store").symlink_to(store)
    page = (ROOT / "docs/models.md").read_text("utf-8").replace("localhost:50051", server.address)
    variables = {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, variables)
            monkeypatch.setattr("builtins.Ranker", variables["Ranker"], raising=False)  # To pickle.
            continue
        importing, serving = code.splitlines()
        assert CliRunner().invoke(main, shlex.split(importing)[1:]).exit_code == 0
        assert serving == "embank-server serve store"
        client.tables(min_version=Store(store).head())
    with variables["client"]:
        loaded = torch.export.load("ranker.pt2").module()
        torch.testing.assert_close(loaded(*variables["batch"]), variables["before"])
