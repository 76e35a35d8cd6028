"""Flushes that are too large for one commit."""

import tracemalloc

import numpy as np
import pytest
import torch

from embank import Client
from embank_server import StoreError
from embank_server.store.reader import Store
from embank_server.training import Publisher
from harness.servers import serve
from tests.server.training.models import ROWS, Plain, assert_stored, start


def test_the_parts_fit_the_limit_and_only_the_last_has_the_metadata(site):
    model, ids = Plain(), list(range(ROWS))
    model.tags = torch.nn.Embedding(30, 100)  # One of its rows is over the limit.
    publisher, _ = start(site, model, keys={"items.weight": ids}, max_commit_bytes=300)
    store = Store(site.store)
    before = store.head()
    ids[:] = range(50, 50 + ROWS)
    model.tags.weight.data += 1
    with pytest.raises(ValueError, match="metadata"):
        publisher.flush(metadata={"step": 1})
    version = publisher.flush(metadata={"step": "1"})
    assert_stored(site, version, model.items.weight, ids=ids)
    assert_stored(site, version, model.tags.weight, "tags.weight")
    *parts, last = map(store.commit, range(before + 1, version + 1))
    assert last.metadata == [{"step": "1"}]
    assert len(parts) > 30 and all(part.metadata == [{"flush": "unfinished"}] for part in parts)
    assert all(sum(each.size_bytes for each in part.changes.values()) < 500 for part in parts)


def test_a_flush_finds_the_size_that_a_server_takes(tmp_path, transport):
    model = torch.nn.Embedding(3000, 64)
    Publisher(model, tmp_path / "store").publish()
    flags = "--allow-writes", "--max-request-bytes", "100000"
    with (
        serve(tmp_path / "store", *flags, env={"EMBANK_TRANSPORT": transport}) as server,
        Client(server.address) as client,
    ):
        publisher = Publisher(model, client)
        publisher.resume()
        model.weight.data += 1
        assert 8 <= publisher.flush() - 1 <= 16
        np.testing.assert_array_equal(client.rows("weight", range(3000)), model.weight.detach())


def test_memory_does_not_grow_with_the_values_that_changed(tmp_path):
    model = torch.nn.Embedding(40_000, 128)
    publisher = Publisher(model, tmp_path, max_commit_bytes=1 << 20)
    publisher.publish()
    model.weight.data[0] += 1
    publisher.flush()
    model.weight.data += 1
    tracemalloc.start()
    publisher.flush()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.weight.nbytes / 3


@pytest.mark.parametrize("through_client", [False, True])
def test_a_row_that_is_not_finite_is_named_and_loses_nothing(site, client, through_client):
    model, options = Plain(), {"client": client} if through_client else {}
    publisher = Publisher(model, site.store, prefix=site.prefix, **options)
    client.tables(min_version=publisher.publish())
    model.items.weight.data[[3, 70]] += torch.tensor([[1], [torch.inf]])
    with pytest.raises(StoreError, match="the model's row 70 holds NaN or infinity"):
        publisher.flush()
    model.items.weight.data[70] = 0
    assert_stored(site, publisher.flush(), model.items.weight)
