"""`resume()` takes over a table only if it holds the model's values."""

import numpy as np
import pytest
import torch

from embank_server import StoreError, Table, alias, erase, publish, upsert
from embank_server.store.reader import Store
from embank_server.training import Publisher
from tests.server.training.models import RAW_IDS, ROWS, Plain, assert_stored

IDS = RAW_IDS[:ROWS].numpy()


@pytest.fixture(params=["store", "client"])
def resume(request, site, client):
    def resume(model, keys=None):
        client.tables(min_version=Store(site.store).head())
        store = site.store if request.param == "store" else client
        keys = None if keys is None else {"items.weight": keys}
        publisher = Publisher(model, store, prefix=site.prefix, keys=keys)
        publisher.resume()
        return publisher

    return resume


def put(site, rows, **options):
    table = Table(rows, **options)
    publish(site.store, {site.prefix + "items.weight": table}, replace=True, strict=False)


def next_flush(site, publisher):
    [change] = Store(site.store).commit(publisher.flush()).changes.values()
    return sorted(change.ids)


def test_another_shape_or_other_values_are_refused(site, resume):
    model = Plain()
    rows = model.items.weight.detach().numpy()
    with pytest.raises(StoreError, match="no table"):
        resume(model)
    one_bit = rows.copy()
    one_bit.view(np.int32)[100, 4] ^= 1
    for stored, message in [
        (rows[:100], r"dense with 100 rows.*dense with 101 rows"),
        (one_bit, "other values than the model, as in the model's row 100"),
        (rows * 0, "none of the model's rows"),
    ]:
        put(site, stored)
        with pytest.raises(StoreError, match=message):
            resume(model)


@pytest.mark.parametrize("format", ["fp16", "uint8", "uint4", "fp8_e4m3"])
def test_a_table_is_compared_in_its_own_format(site, client, resume, format):
    model, name = Plain(), site.prefix + "items.weight"
    put(site, model.items.weight, format=format, partitions=2)
    nearest = client.rows(name, range(ROWS), min_version=Store(site.store).head())
    assert next_flush(site, resume(model)) == []
    with pytest.raises(StoreError, match="other values"):
        resume(Plain())
    if format != "fp16":
        put(site, model.items.weight, format=format, rounding="stochastic", seed=1)
        served = client.rows(name, range(ROWS), min_version=resume(model).flush())
        np.testing.assert_array_equal(served, nearest)


@pytest.mark.parametrize("ids", [None, IDS], ids=["dense", "keyed"])
def test_erased_rows_are_no_difference(site, resume, ids):
    model = Plain()
    put(site, model.items.weight, keys=ids)
    erase(site.store, f"{site.prefix}*", [7 if ids is None else ids[7]])
    assert next_flush(site, resume(model, ids)) == []


def test_a_keyed_table_may_lack_ids_but_have_no_others(site, resume):
    model, name = Plain(), site.prefix + "items.weight"
    put(site, model.items.weight.flip(0)[1:], keys=IDS[::-1][1:], partitions=3)
    publisher = resume(model, IDS)
    assert next_flush(site, publisher) == [IDS[-1]]
    assert_stored(site, publisher.flush(), model.items.weight, ids=IDS)
    with pytest.raises(StoreError, match="other values"):
        resume(model, np.roll(IDS, 1))
    upsert(site.store, {name: ([5], np.ones((1, 5)))})
    with pytest.raises(StoreError, match="1 ids that the model lacks"):
        resume(model, IDS)


def test_a_trainer_cannot_resume_through_an_alias(tmp_path):
    model = torch.nn.Embedding(3, 2)
    Publisher(model, tmp_path / "store", prefix="mon/").publish()
    alias(tmp_path / "store", "live/", "mon/")
    with pytest.raises(StoreError, match="'live/weight' goes through an alias"):
        Publisher(model, tmp_path / "store", prefix="live/").resume()
