"""Offloaded models in files, and in a process that has only torch and the SDK."""

import copy
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
import trustme
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from embank import Client, EmbankError, Tls
from embank.torch import offload, operators
from embank.torch.connections import Connection, client_named
from embank.torch.reads import Plan, Read
from embank_server import Table, publish
from harness.servers import serve

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")

TOKEN = "not-to-be-saved"
LOADER = """
import sys
sys.modules.update(torchrec=None, embank_server=None, embank_kernels=None, numba=None)
import torch

ids, expected = torch.load("oracle.pt")
model = torch.load("model.pt", weights_only=False)
torch.testing.assert_close(model(ids), expected)
torch.testing.assert_close(torch.export.load("model.pt2").module()(ids), expected)
"""


def test_another_process_loads_it_and_brings_its_own_token(tmp_path):
    model = nn.Sequential(nn.Embedding(5000, 8), nn.Linear(8, 2))
    ids = torch.randint(5000, (3, 4))
    torch.save((ids, model(ids)), tmp_path / "oracle.pt")
    publish(tmp_path / "store", {"0.weight": Table(model[0].weight.detach())})
    (tmp_path / "token").write_text(TOKEN)
    with serve(tmp_path / "store", "--read-tokens", tmp_path / "token") as server:
        with Client(server.address, token=TOKEN, timeout_s=120) as client:
            offload(model, client)
            assert_close(copy.deepcopy(model)(ids), model(ids))
            torch.save(model, tmp_path / "model.pt")
            torch.export.save(torch.export.export(model, (ids,)), tmp_path / "model.pt2")
        with pytest.raises(EmbankError, match="closed"):
            model(ids)
        for name in "model.pt", "model.pt2":
            saved = (tmp_path / name).read_bytes()
            assert server.address.encode() in saved and TOKEN.encode() not in saved
            assert len(saved) < 5000 * 8
        env = os.environ | {"EMBANK_TOKEN": TOKEN}
        subprocess.run([sys.executable, "-c", LOADER], check=True, cwd=tmp_path, env=env)


def test_a_loaded_model_keeps_to_tls(tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    given = Client("localhost:1", tls=Tls(ca=tmp_path / "ca.pem", server_name="bank"))
    loaded = client_named(pickle.loads(pickle.dumps(Connection.through(given))).name)
    assert loaded is not given
    assert loaded._tls == Tls(ca=str(tmp_path / "ca.pem"), server_name="bank")


def test_a_tracer_records_the_lookup_and_not_its_result(offloaded):
    layer, ids = nn.Embedding(9, 4), torch.arange(9)
    traced = make_fx(offloaded(layer))(ids)
    assert_close(traced(ids.flip(0)), layer(ids.flip(0)))


@pytest.mark.slow
def test_the_operators_tell_their_shapes_and_gradients(client):
    connection = Connection.through(client)
    ids, offsets = torch.arange(9), torch.tensor([0, 2, 2, 5, 9])

    features = [{"name": name, "table": "dense", "dim": 5} for name in "ab"]
    rows = Plan(json.dumps(features[:1]), torch.bfloat16)
    bags = Plan(json.dumps(features), torch.float32, "bounds", True, keys=(1, 0), key_count=2)
    weights = torch.rand(9, requires_grad=True)
    for reads in [
        [Read(rows, [ids.view(3, 3)]), Read(rows, [offsets])],
        [Read(bags, [ids, offsets, weights], [1, 3]), Read(bags, [ids, offsets, weights])],
    ]:
        torch.library.opcheck(operators.lookup, (connection.name, None, *operators.pack(reads)))
