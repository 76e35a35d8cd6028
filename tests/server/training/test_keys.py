"""Keyed tables behind plain layers."""

import uuid

import numpy as np
import pytest
import torch

from embank_server import StoreError
from embank_server.store.reader import Store
from embank_server.training import Publisher
from tests.server.training import models
from tests.server.training.models import RAW_IDS, ROWS, Model, Plain, assert_stored, start

KINDS = {
    "integers": lambda n: 2**64 - 1 - n,
    "strings": "item {}".format,
    "uuids": lambda n: uuid.UUID(int=n),
}


@pytest.mark.parametrize("kind", KINDS)
def test_ids_come_go_and_move_while_the_table_grows_through_a_client(site, client, kind):
    model, key = Plain(), KINDS[kind]
    vocabulary = {key(n): n for n in range(1, 50)}
    options = {"prefix": site.prefix, "keys": {"items.weight": vocabulary}}
    generation = Publisher(model, site.store, **options).publish()
    client.tables(min_version=generation)
    publisher = Publisher(model, client, **options)
    publisher.resume()

    model.items.weight.data = torch.cat([model.items.weight.data, torch.rand(9, 5)])
    vocabulary |= {key(50): 50, key(51): 109, key(1): 2, key(2): 1, key(52): 3}
    del vocabulary[key(3)], vocabulary[key(4)]
    model.items.weight.data[[10, 70]] += 1  # Row 70 has no id.
    version = publisher.flush()
    assert_stored(site, version, model.items.weight[[*vocabulary.values()]], ids=[*vocabulary])
    [change] = Store(site.store).commit(version).changes.values()
    assert (len(change.ids), len(change.deleted)) == (6, 2)

    model.items.weight.data = model.items.weight.data[:60]
    del vocabulary[key(51)]
    rows = model.items.weight[[*vocabulary.values()]]
    assert_stored(site, publisher.flush(), rows, ids=[*vocabulary])
    assert client.tables()[site.prefix + "items.weight"].generation == generation


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize("is_function", [False, True])
def test_keys_are_read_again_by_each_write(site, form, is_function):
    model, ids = Plain(), form(RAW_IDS[:ROWS].tolist())
    publisher, _ = start(site, model, keys={"items.weight": (lambda: ids) if is_function else ids})
    ids[7] = -1
    assert_stored(site, publisher.flush(), model.items.weight, ids=ids)


def test_none_leaves_a_row_without_an_id(site):
    model, ids = Plain(), [None] * ROWS
    publisher, _ = start(site, model, keys={"items.weight": ids})
    ids[5] = "new"
    assert_stored(site, publisher.flush(), model.items.weight[[5]], ids=["new"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([7, 8], "2 keys for 3 rows"),
        (["a", "b", "a"], "rows 0 and 2 both have the key 'a'"),
        (torch.tensor([5, -1, -1]), "rows 1 and 2 both have the key -1"),
        ([None, "b", 3], "mix strings"),
        (torch.rand(3), "integers or strings"),
        ("abc", "must be a list"),
        ({1, 2, 3}, "must be a list"),
        ({"a": 3}, "keys name row 3"),
        ({"a": 1, "b": 1}, "row 1 several ids"),
        ({1: "a"}, "to the number of its row"),
        ([None, 0, 9], "padding_idx 0"),
        ([7, 8, 9], "padding_idx 0"),
    ],
)
def test_keys_that_do_not_name_rows_one_to_one_are_refused(tmp_path, keys, message):
    model = torch.nn.EmbeddingBag(3, 2, padding_idx=0)
    with pytest.raises(StoreError, match=f"table 'weight': .*{message}"):
        Publisher(model, tmp_path, keys={"weight": keys})
    for padding in 0, None:
        Publisher(model, tmp_path, keys={"weight": [padding, 8, 9]})


def test_keys_must_name_a_table_that_has_no_ids_of_its_own(tmp_path):
    for model, keys, message in [
        (Plain(), {"items": range(ROWS)}, "keys names 'items'.*items.weight"),
        (Plain(), range(ROWS), "keys must be a dict"),
        (Model(models.managed()), {"users": range(64)}, "managed collisions"),
    ]:
        with pytest.raises(StoreError, match=message):
            Publisher(model, tmp_path, keys=keys)


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_id_may_go(site, client, kind):
    model, vocabulary = Plain(), {KINDS[kind](1): 1}
    publisher = Publisher(model, site.store, prefix=site.prefix, keys={"items.weight": vocabulary})
    publisher.publish()
    vocabulary.clear()
    assert client.tables(min_version=publisher.flush())[site.prefix + "items.weight"].rows == 0
