"""Ids that the model was not trained on: `missing`, and keyed tables behind plain layers."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from embank import InvalidRequest, NotFound
from embank.torch import offload, one_version
from embank_server import Table, publish
from tests.client.torch.conftest import PREFIXES

KEYS = torch.tensor([0, 2**62 + 1, -7, 900])
NEW = 12345


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(4, 3)
        self.tags = nn.EmbeddingBag(4, 3, padding_idx=0)

    def forward(self, ids):
        return self.items(ids), self.tags(ids)


@pytest.fixture
def keyed(store, client):
    def run(model, keys=KEYS):
        prefix = next(PREFIXES)
        tables = {prefix + key: Table(rows, keys=keys) for key, rows in model.state_dict().items()}
        client.tables(min_version=publish(store, tables))
        return prefix

    return run


def test_a_keyed_table_takes_raw_ids_and_serves_a_new_one_at_once(keyed, client):
    model, rows = Ranker(), torch.tensor([[3, 0, 1], [2, 2, 0]])
    prefix = keyed(model)
    served = offload(copy.deepcopy(model), client, prefix=prefix)
    assert_close(served(KEYS[rows]), model(rows))
    with pytest.raises(NotFound, match=f"{NEW}.*set missing"):
        served(torch.tensor([[NEW]]))
    row = torch.rand(1, 3)
    version = client.upsert({prefix + key: ([NEW], row) for key in model.state_dict()})
    with one_version() as reading:
        assert reading.version is None
        assert_close(served(torch.tensor([[NEW]])), (row[None], row))
    assert reading.version == version


def test_missing_says_what_an_unknown_id_stands_for(keyed, imported, client):
    model = Ranker()
    item, tag, zeros = model.items.weight[3], model.tags.weight[3], torch.zeros(3)
    for prefix, known in [(keyed(model), 900), (imported(model, "--tensor", "*"), 3)]:
        for options, of_item, of_bag in [
            ({"missing": "zero"}, zeros, tag / 2),
            ({"missing": {"tags*": "skip", "*": "zero"}}, zeros, tag),
            ({"missing": "fallback", "fallback_id": known}, item, tag),
        ]:
            served = offload(copy.deepcopy(model), client, prefix=prefix, **options)
            for _ in "recorded", "merged":
                items, tags = served(torch.tensor([[known, NEW]]))
                assert_close((items[0], tags[0]), (torch.stack([item, of_item]), of_bag))


def test_options_that_cannot_hold_are_refused(keyed, client):
    model = Ranker()
    prefix = keyed(model)
    for options, message in [
        ({"missing": "zeros"}, "use one of error, zero"),
        ({"missing": "skip"}, r"is for bags, and items\.weight"),
        ({"missing": {"users*": "zero"}}, "no table to offload matches 'users"),
        ({"missing": "fallback"}, "needs fallback_id"),
        ({"missing": "fallback", "fallback_id": NEW}, f"no row under fallback_id {NEW}"),
        ({"missing": "zero", "fallback_id": 900}, "fallback_id applies only"),
        ({"prefix": keyed(model, KEYS.flip(0))}, "id 0 out of its bags.* a row of its own"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            offload(model, client, **{"prefix": prefix} | options)


def test_tied_layers_with_one_keyed_and_one_dense_table_are_refused(store, client):
    model, prefix = Ranker(), next(PREFIXES)
    model.tags.weight = model.items.weight
    rows = model.items.weight.detach()
    tables = {prefix + "items.weight": Table(rows), prefix + "tags.weight": Table(rows, keys=KEYS)}
    client.tables(min_version=publish(store, tables))
    with pytest.raises(InvalidRequest, match="only one of them is keyed"):
        offload(model, client, prefix=prefix)
