"""Models in one process, with and without TorchRec."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from embank import DeadlineExceeded
from embank_server import StoreError, Table, erase, publish
from embank_server.store.listing import read_values
from embank_server.store.reader import Store
from embank_server.training import Publisher, StaleRowsWarning
from embank_server.training.dirty_rows import DirtyRows
from embank_server.training.shard import Shard
from tests.server.importers.conftest import Importer
from tests.server.training import models
from tests.server.training.models import RAW_IDS, ROWS, Model, assert_served, train
from tests.support.servers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:::torch.*")

ITEMS, USERS = {"items.weight": ["item"]}, {"users": ["user"]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Plain(torch.nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.items = torch.nn.Embedding(ROWS, 5, **settings)

    def forward(self, ids):
        return {"item": self.items(input=ids["item"])}


def start(site, model, **options):
    publisher = Publisher(model, site.store, prefix=site.prefix, **options)
    publisher.publish()
    return publisher, torch.optim.SGD(model.parameters(), lr=0.1)


def items():
    return {"item": torch.randint(ROWS, (2, 3))}


def users():
    return {"user": RAW_IDS[torch.randint(len(RAW_IDS), (30,))]}


def known_users(model):
    return RAW_IDS[torch.isin(RAW_IDS, models.collision_module(model)._mch_sorted_raw_ids)]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.sampled_from([1, 63, 64, 65, 200]), st.lists(st.lists(st.integers(-300, 300))))
def test_marks_are_a_set_in_which_rows_out_of_range_count_as_row_0(rows, batches):
    marks = DirtyRows(rows, models.CPU)
    marks.add(torch.arange(rows))
    marks.clear()
    for each in batches:
        marks.add(torch.tensor(each, dtype=torch.int32))
    expected = {row if 0 <= row < rows else 0 for each in batches for row in each}
    assert marks.rows().tolist() == sorted(expected)


def test_tables_are_those_of_an_import_of_the_checkpoint(tmp_path):
    model = Model(models.managed())
    for _ in range(5):
        model(users())
    model.shows = models.collection({"shows": ["show"]}, pooled=False)
    model.tower = Plain().bfloat16()
    model.tags = torch.nn.EmbeddingBag(7, 3).half()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    imported, published = Importer(tmp_path / "imported"), Importer(tmp_path / "published")
    imported.output(tmp_path / "model.pt", "--tensor", "*.weight", "--fallback-id", -1)
    Publisher(model, published.store, fallback_id=-1).publish()
    ours, theirs = published.tables(), imported.tables()
    assert set(ours) == set(theirs) == {"users", "shows", "tower.items.weight", "tags.weight"}
    for name, table in theirs.items():
        assert (ours[name].format, ours[name].ids) == (table.format, table.ids)
        np.testing.assert_array_equal(ours[name].rows, table.rows)


@pytest.mark.parametrize(
    ("kind", "sparse"), [("SGD", False), ("Adagrad", False), ("SparseAdam", True)]
)
def test_a_flush_may_come_anywhere_in_a_step(site, kind, sparse):
    model = Plain(sparse=sparse)
    publisher, _ = start(site, model)
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1)
    for _ in range(3):  # Gradients accumulate.
        loss = models.loss_of(model, items())
        publisher.flush()
        loss.backward()
    publisher.flush()
    optimizer.step()
    assert_served(site, publisher.flush(), model, ITEMS)
    assert not len(
        Store(site.store).commit(publisher.flush()).changes[site.prefix + "items.weight"].ids
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_is_tracked_under_its_own_names(site):
    model = Plain()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    models.loss_of(compiled, items())  # Compiled before there are hooks.
    publisher, optimizer = start(site, compiled)
    for ids in items(), {"item": torch.tensor([4, 5])}:  # The new shape is compiled with them.
        train(compiled, optimizer, ids)
        assert_served(site, publisher.flush(), model, ITEMS)


@pytest.mark.parametrize("sparse", [False, True])
def test_lookups_that_bypass_the_module_are_found_in_the_gradient(site, sparse):
    model = Plain(sparse=sparse)
    publisher, optimizer = start(site, model)
    train(model, optimizer, {"item": torch.tensor([2])})
    optimizer.zero_grad()
    rows = torch.nn.functional.embedding(torch.tensor([9, 4, 9]), model.items.weight, sparse=sparse)
    rows.sum().backward()
    optimizer.step()
    assert_served(site, version := publisher.flush(), model, ITEMS)
    [change] = Store(site.store).commit(version).changes.values()
    assert sorted(change.ids) == [2, 4, 9]


def test_rows_of_erased_ids_are_left_out(site, client):
    model = Plain()
    publisher, optimizer = start(site, model)
    erase(site.store, f"{site.prefix}*", [7])
    model({"item": torch.tensor([7, 8])})["item"].add_(1).sum().backward()
    optimizer.step()
    for write in publisher.flush, publisher.publish:
        rows = client.rows(f"{site.prefix}items.weight", [7, 8], min_version=write())
        assert rows.tolist() == [[0] * 5, model.items.weight[8].tolist()]


def test_updates_by_hand_and_by_max_norm_and_of_tied_tables(site, client):
    model = Plain(max_norm=1.0)
    model.tied = torch.nn.EmbeddingBag(ROWS, 5)
    model.tied.weight = model.items.weight
    publisher, _ = start(site, model)
    models.answers(model, items())
    model.tied(items()["item"]).sum().backward()
    model.items.weight.data -= model.items.weight.grad
    version = publisher.flush()
    for name in "items.weight", "tied.weight":
        rows = client.rows(site.prefix + name, range(ROWS), min_version=version)
        np.testing.assert_array_equal(rows, model.items.weight.detach())


@pytest.mark.parametrize(
    ("kind", "options"), [("SGD", {"momentum": 0.9}), ("SGD", {"weight_decay": 0.1}), ("Adam", {})]
)
def test_optimizers_that_move_untouched_rows_are_reported(site, kind, options):
    model = Plain()
    publisher, _ = start(site, model)
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, **options)
    with pytest.warns(StaleRowsWarning, match="items.weight"):
        for _ in range(2):
            train(model, optimizer, items())
            publisher.flush()
    assert_served(site, publisher.publish(), model, ITEMS)


@pytest.mark.parametrize("is_committed", [False, True])
def test_evictions_survive_a_flush_whose_fate_is_unknown(site, client, monkeypatch, is_committed):
    upsert, outcomes = client.upsert, [True, False, False, True]

    def unreliable(*arguments, **options):
        succeeds = outcomes.pop(0)
        version = upsert(*arguments, **options) if succeeds or is_committed else None
        if not succeeds:
            raise DeadlineExceeded("no answer")
        return version

    monkeypatch.setattr(client, "upsert", unreliable)
    model = Model(models.managed())
    publisher, optimizer = start(site, model, client=client)
    for succeeds in outcomes.copy():
        for _ in range(3):
            train(model, optimizer, users())
        if succeeds:
            assert_served(site, publisher.flush(), model, USERS, known_users(model))
        else:
            with pytest.raises(DeadlineExceeded):
                publisher.flush()


def test_hashed_collisions_follow_the_modules_identities(site):
    """FBGEMM inserts only on a GPU, so the test puts each id in its home row."""
    model = Model(models.managed(hashed=True))
    module = models.collision_module(model)
    publisher, optimizer = start(site, model)
    for ids in RAW_IDS[:120].split(40):
        homes = module.eval()(
            {"user": models.torchrec.JaggedTensor(ids, lengths=torch.ones_like(ids))}
        )
        module._hash_zch_identities.data[homes["user"].values(), 0] = ids
        known = RAW_IDS[torch.isin(RAW_IDS, module._hash_zch_identities)]
        train(model.eval(), optimizer, {"user": ids})
        assert_served(site, publisher.flush(), model, USERS, known)


def test_a_trainer_without_the_store_resumes_an_import(site, client, tmp_path):
    trained = Model(models.managed())
    for _ in range(4):
        trained(users())
    torch.save(trained.state_dict(), tmp_path / "model.pt")
    Importer(site.store).output(tmp_path / "model.pt", "--prefix", site.prefix, "--fallback-id", -1)
    version = Store(site.store).head()
    client.tables(min_version=version)

    model = Model(models.managed())
    publisher = Publisher(model, client, prefix=site.prefix, fallback_id=-1)
    model.load_state_dict(trained.state_dict())
    with pytest.raises(StoreError, match=r"publish\(\) or resume\(\)"):
        publisher.flush()
    with pytest.raises(StoreError, match="cannot go through a client"):
        publisher.publish()
    assert publisher.resume() == version
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        train(model, optimizer, users())
    known_or_not = torch.cat([known_users(model), torch.tensor([-1])])
    assert_served(site, publisher.flush(), model, USERS, known_or_not)


def test_a_publisher_stops_once_its_tables_are_anothers(site):
    model = Plain()
    old, optimizer = start(site, model)
    other = Plain()
    new = Publisher(other, site.store, prefix=site.prefix)
    with pytest.raises(StoreError, match="exists already"):
        new.publish()
    version = new.publish(replace=True)
    train(model, optimizer, items())
    for operation in old.flush, old.publish:
        with pytest.raises(StoreError, match="generation"):
            operation()
    assert Store(site.store).head() == version
    old.publish(replace=True)
    train(model, optimizer, items())
    assert_served(site, old.flush(), model, ITEMS)


def test_an_import_during_a_publish_wins(site, monkeypatch):
    def import_and_read(shard, rows):
        if len(rows):
            publish(
                site.store,
                {site.prefix + "items.weight": Table(np.eye(5))},
                replace=True,
                strict=False,
            )
        return read(shard, rows)

    publisher, _ = start(site, Plain())
    read, head = Shard.read, Store(site.store).head()
    monkeypatch.setattr(Shard, "read", import_and_read)
    with pytest.raises(StoreError, match=f"has generation {head + 1}, not {head}"):
        publisher.publish()


@pytest.mark.slow
def test_a_bucket_takes_a_partitioned_table_and_its_flushes(bucket):
    model, address = Plain(), str(bucket)
    assert address.startswith("s3://")
    publisher = Publisher(model, address, partitions={"items.weight": 3})
    assert publisher.publish() == 1
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train(model, optimizer, items())
    publisher.flush()
    successor = Publisher(model, address)
    assert successor.resume() == 1
    train(model, optimizer, items())
    state = Store(address).state(successor.flush())
    assert len(state.tables["items.weight"].partitions) == 3
    stored = read_values(state, "items.weight", np.arange(ROWS))
    np.testing.assert_array_equal(stored, model.items.weight.detach())


def test_resuming_checks_shapes(site):
    publisher = Publisher(Plain(), site.store, prefix=site.prefix)
    with pytest.raises(StoreError, match="no table"):
        publisher.resume()
    publish(site.store, {f"{site.prefix}items.weight": Table(np.ones((100, 5)))})
    with pytest.raises(StoreError, match=r"dense with 100 rows.*dense with 101 rows"):
        publisher.resume()


def test_a_tracked_model_can_be_copied_and_is_left_as_it_was(site):
    model = Model(models.managed())
    publisher, optimizer = start(site, model)
    twin = copy.deepcopy(model)
    for _ in range(3):
        train(model, optimizer, users())
        models.loss_of(twin, users()).backward()
    assert_served(site, publisher.flush(), model, USERS, known_users(model))
    publisher.close()
    assert not any(module._forward_hooks for module in model.modules())
    assert "_update_and_evict" not in vars(models.collision_module(model))
    with pytest.raises(StoreError, match="closed"):
        publisher.flush()


def test_a_tracked_model_can_be_pickled(site):
    model = Plain()
    publisher, optimizer = start(site, model)
    train(model, optimizer, items())
    assert_served(site, publisher.flush(), pickle.loads(pickle.dumps(model)), ITEMS)


def test_what_cannot_be_published_is_refused(tmp_path):
    twice = torch.nn.ModuleList(models.collection({"t": ["a"]}) for _ in range(2))
    normed = Plain()
    torch.nn.utils.parametrizations.weight_norm(normed.items)
    configs = models.collection({"t": ["a"]}).embedding_bag_configs()
    fused = models.torchrec.modules.fused_embedding_modules.FusedEmbeddingBagCollection(
        configs, torch.optim.SGD, {"lr": 0.1}
    )
    for model, options, message in [
        (torch.nn.Linear(2, 2), {}, "no embedding tables"),
        (Plain(), {"tables": ["items.*", "user*"]}, "matches 'user"),
        (Plain(), {"fallback_id": -1}, "fallback_id applies only"),
        (Plain(), {"client": "localhost:1"}, "must be an embank.Client"),
        (Plain(), {"partitions": {"items": 2}}, "partitions names 'items'"),
        (Plain(), {"partitions": 2}, "must be a dict"),
        (Plain(device="meta"), {}, "no plain parameter"),
        (normed, {}, "no plain parameter"),
        (fused, {}, "'t' is neither"),
        (twice, {}, "several tables named 't'"),
    ]:
        with pytest.raises(StoreError, match=message):
            Publisher(model, tmp_path, **options)
        assert not any(module._forward_hooks for module in model.modules())


def test_the_training_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, variables = (ROOT / "docs/training.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], variables)
    trained = variables["model"].embedding_bags["movies"].weight.detach().numpy()
    served = Importer(tmp_path / "live").tables()["tue/movies"]
    half_step = np.ptp(trained, axis=1, keepdims=True) / 255 / 2 + 1e-6
    assert (served.format, variables["version"]) == ("uint8", 4)
    assert (abs(served.values - trained) <= half_step).all()
