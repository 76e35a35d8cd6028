"""The examples in docs/s3.md, with the tests' own bucket in the place of `models`."""

import re
import shlex

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

from embank import Client
from embank_server.cli import main
from embank_server.store.reader import Store
from harness.servers import ROOT, launch
from tests.deploy.helm.chart import pod_of, render
from tests.deploy.helm.test_commands import local_arguments
from tests.server.store.contents import overwrite


@pytest.mark.slow
def test_the_page_from_top_to_bottom(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("genres.npy", np.ones((2, 4), np.float32))
    overwrite(bucket / "exports/genres.npy", (tmp_path / "genres.npy").read_bytes())
    page = (ROOT / "docs/s3.md").read_text(encoding="utf-8").replace("s3://models", str(bucket))
    blocks = re.findall(r"```(python|sh|yaml)\n(.*?)```", page, re.DOTALL)
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        for _, *arguments in map(shlex.split, code.splitlines() if language == "sh" else []):
            result = CliRunner().invoke(main, arguments)
            assert result.exit_code == 0, result.output
    assert Store("backup").head() == Store(bucket / "moved").head() == 3

    [values] = (yaml.safe_load(code) for language, code in blocks if language == "yaml")
    objects = render(values | {"drainDelaySeconds": 0})
    volumes = pod_of(objects, "server")["volumes"]
    assert {"name": "cache", "emptyDir": {"sizeLimit": "100Gi"}} in volumes
    arguments = local_arguments(objects, "server", tmp_path, {})
    with launch(*arguments) as server, Client(server.address) as client:
        assert client.rows("genres", [1]).tolist() == client.rows("movies", [31]).tolist()
    assert len(list(tmp_path.glob("cache/*/*.safetensors"))) == 2
