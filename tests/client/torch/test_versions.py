"""One forward reads one version, however it is run, though a write lands in the middle of it."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from embank import FailedPrecondition, Feature
from embank.torch import offload, one_version
from embank_server import alias
from harness.servers import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")

IDS = torch.zeros(2, 1, dtype=torch.int64)
between_lookups = []


@torch.library.custom_op("embank_tests::interrupt", mutates_args=())
def interrupt(rows: torch.Tensor) -> torch.Tensor:
    for action in between_lookups:
        action()
    return torch.zeros_like(rows, dtype=torch.int64)


interrupt.register_fake(lambda rows: torch.empty_like(rows, dtype=torch.int64))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Embedding.from_pretrained(torch.zeros(1, 1))
        self.second = nn.Sequential(nn.EmbeddingBag.from_pretrained(torch.zeros(1, 1)))
        self.breaks_graph = False

    def forward(self, ids):
        first = self.first(ids)[:, 0]
        if self.breaks_graph:
            torch._dynamo.graph_break()
        return torch.cat([first, self.second(interrupt(first))], 1)


@pytest.fixture
def model(imported, client):
    """Between its two lookups, both of its tables go from the value n to n + 1."""
    model = nn.Sequential(Pair())
    prefix = imported(model, "--tensor", "*", "--ids", "none")
    names = [prefix + name for name in model.state_dict()]
    lock = threading.Lock()

    def write():
        with lock:
            rows = client.rows(names[0], [0]) + 1
            client.upsert(dict.fromkeys(names, ([0], rows)))

    between_lookups[:] = [write]
    return offload(model, client, prefix=prefix)


def read_value(forward, ids=IDS):
    [value] = forward(ids).unique().tolist()
    return value


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def compiled_in_pieces(model):
    model[0].breaks_graph = True
    return torch.compile(model, backend="eager")


def exported(model, strict=False):
    shapes = [{0: torch.export.Dim("batch")}]
    return torch.export.export(model, (IDS,), dynamic_shapes=shapes, strict=strict).module()


RUNNERS = {
    "called": lambda model: model,
    "forward": lambda model: model.forward,
    "submodule": lambda model: model[0],
    "copied": copy.deepcopy,
    "inference_mode": lambda model: torch.inference_mode()(model.__call__),
    "compiled": compiled,
    "compiled_in_pieces": compiled_in_pieces,
    "exported": exported,
    "exported_strictly": lambda model: exported(model, strict=True),
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_each_forward_reads_the_newest_version_and_keeps_to_it(model, runner):
    forward = RUNNERS[runner](model)
    assert [read_value(forward), read_value(forward, IDS.repeat(2, 1))] == [0, 1]

    # One thread waits in mid-forward while this one runs a whole forward at a later version.
    waiting, go_on = threading.Event(), threading.Event()

    def pause_once():
        if not waiting.is_set():
            waiting.set()
            assert go_on.wait(120)

    between_lookups.append(pause_once)
    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(read_value, forward)
        try:
            wait_until(lambda: waiting.is_set() or paused.done(), 120)
            assert read_value(forward) == 3
        finally:
            go_on.set()
        assert paused.result() == 2


@pytest.mark.parametrize("runner", ["called", "compiled", "exported"])
def test_one_version_spans_several_forwards_and_tells_it(model, client, runner):
    forward, version = RUNNERS[runner](model), client.version
    with one_version() as reading:
        assert [read_value(forward), read_value(model), read_value(forward)] == [0, 0, 0]
    assert reading.version == version < client.version
    assert read_value(model) == 3


def test_an_interrupted_forward_lets_go_of_its_version(model):
    def press_control_c():
        between_lookups.pop()
        raise KeyboardInterrupt

    between_lookups.append(press_control_c)
    with pytest.raises(KeyboardInterrupt):
        model(IDS)
    assert read_value(model) == 1


@pytest.mark.slow
def test_a_version_that_expires_in_mid_forward_is_an_error(model, client):
    version = client.version

    def has_expired():
        try:
            client.lookup([Feature("dense")], {"dense": [[0]]}, version=version)
        except FailedPrecondition:
            return True

    between_lookups.append(lambda: wait_until(has_expired, 120))
    with pytest.raises(FailedPrecondition, match="run it again") as caught:
        model(IDS)
    assert caught.value.reason == "VERSION_EXPIRED"
    assert read_value(model) == 1


def test_a_model_stays_with_the_tables_that_its_alias_named(imported, client, store):
    monday, tuesday = (torch.nn.Embedding(5, 3) for _ in range(2))
    old, new = (imported(each, "--tensor=weight", "--ids", "none") for each in (monday, tuesday))
    ids = torch.arange(5)
    client.tables(min_version=alias(store, "live/", old))
    first = offload(copy.deepcopy(monday), client, prefix="live/")
    client.tables(min_version=alias(store, "live/", new))
    second = offload(copy.deepcopy(tuesday), client, prefix="live/")
    assert torch.equal(first(ids), monday(ids))
    assert torch.equal(pickle.loads(pickle.dumps(first))(ids), monday(ids))
    assert torch.equal(second(ids), tuesday(ids))
