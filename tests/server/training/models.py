"""Small models. What they answer for an id is the oracle for what is served."""

import warnings

import numpy as np
import torch

from embank import Client
from embank_server.training import Publisher

with warnings.catch_warnings(action="ignore"):  # TorchRec uses parts of torch that are deprecated.
    import torchrec
    from torchrec.modules import hash_mc_modules, mc_embedding_modules, mc_modules

CPU = torch.device("cpu")
ROWS = 101
RAW_IDS = torch.randint(2**60, 2**63 - 2, (300,), generator=torch.Generator().manual_seed(0))


class Plain(torch.nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.items = torch.nn.Embedding(ROWS, 5, **settings)

    def forward(self, ids):
        return {"item": self.items(input=ids["item"])}


class Model(torch.nn.Module):
    """Gives the rows of each feature's bags of one id."""

    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse

    def forward(self, ids):
        values = torch.cat(list(ids.values()))
        lengths = torch.ones_like(values)
        found = self.sparse(torchrec.KeyedJaggedTensor(list(ids), values, lengths=lengths))
        found = found[0] if isinstance(found, tuple) else found
        found = found.wait() if hasattr(found, "wait") else found
        if isinstance(found, dict):
            return {feature: found[feature].values() for feature in ids}
        return {feature: found[feature] for feature in ids}


def collection(features, pooled=True, rows=ROWS, dim=16, device=CPU, **settings):
    """`features` has the features of each table."""
    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    kind = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
    configs = [
        config(name=name, embedding_dim=dim, num_embeddings=rows, feature_names=names, **settings)
        for name, names in features.items()
    ]
    return kind(tables=configs, device=device)


def managed(pooled=True, interval=1, device=CPU, hashed=False):
    """The table "users", with far fewer rows than there are RAW_IDS."""
    tables = collection({"users": ["user"]}, pooled, 64, device=device)
    module = (
        hash_mc_modules.HashZchManagedCollisionModule(64, device, total_num_buckets=2)
        if hashed
        else mc_modules.MCHManagedCollisionModule(
            64, device, mc_modules.LRU_EvictionPolicy(), interval
        )
    )
    configs = tables.embedding_bag_configs() if pooled else tables.embedding_configs()
    kind = (
        "ManagedCollisionEmbeddingBagCollection"
        if pooled
        else "ManagedCollisionEmbeddingCollection"
    )
    collisions = mc_modules.ManagedCollisionCollection({"users": module}, configs)
    return getattr(mc_embedding_modules, kind)(tables, collisions)


def collision_module(model):
    return model.sparse._managed_collision_collection._managed_collision_modules["users"]


def start(site, model, **options):
    publisher = Publisher(model, site.store, prefix=site.prefix, **options)
    publisher.publish()
    return publisher, torch.optim.SGD(model.parameters(), lr=0.1)


def loss_of(model, ids):
    return sum((rows - 1).square().sum() for rows in model(ids).values())


def train(model, optimizer, ids):
    optimizer.zero_grad()
    loss_of(model, ids).backward()
    optimizer.step()


def answers(model, ids):
    with torch.no_grad():
        rows = model.eval()(ids)
    model.train()
    return rows


def assert_stored(site, version, rows, table="items.weight", ids=None):
    """The table has exactly these rows."""
    with Client(site.address) as client:
        assert client.tables(min_version=version)[site.prefix + table].rows == len(rows)
        served = client.rows(site.prefix + table, range(len(rows)) if ids is None else ids)
    np.testing.assert_array_equal(served, rows.detach().float())


def assert_served(site, version, model, features, ids=None):
    """The tables have exactly these ids, or all rows, and the model's values for them."""
    ids = torch.arange(ROWS) if ids is None else ids
    expected = answers(model, {name: ids for names in features.values() for name in names})
    with Client(site.address) as client:
        tables = client.tables(min_version=version)
        for table, (feature, *_) in features.items():
            assert tables[site.prefix + table].rows == len(ids)
            np.testing.assert_array_equal(client.rows(site.prefix + table, ids), expected[feature])
