"""nn.Embedding and nn.EmbeddingBag, with the originals as the oracle."""

import copy
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from embank import AsyncClient, FailedPrecondition, InvalidRequest, NotFound
from embank.torch import offload
from embank_server import Table, publish


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + 1) * 3


def test_embeddings_of_any_shape_and_dtype(offloaded):
    padded = nn.Embedding.from_pretrained(torch.randn(20, 3), padding_idx=2)  # Its row is not 0.
    model = nn.ModuleDict({"padded": padded, "scaled": Scaled(21, 33)})
    served = offloaded(model)
    for name, shape in itertools.product(model, [(), (0,), (40,), (3, 0), (2, 3, 4)]):
        ids = torch.randint(20, shape)
        for form in ids, ids.int(), ids.permute(tuple(reversed(range(ids.dim())))):
            assert_close(served[name](form), model[name](form), rtol=0, atol=0)
    ids = torch.arange(20)
    nested = torch.nested.nested_tensor_from_jagged(ids, torch.tensor([0, 3, 3, 20]))
    assert_close(served.padded(nested).unbind(), padded(nested).unbind())
    for dtype in torch.float64, torch.float16, torch.bfloat16:
        ours, theirs = (copy.deepcopy(each.padded).to(dtype) for each in (served, model))
        assert_close(ours(ids), theirs(ids), rtol=0, atol=0)
    for id in -1, 20:
        with pytest.raises(NotFound, match=r"padded\.weight"):
            served.padded(torch.tensor([id]))


def test_bags_with_every_option(offloaded):
    model = nn.ModuleList(
        nn.EmbeddingBag.from_pretrained(
            torch.randn(6, 5), mode=mode, padding_idx=padding, include_last_offset=last
        )
        for mode in ["sum", "mean", "max"]
        for padding in [None, -2]
        for last in [False, True]
    )
    ids = torch.cat([torch.tensor([4, 4]), torch.randint(6, (22,))])
    for ours, theirs in zip(offloaded(model), model, strict=True):
        offsets = torch.tensor([0, 2, 2, 3, 11, 24])
        nested = torch.nested.nested_tensor_from_jagged(ids, offsets)
        empty = ids[:0], torch.tensor([0, 0])
        inputs = [(ids, offsets), (ids.int(), offsets.int()), (ids.view(4, 6).T,), empty, (nested,)]
        for given in inputs:
            assert_close(ours(*given), theirs(*given))
            if theirs.mode == "sum":
                weights = torch.rand_like(given[0], dtype=torch.float32)
                found = ours(*given, per_sample_weights=weights)
                assert_close(found, theirs(*given, per_sample_weights=weights))
        assert ours(ids[:0].view(0, 3)).shape == (0, 5)


def test_gradients_reach_the_weights_of_ids(offloaded):
    bag = nn.EmbeddingBag(6, 5, mode="sum", padding_idx=1)
    ids, offsets = torch.randint(6, (30,)), torch.tensor([0, 4, 4, 20])
    weights, upstream = torch.rand(30, requires_grad=True), torch.randn(4, 5)
    ours, theirs = (
        torch.autograd.grad(each(ids, offsets, weights), weights, upstream)
        for each in (offloaded(bag), bag)
    )
    assert_close(ours, theirs)


def test_bad_bags_are_refused(offloaded):
    bag = offloaded(nn.EmbeddingBag(6, 5))
    ids = torch.arange(4)
    for given, message in [
        ((ids,), "1-D ids and 1-D offsets"),
        ((ids.view(2, 2), ids), "2-D ids alone"),
        ((ids, torch.tensor([1, 2])), "must start at 0"),
        ((ids, torch.tensor([0, 3, 2])), "rise to at most the 4 ids"),
        ((ids, torch.tensor([0, 5])), "rise to at most the 4 ids"),
        ((ids, torch.tensor([0.0])), "integers"),
        ((ids.float(), torch.tensor([0])), "integers"),
        ((ids, torch.tensor([0]), ids.float()), "need mode 'sum'"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            bag(*given)


def test_layers_are_found_anywhere_and_freed(imported, client):
    items, twin = nn.Embedding(9, 4), nn.EmbeddingBag(9, 4)
    twin.weight = items.weight
    model = nn.ModuleDict({"twin": twin, "tower": nn.Sequential(items), "again": items})
    model["embeddings"] = nn.ModuleList([nn.Embedding(5, 4)])  # `import` calls its table "0".
    model["small"] = nn.Embedding(3, 4)
    original, weight = copy.deepcopy(model), weakref.ref(items.weight)
    prefix = imported(model, "--tensor", "tower.*", "--tensor", "embeddings.*")
    items.register_forward_hook(lambda module, ids, rows: -rows)

    assert offload(model, client, prefix=prefix, tables=["tower.*", "0"]) is model
    assert weight() is None and list(model.state_dict()) == ["small.weight"]
    assert isinstance(items, nn.Embedding) and items.embedding_dim == 4
    assert f"'{prefix}tower.0.weight' at " in repr(items.weight)
    ids = torch.tensor([[0, 2]])
    assert_close(model.tower(ids), -original.tower(ids))
    assert_close(model.twin(ids), original.twin(ids))
    assert_close(model.embeddings[0](ids), original.embeddings[0](ids))


def test_a_layer_on_the_meta_device_never_needs_its_weight(imported, client):
    layer, ids = nn.Embedding(9, 4), torch.arange(9)
    served = offload(nn.Embedding(9, 4, device="meta"), client, prefix=imported(layer))
    assert_close(served(ids), layer(ids))
    other = nn.Embedding(9, 4)
    assert_close(offload(served, client, prefix=imported(other))(ids), other(ids))


def test_a_table_replaced_by_one_of_another_dim_is_an_error(imported, client, store):
    layer = nn.Embedding(9, 4)
    prefix = imported(layer)
    offload(layer, client, prefix=prefix)
    replaced = {f"{prefix}weight": Table(torch.ones(9, 2))}
    client.tables(min_version=publish(store, replaced, replace=True, strict=False))
    with pytest.raises(
        FailedPrecondition, match=r"has dim 2 at version \d+, but the model needs 4"
    ):
        layer(torch.arange(2))


def test_refusals_name_the_layer_and_change_nothing(imported, client, store):
    class Reader(nn.Embedding):
        def forward(self, ids):
            return self.weight[ids]

    def model_with(layer, **others):
        return nn.ModuleDict({"good": nn.Embedding(9, 4), "bad": layer, **others})

    def refused(model, message, error=InvalidRequest, client=client, **options):
        before = [type(each) for each in model.modules()], list(model.state_dict())
        with pytest.raises(error, match=message):
            offload(model, client, **{"prefix": prefix} | options)
        assert before == ([type(each) for each in model.modules()], list(model.state_dict()))

    fine = model_with(nn.Embedding(9, 4))
    prefix = imported(fine, "--tensor", "*")
    tables = {"keyed.weight": Table(torch.ones(9, 4), keys=range(9)), "0": Table(torch.ones(9, 4))}
    client.tables(min_version=publish(store, {prefix + k: v for k, v in tables.items()}))

    refused(model_with(nn.Embedding(9, 4, max_norm=1)), r"bad\.weight: it has max_norm")
    refused(model_with(Reader(9, 4)), r"bad\.weight: it is read by Reader\.forward")
    normalized = nn.utils.parametrizations.weight_norm(nn.Embedding(9, 4))
    refused(model_with(normalized), r"bad\.weight: it is computed")
    tied = model_with(nn.Embedding(9, 4), head=nn.Linear(4, 9))
    tied.head.weight = nn.Parameter(tied.bad.weight.data)
    refused(tied, r"bad\.weight: it is tied to head\.weight")
    refused(model_with(nn.Embedding(9, 5)), r"9 rows of dim 4, but bad\.weight .* of dim 5")
    refused(model_with(nn.Embedding(8, 4)), r"9 rows of dim 4, but bad\.weight .* 8 rows")
    refused(model_with(nn.Embedding(9, 4), keyed=nn.Embedding(9, 5)), "is keyed with dim 4")
    refused(fine, r"no table 'other/good\.weight'", NotFound, prefix="other/")
    refused(fine, "no table of the model matches 'god'", tables=["god"])
    refused(fine, "pass a list", tables="good.weight")
    refused(fine, "fallback_id applies only", fallback_id=-1)
    refused(fine, r"pass an embank\.Client", client=AsyncClient("localhost:1"))
    refused(nn.Linear(2, 2), "no embedding layer")
    towers = [nn.ModuleDict({"embeddings": nn.ModuleList([nn.Embedding(9, 4)])}) for _ in "ab"]
    refused(nn.ModuleList(towers), "are different weights")
    refused(torch.fx.symbolic_trace(nn.Sequential(nn.Embedding(9, 4))), "before tracing")

    assert (
        list(offload(tied, client, prefix=prefix, tables=["good.weight"]).good.parameters()) == []
    )
