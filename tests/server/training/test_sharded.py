"""Two processes train under DistributedModelParallel. Each `_case` runs on both."""

import copy
import os
import signal
import tracemalloc
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from embank import Client, FailedPrecondition
from embank_server import StoreError, training
from embank_server.store.reader import Store
from embank_server.training import StaleRowsWarning
from embank_server.training.changes import lookups
from embank_server.training.shard import Shard
from harness.ranks import start_ranks
from tests.server.training import models
from tests.server.training.models import (
    CPU,
    RAW_IDS,
    ROWS,
    Model,
    assert_served,
    assert_stored,
    train,
)

with warnings.catch_warnings(action="ignore"):
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagSharder
    from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
    from torchrec.distributed.types import ShardingPlan
    from torchrec.modules.embedding_modules import mark_data_parallel_skip_grad_sync
    from torchrec.modules.feature_processor_ import PositionWeightedModule
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

pytestmark = pytest.mark.slow

META = torch.device("meta")
BAGS = EmbeddingBagSharder()
SHARDINGS = {
    "first": sharding_plan.table_wise(0),
    "second": sharding_plan.table_wise(1),
    "rows": sharding_plan.row_wise(),
    "more_rows": sharding_plan.row_wise(),
    "columns": sharding_plan.column_wise([1, 0, 1, 0]),
    "copies": sharding_plan.data_parallel(),
    "more_copies": sharding_plan.data_parallel(),
    "host_rows": sharding_plan.table_row_wise(0),
    "grid": sharding_plan.grid_shard([0]),
    "users": sharding_plan.row_wise(),
}
FEATURES = {name: [f"{name}_a", f"{name}_b"] for name in SHARDINGS if name != "users"}
USERS = {"users": ["user"]}
# TorchRec shards sequence tables in fewer ways, and FBGEMM's dense CPU kernel reads them wrongly.
ONLY_POOLED = "host_rows", "grid", "copies", "more_copies"


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    with start_ranks(tmp_path_factory.mktemp("ranks")) as run:
        yield run


Publisher = training.Publisher  # `shard` gives it the options for its model.


def shard(sparse, names=FEATURES, fused=True, large=True, **sgd):
    """The sharded model, and an optimizer for the tables that are not in fused kernels.

    With `large`, its tables count as too large to scan.
    """
    global Publisher
    Publisher = partial(training.Publisher, max_scanned_bytes=0) if large else training.Publisher
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", StaleRowsWarning)
    torch.manual_seed(dist.get_rank())
    if fused:
        weights = [each for name, each in sparse.named_parameters() if "copies" not in name]
        apply_optimizer_in_backward(torch.optim.SGD, weights, {"lr": 0.1})
    plan = sharding_plan.construct_module_sharding_plan(
        sparse, {name: SHARDINGS[name] for name in names}, device_type="cpu"
    )
    model = DistributedModelParallel(Model(sparse), device=CPU, plan=ShardingPlan({"sparse": plan}))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, **sgd)


def batch(features=FEATURES, size=3):
    return {name: torch.randint(ROWS, (size,)) for names in features.values() for name in names}


def from_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def every_sharding_case(site, pooled, fused, large):
    tables = {name: each for name, each in FEATURES.items() if pooled or name not in ONLY_POOLED}
    model, optimizer = shard(models.collection(tables, pooled, device=META), tables, fused, large)
    publisher = Publisher(model, site.store, prefix=site.prefix)
    versions = [publisher.publish()]
    assert_served(site, versions[-1], model, tables)
    for steps in 1, 3, 0:
        batches = [batch(tables) for _ in range(steps)]
        for ids in batches:
            train(model, optimizer, ids)
        versions.append(publisher.flush())
        assert_served(site, versions[-1], model, tables)
        batches = [ids for each in from_both(batches) for ids in each]
        changes = Store(site.store).commit(versions[-1]).changes
        for table, features in tables.items():
            touched = {id for ids in batches for name in features for id in ids[name].tolist()}
            assert sorted(changes[site.prefix + table].ids) == sorted(touched)

    optimizer.zero_grad()
    loss = models.loss_of(model, batch(tables))
    for rest_of_step in loss.backward, optimizer.step:
        versions.append(publisher.flush())
        rest_of_step()
    versions.append(publisher.flush())
    assert_served(site, versions[-1], model, tables)
    publisher.close()
    return versions


@pytest.mark.parametrize(
    ("pooled", "fused", "large"),
    [(True, True, True), (True, True, False), (True, False, True), (False, True, True)],
)
def test_each_flush_is_one_version_of_just_the_touched_rows(on_both, site, pooled, fused, large):
    first, second = on_both(every_sharding_case, site, pooled, fused, large)
    assert first == second == list(range(first[0], first[0] + len(first)))


def evictions_case(site, pooled, interval, large):
    model, optimizer = shard(models.managed(pooled, interval, META), USERS, large=large)
    module = models.collision_module(model.module)
    publisher = Publisher(model, site.store, prefix=site.prefix)
    publisher.publish()
    ever = set()
    for step in range(1, 25):
        train(model, optimizer, {"user": RAW_IDS[torch.randint(len(RAW_IDS), (12,))]})
        if step % 3 == 0 and step > interval:
            version = publisher.publish() if step == 12 else publisher.flush()
            known = RAW_IDS[torch.isin(RAW_IDS, torch.cat(from_both(module._mch_sorted_raw_ids)))]
            assert_served(site, version, model, USERS, known)
            ever.update(known.tolist())
    assert len(known) == 62 and len(ever) > 124  # Both shards are full, and have evicted.
    train(model, optimizer, {"user": torch.tensor([5 + dist.get_rank()])})
    [change] = Store(site.store).commit(publisher.flush()).changes.values()
    assert len(change.ids) < 20  # An eviction is no cause to write every row.
    publisher.close()
    assert "_evict" not in vars(model.module.sparse)


@pytest.mark.parametrize(
    ("pooled", "interval", "large"), [(True, 1, True), (False, 4, True), (True, 4, False)]
)
def test_evicted_ids_go_and_new_ones_come(on_both, site, pooled, interval, large):
    on_both(evictions_case, site, pooled, interval, large)


def hashed_case(site):
    """FBGEMM inserts only on a GPU, so each rank puts the ids that reach it in their home rows."""
    model, optimizer = shard(models.managed(device=META, hashed=True), USERS, fused=False)
    module = models.collision_module(model.module)

    def admit(features, *arguments, **options):
        remapped = type(module).remap(module, features, *arguments, **options)
        rows = remapped["users"].values() % 32
        module._hash_zch_identities.data[rows, 0] = features["users"].values()
        return remapped

    publisher = Publisher(model, site.store, prefix=site.prefix)
    publisher.publish()
    for ids in RAW_IDS[:120].split(40):
        with mock.patch.object(module, "remap", admit):
            train(model.eval(), optimizer, {"user": ids})
        known = RAW_IDS[torch.isin(RAW_IDS, torch.cat(from_both(module._hash_zch_identities.data)))]
        assert_served(site, publisher.flush(), model, USERS, known)
    assert len(known) > 32


def test_hashed_collisions_are_followed_on_every_rank(on_both, site):
    on_both(hashed_case, site)


class Ranker(torch.nn.Module):
    """Has a table behind a feature processor, and a plain one."""

    def __init__(self):
        super().__init__()
        config = models.torchrec.EmbeddingBagConfig(ROWS, 16, "rows", feature_names=["a"])
        bags = models.torchrec.EmbeddingBagCollection([config], is_weighted=True, device=META)
        self.sparse = FeatureProcessedEmbeddingBagCollection(bags, {"a": PositionWeightedModule(4)})
        self.days = torch.nn.Embedding(ROWS, 4)

    def forward(self, bags):
        loss = self.sparse(bags).values().square().sum() + self.days(bags.values()).square().sum()
        return loss, loss


def pipeline_case(site):
    torch.manual_seed(dist.get_rank())
    ranker = Ranker()
    plan = sharding_plan.construct_module_sharding_plan(
        ranker.sparse, {"rows": SHARDINGS["second"]}, device_type="cpu"
    )
    model = DistributedModelParallel(ranker, device=CPU, plan=ShardingPlan({"sparse": plan}))
    publisher = Publisher(model, site.store, prefix=site.prefix)
    publisher.publish()
    pipeline = TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters(), lr=0.1), CPU)
    lengths = torch.tensor([2, 3])
    batches = (
        models.torchrec.KeyedJaggedTensor(["a"], torch.randint(ROWS, (5,)), lengths=lengths)
        for _ in range(5)
    )
    with Client(site.address) as client:
        for _ in range(3):
            pipeline.progress(batches)
            version, state = publisher.flush(), model.state_dict()
            weights = {"days.weight": state["days.weight"]}
            for each in state[
                "sparse._embedding_bag_collection.embedding_bags.rows.weight"
            ].local_shards():
                weights["rows"] = each.tensor
            for name, rows in weights.items():
                served = client.rows(site.prefix + name, range(ROWS), min_version=version)
                assert (served == rows.numpy()).all()
    return sorted(weights)


def test_a_pipelined_model_with_a_feature_processor_and_a_plain_table(on_both, site):
    assert on_both(pipeline_case, site) == [["days.weight"], ["days.weight", "rows"]]


def death_case(site):
    model, optimizer = shard(models.collection(FEATURES, device=META), large=False)
    publisher = Publisher(model, site.store, prefix=site.prefix)
    version = publisher.publish()
    train(model, optimizer, batch())
    if dist.get_rank():  # It has named its rows, and dies as it reads them.
        torch.Tensor.index_select = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="Connection"):
        publisher.flush()
    return version


def test_a_rank_that_dies_in_a_flush_leaves_none_of_it(site, tmp_path):
    with start_ranks(tmp_path) as run:
        assert run(death_case, site, survivors=1) == [Store(site.store).head()]


def failures_case(site):
    model, optimizer = shard(models.collection(FEATURES, device=META))
    with Client(site.address) as client:
        publisher = Publisher(model, site.store, prefix=site.prefix, client=client)
        generation = publisher.publish()
        read = Shard.read

        def read_or_fail(shard, rows):
            if dist.get_rank() == 1 and len(rows) and shard.holding.extent.table == "columns":
                raise MemoryError("no room")
            return read(shard, rows)

        for operation in publisher.flush, publisher.publish:
            train(model, optimizer, batch())
            with mock.patch.object(Shard, "read", read_or_fail), pytest.raises(MemoryError) as info:
                read_or_fail.__module__, read_or_fail.__qualname__ = Shard.__module__, "Shard.read"
                operation()
            assert info.value.__notes__ == ["This happened on rank 1."]
        train(model, optimizer, batch())
        with pytest.raises(ValueError, match="metadata"):
            publisher.flush(metadata={"step": 1})
        assert publisher.flush() == generation + 1
        assert_served(site, generation + 1, model, FEATURES)

        Publisher(model, site.store, prefix=site.prefix, tables=["second"]).publish(replace=True)
        with pytest.raises(FailedPrecondition, match="generation"):
            publisher.flush()


def test_a_failure_is_raised_on_every_rank_and_loses_nothing(on_both, site):
    on_both(failures_case, site)


def other_writes_case(site):
    model, optimizer = shard(models.collection(FEATURES, device=META), momentum=0.9)
    publisher = Publisher(model, site.store, prefix=site.prefix)
    publisher.publish()
    for _ in range(2):  # Momentum moves the data-parallel tables.
        train(model, optimizer, batch())
        assert_served(site, publisher.flush(), model, FEATURES)

    state = copy.deepcopy(model.state_dict())
    train(model, optimizer, batch(size=1))
    publisher.flush()
    with mock.patch.object(lookups, "_SAMPLE_ROWS", 0):
        publisher.flush()
        model.load_state_dict(state)
        assert_served(site, publisher.flush(), model, FEATURES)
        weight = model.module.sparse.embedding_bags["rows"].weight
        with torch.no_grad():
            weight[3] += 1
    assert_served(site, publisher.flush(), model, FEATURES)

    weight.data.mul_(0.5)
    with pytest.warns(StaleRowsWarning, match="/rows' was changed through `.data`") as caught:
        version = publisher.flush()
    assert len(caught) == 1
    assert_served(site, version, model, FEATURES)
    changes = Store(site.store).commit(publisher.flush()).changes
    assert not any(len(change.ids) for change in changes.values())


def test_rows_that_change_without_a_lookup_are_written_too(on_both, site):
    on_both(other_writes_case, site)


def keys_case(site):
    features = {name: FEATURES[name] for name in ("rows", "columns", "copies")}
    model, optimizer = shard(models.collection(features, device=META), features)
    ids = RAW_IDS[:ROWS].clone()
    options = {"prefix": site.prefix, "keys": dict.fromkeys(features, ids), "max_commit_bytes": 999}
    publisher = Publisher(model, site.store, **options)
    publisher.publish()
    ids[[0, 100, 60]] = torch.tensor([ids[100], ids[0], 7])  # Two change ranks, and one is new.
    train(model, optimizer, batch(features))
    version = publisher.flush()
    for name, [feature, _] in features.items():
        rows = models.answers(model, {each: torch.arange(ROWS) for each in batch(features)})
        assert_stored(site, version, rows[feature], name, ids)
    Publisher(model, site.store, **options).resume()


def test_keys_span_the_shards(on_both, site):
    on_both(keys_case, site)


def memory_case(site):
    rows, dim, features = 400_000, 64, {"rows": ["a"]}
    model, _ = shard(models.collection(features, rows=rows, dim=dim, device=META), features)
    publisher = Publisher(model, site.store, prefix=site.prefix, format="fp16")
    ids = torch.arange(0, rows, 997)
    expected = models.answers(model, {"a": ids})["a"].half()
    tracemalloc.start()
    version = publisher.publish()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with Client(site.address) as client:
        assert (
            client.rows(f"{site.prefix}rows", ids, min_version=version) == expected.numpy()
        ).all()
    return peak / (rows * dim * 4)


def test_a_table_passes_through_rank_0_in_chunks(on_both, site):
    assert max(on_both(memory_case, site)) < 0.4


def replicas_case(site):
    torch.manual_seed(dist.get_rank())
    features = {"shows": ["show"]}
    model = torch.nn.parallel.DistributedDataParallel(Model(models.collection(features)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    publisher = Publisher(model, site.store, prefix=site.prefix)
    publisher.publish()
    train(model, optimizer, batch(features))
    assert_served(site, publisher.flush(), model, features)


def test_plain_data_parallel_models_get_the_rows_of_all_ranks(on_both, site):
    on_both(replicas_case, site)


def refusals_case(site):
    with pytest.raises(StoreError, match="copies of table 'users' that may differ"):
        Publisher(Model(models.managed()), site.store)
    model, _ = shard(models.collection(FEATURES, device=META))
    alone, _ = dist.new_subgroups(1, backend="gloo")
    with pytest.raises(StoreError, match="only a part of table"):
        Publisher(model, site.store, group=alone)
    bag = torch.nn.Sequential(torch.nn.EmbeddingBag(ROWS, 16, mode="sum", device=META))
    plan = ShardingPlan({"0": {"weight": SHARDINGS["rows"](bag[0].weight, 2, 2, "cpu", BAGS)}})
    with pytest.raises(StoreError, match=r"'0\.weight' is neither"):
        Publisher(DistributedModelParallel(bag, None, CPU, plan, [BAGS]), site.store)
    unsynced = models.collection(FEATURES, device=META)
    mark_data_parallel_skip_grad_sync(unsynced)
    model, _ = shard(unsynced)
    with pytest.raises(StoreError, match="'copies' is data-parallel under mark_data_parallel"):
        Publisher(model, site.store)
    Publisher(model, site.store, tables=["rows"])
    with pytest.raises(ValueError, match="uint7"):
        Publisher(model, site.store, format="uint7" if dist.get_rank() else "uint8")


def test_models_that_the_ranks_cannot_publish_are_refused_on_all(on_both, site):
    on_both(refusals_case, site)


def pooling_case(site, weighted, tables):
    """For each table: whether TorchRec pools as its config says, and whether it is published."""
    configs = [
        models.torchrec.EmbeddingBagConfig(
            ROWS, 16, name, feature_names=[name], pooling=models.torchrec.PoolingType[pooling]
        )
        for name, pooling in tables.items()
    ]
    model, _ = shard(models.torchrec.EmbeddingBagCollection(configs, weighted, META), tables)
    sparse, count, found = model.module.sparse, len(tables), {}
    with torch.no_grad():
        for weight in sparse.parameters():
            weight.fill_(1)
        weights = torch.tensor([2.0, 6.0] * count) if weighted else None
        bags = models.torchrec.KeyedJaggedTensor(
            list(tables), torch.tensor([1, 99] * count), weights, torch.tensor([2] * count)
        )
        pooled = sparse(bags).wait()
    for name, pooling in tables.items():
        expected = (8 if weighted else 2) / (2 if pooling == "MEAN" else 1)
        try:
            Publisher(model, site.store, tables=[name]).close()
            is_published = True
        except StoreError as error:
            assert "TorchRec divides" in str(error)
            is_published = False
        found[name] = abs(float(pooled[name][0, 0]) - expected) < 1e-4, is_published
    return found


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "tables",
    [
        {"rows": "MEAN", "more_rows": "SUM", "first": "SUM", "second": "MEAN", "copies": "SUM"},
        {"host_rows": "MEAN"},
        {"rows": "SUM", "first": "MEAN", "columns": "MEAN"},
        {"grid": "MEAN"},
    ],
)
def test_just_the_tables_that_torchrec_pools_another_way_are_refused(
    on_both, site, weighted, tables
):
    found, _ = on_both(pooling_case, site, weighted, tables)
    assert all(is_usual == is_published for is_usual, is_published in found.values()), found


def hidden_write_case(site):
    model, _ = shard(models.collection(FEATURES, device=META), large=False)
    with mock.patch("embank_server.training.survey.Lookups", side_effect=AssertionError):
        publisher = Publisher(model, site.store, prefix=site.prefix)
        publisher.publish()
        model.module.sparse.embedding_bags["rows"].weight.data[3] += 1
        version = publisher.flush()
    assert_served(site, version, model, FEATURES)


def test_by_default_a_write_through_data_to_one_fused_row_is_flushed(on_both, site):
    on_both(hidden_write_case, site)
