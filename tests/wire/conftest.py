import numpy as np
import pytest

from embank_server import Table, publish
from harness.servers import serve


@pytest.fixture(scope="module")
def store(tmp_path_factory, transport):
    """Each row of `movies` spans 0 to 255, so that its codes are its values."""
    path = tmp_path_factory.mktemp(transport) / "store"
    movies = Table(np.float32([[0, 255], [255, 0]]), keys=[31, 1029], format="uint8")
    genres = Table(np.float32([[0, 0], [1, 2], [3, 4], [5, 7]]))
    publish(path, {"movies": movies, "genres": genres})
    return path


@pytest.fixture(scope="module")
def server(store, transport):
    with serve(store, "--allow-writes", env={"EMBANK_TRANSPORT": transport}) as running:
        yield running
