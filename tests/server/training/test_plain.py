"""Models in one process, with and without TorchRec."""

import re

import numpy as np
import pytest
import torch

from embank import DeadlineExceeded
from embank_server import StoreError, Table, erase, publish, torchrec
from embank_server.store.listing import read_values
from embank_server.store.reader import Store
from embank_server.training import Publisher
from embank_server.training.shard import Shard
from harness.servers import ROOT
from tests.server.importers.conftest import Importer
from tests.server.training import models
from tests.server.training.models import (
    RAW_IDS,
    ROWS,
    Model,
    Plain,
    assert_served,
    assert_stored,
    start,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:::torch.*")

ITEMS, USERS = {"items.weight": ["item"]}, {"users": ["user"]}


def items():
    return {"item": torch.randint(ROWS, (2, 3))}


def users():
    return {"user": RAW_IDS[torch.randint(len(RAW_IDS), (30,))]}


def known_users(model):
    return RAW_IDS[torch.isin(RAW_IDS, models.collision_module(model)._mch_sorted_raw_ids)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tables_are_those_of_an_import_of_the_checkpoint(tmp_path):
    model = Model(models.managed())
    for _ in range(5):
        model(users())
    model.shows = models.collection({"shows": ["show"]}, pooled=False)
    model.tower = torch.nn.DataParallel(Plain().bfloat16())
    model.twins = torch.nn.ModuleList(models.collection({"t": ["a"]}) for _ in range(2))
    model.tags = torch.nn.EmbeddingBag(7, 3).half()
    model.norm = torch.jit.script(torch.nn.LayerNorm(3))
    model = torch.compile(model, backend="eager")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    imported, published = Importer(tmp_path / "imported"), Importer(tmp_path / "published")
    imported.output(tmp_path / "model.pt", "--tensor", "*.weight", "--fallback-id", -1)
    Publisher(model, published.store, fallback_id=-1).publish()
    ours, theirs = published.tables(), imported.tables()
    twins = {f"twins.{n}.embedding_bags.t.weight" for n in range(2)}
    assert (
        set(ours) == set(theirs) == {"users", "shows", "tower.items.weight", "tags.weight", *twins}
    )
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
    models.loss_of(compiled, items())
    publisher, optimizer = start(site, compiled)
    for ids in items(), {"item": torch.tensor([4, 5])}:
        train(compiled, optimizer, ids)
        assert_served(site, publisher.flush(), model, ITEMS)


def written(site, version):
    return sorted(Store(site.store).commit(version).changes[site.prefix + "items.weight"].ids)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_lookup_that_bypasses_the_layer_counts_beside_one_that_does_not(site, sparse):
    model = Plain(sparse=sparse)
    publisher, optimizer = start(site, model)
    bypassed = torch.nn.functional.embedding(torch.tensor([70]), model.items.weight, sparse=sparse)
    (model.items(torch.tensor([5])) * bypassed).sum().backward()
    optimizer.step()
    assert_served(site, version := publisher.flush(), model, ITEMS)
    assert written(site, version) == [5, 70]


def test_a_subclass_may_change_the_ids_and_take_arguments_of_its_own(site):
    class Fields(torch.nn.Embedding):
        def forward(self, shape, *, offset):
            return super().forward(torch.arange(shape[1]) + offset)

    model = Plain()
    model.items = Fields(ROWS, 5)
    publisher, optimizer = start(site, model)
    model.items(torch.Size([1, 2]), offset=50).sum().backward()
    optimizer.step()
    assert_stored(site, version := publisher.flush(), model.items.weight)
    assert written(site, version) == [50, 51]


def test_writes_that_are_no_training_are_found(site):
    model = Plain()
    publisher, _ = start(site, model)
    for change in (
        lambda: model.load_state_dict(Plain().state_dict()),
        lambda: model.items.weight.detach().numpy()[7].fill(0),
        lambda: setattr(model.items, "weight", torch.nn.Parameter(torch.rand(5, ROWS).T)),
        lambda: setattr(model, "items", Plain().items),
        model.half,
    ):
        change()
        with torch.inference_mode():
            version = publisher.flush()
        assert_stored(site, version, model.items.weight)
        assert written(site, version)


@pytest.mark.parametrize("write", ["flush", "publish"])
def test_a_table_that_is_resized_or_added_is_written_whole(site, client, write):
    model = Plain()
    publisher, _ = start(site, model, format="fp16")
    for rows, dim in (104, 5), (3, 5), (3, 2):
        model.items = torch.nn.Embedding(rows, dim)
        assert_stored(site, getattr(publisher, write)(), model.items.weight.half())
    model.items.weight.data = torch.zeros(9, 2)
    model.tags = torch.nn.Embedding(2, 2)
    assert_stored(site, version := getattr(publisher, write)(), model.items.weight)
    assert_stored(site, version, model.tags.weight.half(), "tags.weight")
    model.items.weight.data[8] = 1
    assert written(site, publisher.flush()) == [8]

    publish(site.store, {site.prefix + "theirs.weight": Table(np.eye(2))})
    model.theirs = torch.nn.Embedding(2, 2)
    with pytest.raises(StoreError, match=r"theirs\.weight' exists already"):
        getattr(publisher, write)()


def test_only_taking_over_anothers_table_is_strict(site):
    model = Plain()
    publisher, _ = start(site, model)
    model.items.weight.data.zero_()
    publisher.publish(replace=True)
    model.items.weight.data.fill_(1)
    publisher.flush()
    model.items.weight.data.zero_()
    successor = Publisher(model, site.store, prefix=site.prefix)
    with pytest.raises(StoreError, match="strict=False"):
        successor.publish(replace=True)
    assert_stored(site, successor.publish(replace=True, strict=False), model.items.weight)


def test_a_resized_table_cannot_go_through_a_client(site, client):
    model = Plain()
    client.tables(min_version=Publisher(model, site.store, prefix=site.prefix).publish())
    publisher = Publisher(model, client, prefix=site.prefix)
    publisher.resume()
    model.items = torch.nn.Embedding(104, 5)
    with pytest.raises(StoreError, match="has changed its shape"):
        publisher.flush()


def test_rows_of_erased_ids_are_left_out(site, client):
    model = Plain()
    publisher, optimizer = start(site, model)
    erase(site.store, f"{site.prefix}*", [7])
    model({"item": torch.tensor([7, 8])})["item"].add_(1).sum().backward()
    optimizer.step()
    for write in publisher.flush, publisher.publish:
        rows = client.rows(
            f"{site.prefix}items.weight", [7, 8], missing="zero", min_version=write()
        )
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
    ("kind", "options"),
    [("SGD", {"momentum": 0.9}), ("SGD", {"weight_decay": 0.1}), ("Adam", {}), ("AdamW", {})],
)
def test_optimizers_that_move_rows_without_a_lookup_are_followed(site, kind, options):
    model = Plain()
    publisher, _ = start(site, model)
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, **options)
    for _ in range(3):
        train(model, optimizer, items())
        assert_served(site, publisher.flush(), model, ITEMS)


def test_a_row_that_changes_back_after_a_lost_answer_is_written_again(site, client, monkeypatch):
    def lose_the_answer(*arguments, **options):
        upsert(*arguments, **options)
        if losses:
            raise losses.pop()
        return client.version

    upsert, losses, model = client.upsert, [DeadlineExceeded("no answer")], Plain()
    monkeypatch.setattr(client, "upsert", lose_the_answer)
    publisher, _ = start(site, model, client=client)
    model.items.weight.data[3] *= 2
    with pytest.raises(DeadlineExceeded):
        publisher.flush()
    model.items.weight.data[3] /= 2
    assert_served(site, publisher.flush(), model, ITEMS)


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


def test_the_model_is_left_as_it_was_and_a_closed_publisher_says_so(site):
    model = Model(models.managed())
    before = [sorted(vars(each)) for each in model.modules()]
    publisher, _ = start(site, model)
    assert [sorted(vars(each)) for each in model.modules()] == before
    assert not any(module._forward_hooks for module in model.modules())
    publisher.close()
    with pytest.raises(StoreError, match="closed"):
        publisher.flush()


def test_what_cannot_be_published_is_refused(tmp_path):
    from torchrec.modules import itep_embedding_modules, itep_modules

    normed = Plain()
    torch.nn.utils.parametrizations.weight_norm(normed.items)
    configs = models.collection({"t": ["a"]}).embedding_bag_configs()
    fused = models.torchrec.modules.fused_embedding_modules.FusedEmbeddingBagCollection(
        configs, torch.optim.SGD, {"lr": 0.1}
    )
    pruned = itep_embedding_modules.ITEPEmbeddingBagCollection(
        models.collection({"t": ["a"]}), itep_modules.GenericITEPModule({"t": 1000})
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
        (pruned, {}, "'t' is pruned"),
        (Plain(), {"max_commit_bytes": 0}, "max_commit_bytes is 0"),
    ]:
        with pytest.raises(StoreError, match=message):
            Publisher(model, tmp_path, **options)


def test_the_training_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, variables = (ROOT / "docs/training.md").read_text(encoding="utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), variables)
    trained = variables["model"]["movies"].weight.detach().numpy()
    tables = Importer(tmp_path / "store").tables()
    tables["wed/movies.weight"].assert_holds(trained[:3], ["heat", "up", "dune"])
    served = tables["tue/movies.weight"]
    half_step = np.ptp(trained, axis=1, keepdims=True) / 255 / 2 + 1e-6
    assert (served.format, variables["version"]) == ("uint8", 4)
    assert (abs(served.values - trained) <= half_step).all()


def test_the_path_that_names_torchrec_leads_to_the_same_class():
    assert torchrec.Publisher is Publisher
