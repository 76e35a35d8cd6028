import numpy as np
import pytest

from embank_server import Table, publish


@pytest.fixture
def on_each_transport(transport, monkeypatch):
    monkeypatch.setenv("EMBANK_TRANSPORT", transport)


@pytest.fixture
def store(tmp_path):
    publish(tmp_path / "store", {"t": Table(np.arange(8, dtype=np.float32).reshape(4, 2))})
    return tmp_path / "store"
