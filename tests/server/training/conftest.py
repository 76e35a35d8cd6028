from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from embank import Client
from embank_server import Table, publish
from harness.servers import serve
from tests.server.store.conftest import bucket, s3  # noqa: F401


@dataclass(frozen=True)
class Site:
    """A served store, and a prefix that no other test uses."""

    store: Path
    address: str
    prefix: str


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    store = tmp_path_factory.mktemp("publisher") / "store"
    publish(store, {"other": Table(np.eye(2))})
    with serve(store, "--allow-writes") as server:
        yield store, server.address


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def site(served, tmp_path):
    return Site(*served, f"{tmp_path.name}/")


@pytest.fixture
def client(site):
    with Client(site.address) as client:
        yield client
