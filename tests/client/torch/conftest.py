import copy
import itertools

import pytest
import torch

from embank import Client
from embank.torch import offload
from embank_server import Table, publish
from embank_server.store.reader import Store
from harness.servers import serve
from tests.client.tables import ROWS
from tests.server.importers.conftest import Importer

LAYERS = torch.nn.Embedding | torch.nn.EmbeddingBag
PREFIXES = (f"model{number}/" for number in itertools.count())


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "store"
    publish(path, {"dense": Table(ROWS)})
    return path


@pytest.fixture(scope="package")
def server(store):
    with serve(store, "--allow-writes") as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.address, timeout_s=120) as client:
        yield client


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def imported(store, client, tmp_path):
    """Saves a model's checkpoint and imports it. Returns the prefix, once the server has it."""

    def run(model, *flags):
        prefix = next(PREFIXES)
        torch.save(model.state_dict(), tmp_path / "checkpoint.pt")
        Importer(store).output(tmp_path / "checkpoint.pt", "--prefix", prefix, *flags)
        client.tables(min_version=Store(store).head())
        return prefix

    return run


@pytest.fixture
def offloaded(imported, client):
    """An offloaded copy of a model with plain layers."""

    def run(model, **options):
        tables = [key for key, each in model.named_modules() if isinstance(each, LAYERS)]
        flags = [f"--tensor={key}.weight" if key else "--tensor=weight" for key in tables]
        prefix = imported(model, *flags, "--ids", "none")
        return offload(copy.deepcopy(model), client, prefix=prefix, **options)

    return run


@pytest.fixture
def requests(client, monkeypatch):
    """The features of each lookup that the client makes."""
    made, lookup = [], client.lookup

    def noting(features, *args, **kwargs):
        made.append(features)
        return lookup(features, *args, **kwargs)

    monkeypatch.setattr(client, "lookup", noting)
    return made
