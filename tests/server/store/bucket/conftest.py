import pytest

from embank_server import Table, publish
from embank_server.store.reader import Store
from harness.s3 import Proxy, environment
from tests.server.store.contents import vectors


@pytest.fixture
def proxy(s3, bucket):
    """Whatever opens the bucket from now on goes through it."""
    with Proxy(s3.port) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", environment(proxy.port)["AWS_ENDPOINT_URL"])
        yield proxy


@pytest.fixture
def store(bucket, proxy):
    publish(bucket, {"t": Table(vectors(0, 1))})
    return Store(bucket)
