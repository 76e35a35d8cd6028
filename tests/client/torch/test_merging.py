"""One request a forward, eager and in graphs, and right answers whatever the model does."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from embank import Client, NotFound
from embank.torch import offload
from embank_server import Table, publish
from harness.servers import serve

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")


class Model(nn.Module):
    """Its forward is `run(self, x)`, for ids `x` [batch, 6] below 20."""

    def __init__(self, run):
        super().__init__()
        self.a, self.b, self.small = nn.Embedding(50, 4), nn.Embedding(50, 4), nn.Embedding(5, 4)
        self.mean = nn.EmbeddingBag(50, 4, padding_idx=0)
        self.sum = nn.EmbeddingBag(50, 4, mode="sum")
        self.register_buffer("shifts", torch.arange(6))
        self.run = run

    def forward(self, x):
        return self.run(self, x)


def ids(batch=7):
    return torch.randint(20, (batch, 6))


def interleaved(m, x):
    total = m.a(x[:, 0]).relu()
    total += m.b(x + m.shifts).mean(1)
    total = total + m.mean(x[:, 2:]) + m.small(x[:, 1] % 5) + m.mean(x[:1])
    starts = torch.arange(x.shape[0]) * 6
    total = total + m.sum(x.flatten(), starts, x.flatten() / 7)
    return total + functional.embedding(x.view(x.shape[0], 2, 3), m.a.weight).sum((1, 2))


def dependent(m, x):
    nearest = m.a(x[:, 0]).argmax(1)
    return m.b(nearest) + m.small(nearest + 1) + m.b(x[:, 1])


def same_ids_twice(m, x):
    first = m.a(x).mul_(2)
    return first + m.a(x) + m.b(x)


def changed_in_place(m, x):
    own = x.clone()
    first = m.a(own)
    own += 3
    return first + m.b(own)


def changed_through_a_view(m, x):
    own = x.clone()
    first = m.a(own)
    own[:, 0] = 33
    return first + m.b(own)


def compiled(model):
    torch._dynamo.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)


def exported(model, strict=False):
    shapes = [{0: torch.export.Dim("batch")}]
    return torch.export.export(model, (ids(),), dynamic_shapes=shapes, strict=strict).module()


RUNNERS = {
    "eager": lambda model: model,
    "inference_mode": lambda model: torch.inference_mode()(model.__call__),
    "compiled": compiled,
    "exported": exported,
}


@pytest.fixture
def count(requests):
    """The requests of one forward, whose result it checks."""

    def run(served, model, *inputs):
        requests.clear()
        assert_close(served(*inputs), model(*inputs))
        return len(requests)

    return run


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("run", "most"),
    [
        (interleaved, 1),
        (dependent, 2),
        (same_ids_twice, 1),
        (changed_in_place, 2),
        (changed_through_a_view, 2),
    ],
)
def test_independent_lookups_share_a_request(run, most, runner, offloaded, count):
    model = Model(run)
    served = RUNNERS[runner](offloaded(model))
    counts = [count(served, model, ids(batch)) for batch in [7, 7, 3, 9, 4, 11, 2, 30]]
    assert max(counts[1], *counts[5:]) <= most


@pytest.mark.slow
@pytest.mark.parametrize("runner", [torch.compile, lambda model: exported(model, strict=True)])
def test_inductor_and_a_strict_export_merge_too(runner, offloaded, count):
    model = Model(interleaved)
    assert count(runner(offloaded(model)), model, ids()) == 1


def test_an_exported_model_may_get_one_tensor_as_two_inputs(offloaded):
    def run(m, pair):
        first = m.a(pair[0])
        pair[0].add_(1)
        return first + m.b(pair[1])

    model, x = Model(run), ids()
    program = torch.export.export(offloaded(model), ([ids(), ids()],)).module()
    assert_close(program([x.clone()] * 2), model([x.clone()] * 2))


@pytest.mark.parametrize("runner", [compiled, exported])
def test_gradients_pass_through_a_merged_lookup(runner, offloaded):
    model = Model(lambda m, x: m.a(x).sum(1) * m.sum(x, None, x * m.scales) * m.mean(x))
    model.scales = nn.Parameter(torch.rand(6))
    served, x = offloaded(model), ids()
    runner(served)(x).sum().backward()
    model(x).sum().backward()
    assert_close(served.scales.grad, model.scales.grad)


@pytest.mark.parametrize("format", ["fp32", "bf16", "uint8", "uint4", "fp8_e4m3"])
def test_merging_changes_no_bit_of_a_row(format, imported, client):
    model = Model(lambda m, x: [m.a(x[:, 0]), m.b(x[:, 1:2]), m.a(x), m.b(x[0, 0]), m.a(x[:0])])
    model.a.weight.data[:, 0] = -0.0
    prefix = imported(model, "--tensor", "?.weight", "--format", format)
    served, x = offload(model, client, prefix=prefix, tables=["?.weight"]), ids()
    alone, merged = served(x), served(x)
    for one, other in zip(alone, merged, strict=True):
        assert other.is_contiguous() and torch.equal(one.view(torch.int32), other.view(torch.int32))


def test_example_inputs_make_the_first_forward_one_request(offloaded, count):
    model = Model(interleaved)
    assert count(offloaded(model, example_inputs=ids()), model, ids()) == 1


def test_a_branch_is_right_at_once_and_soon_merged(offloaded, count):
    def branching(m, x):
        if x.max() < 5:
            return m.a(x) + m.small(x) + m.b(x)
        return m.a(x) + m.b(x + 1) + m.b(x + 2)

    model = Model(branching)
    served = offloaded(model, example_inputs=ids() % 5)
    counts = [count(served, model, ids() % (5 if turn % 2 else 20)) for turn in range(12)]
    assert counts[0] == 3 and counts[4:] == [1] * 8


def test_a_branch_that_is_no_longer_taken_is_no_longer_fetched(offloaded, count, requests):
    model = Model(lambda m, x: m.a(x) + m.b(x) + (m.b(x + 1) if len(x) == 1 else 0))
    served = offloaded(model, example_inputs=ids(1))
    for _ in range(20):
        count(served, model, ids())
    assert [len(features) for features in requests] == [2]


def test_a_guess_neither_hides_nor_causes_an_error(offloaded, count):
    def guarded(m, x):
        weights = 1 / x.float()
        return m.a(x).sum(1) + m.small(x[:, 0]) + (m.sum(x, None, weights) if x.all() else 0)

    model = Model(guarded)
    served = offloaded(model, example_inputs=ids() % 4 + 1)
    count(served, model, torch.zeros_like(ids()))  # The guessed weights are infinite.
    with pytest.raises(NotFound, match=r"small\.weight.* 5"):
        served(torch.full((2, 6), 5))


def test_a_guess_that_does_not_fit_the_inputs_is_ignored(offloaded, count):
    model = Model(lambda m, x: m.a(x).sum() + m.b(x).sum() + (m.mean(x) if x.dim() == 2 else 0))
    served = offloaded(model, example_inputs=ids())
    for x in ids()[0], ids()[None], ids()[0, 0]:
        count(served, model, x)


def test_many_threads_keep_to_one_request_each(offloaded, requests):
    model = Model(lambda m, x: m.a(x[:, 0]) + m.b(x[:, 1]) + m.mean(x))
    served, inputs = offloaded(model, example_inputs=ids()), [ids(1 + n % 9) for n in range(200)]
    requests.clear()
    with ThreadPoolExecutor(40) as pool:
        assert_close(list(pool.map(served, inputs)), list(map(model, inputs)))
    assert len(requests) == len(inputs)


def test_a_compiled_part_and_a_higher_order_operator_run_while_recording(offloaded, count):
    graphs = []
    part = torch.compile(torch.sin, backend=lambda graph, _: graphs.append(graph) or graph)

    def mixed(m, x):
        rows = part(m.a(x).detach())
        return torch.cond(x.sum() > 0, torch.cos, torch.exp, [rows]) + m.b(x)

    model = Model(mixed)
    served = offloaded(model)
    assert [count(served, model, ids()) for _ in range(2)] == [2, 1] and graphs


def test_guessing_repeats_no_side_effect(offloaded):
    def sampling(m, x):
        x += 1
        m.shifts += 1
        return m.a(x) + m.b(x + m.shifts) + m.small(torch.randint(5, x.shape))

    model = Model(sampling)
    outcomes = []
    for each in offloaded(model), model:
        torch.manual_seed(1)
        x = ids()
        outcomes.append([[each(x) for _ in range(5)], x, each.shifts, torch.rand(1)])
    assert_close(*outcomes)


@dataclass(slots=True)
class Request:
    user: dict
    items: list


def test_ids_are_found_inside_any_input(offloaded, count):
    model = Model(lambda m, x: m.a(x.user["id"]) + m.b(x.items[1]) + m.b(x.items[0].long()))
    served = offloaded(model)
    inputs = [Request({"id": ids()}, [ids().float(), ids()]) for _ in range(2)]
    assert [count(served, model, each) for each in inputs] == [3, 1]


def test_bags_of_very_different_batch_sizes_are_not_filled_up(offloaded, count):
    model = Model(lambda m, x: (m.mean(x[:2]), m.sum(x), m.a(x[0]), m.sum(x[:2])))
    served = offloaded(model, example_inputs=ids())
    assert [count(served, model, ids(batch)) for batch in [100, 6000]] == [1, 3]


@pytest.mark.slow
def test_a_merged_request_that_is_too_large_is_split(tmp_path):
    model = Model(lambda m, x: m.a(x) + m.b(x))
    tables = {f"{name}.weight": Table(getattr(model, name).weight.detach()) for name in "ab"}
    publish(tmp_path, tables)
    with (
        serve(tmp_path, "--max-request-bytes", "65536") as server,
        Client(server.address) as client,
    ):
        served = offload(copy.deepcopy(model), client, tables=list(tables), example_inputs=ids())
        x = ids(1000)
        assert_close(served(x), model(x))
