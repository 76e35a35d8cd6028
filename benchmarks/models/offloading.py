"""What offloading adds to a forward: `python -m benchmarks.models.offloading`.

One caller runs forwards under inference_mode against a real server, by turns with the model's own
tables and with the SDK's own lookup of the same ids. The tables are small, as their size changes
nothing in the client.
"""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from benchmarks.measure import print_table, take_turns, verdict
from benchmarks.workloads import RANK
from embank import Batch, Client, Feature
from embank.torch import offload
from embank_server import Table, publish
from harness.servers import serve

WORKLOAD = replace(RANK, rows=1000)
NAMES = [f"table{number}" for number in range(WORKLOAD.tables)]
FIELDS, DIM, CANDIDATES, HISTORY = 26, 16, 128, 20
MAX_REQUESTS, MAX_TIMES_LOCAL = 2, 2.5


class Din(nn.Module):
    """In the style of the Deep Interest Network: 27 nn.Embedding layers, and 28 lookups."""

    def __init__(self) -> None:
        super().__init__()
        self.fields = nn.ModuleList(nn.Embedding(WORKLOAD.rows, DIM) for _ in range(FIELDS))
        self.items = nn.Embedding(WORKLOAD.rows, DIM, padding_idx=0)
        self.attention = nn.Sequential(nn.Linear(4 * DIM, 36), nn.PReLU(), nn.Linear(36, 1))
        self.top = nn.Sequential(
            nn.Linear((FIELDS + 2) * DIM, 200),
            nn.PReLU(),
            nn.Linear(200, 80),
            nn.PReLU(),
            nn.Linear(80, 1),
        )

    def forward(self, fields: Tensor, candidate: Tensor, history: Tensor) -> Tensor:
        rows = [layer(fields[:, at]) for at, layer in enumerate(self.fields)]
        return self.score(rows, self.items(candidate), self.items(history), history)

    def score(self, fields: list[Tensor], item: Tensor, seen: Tensor, history: Tensor) -> Tensor:
        query = item.unsqueeze(1).expand_as(seen)
        weights = self.attention(torch.cat([query, seen, query - seen, query * seen], 2))
        interest = (weights * (history != 0).unsqueeze(2) * seen).sum(1)
        return self.top(torch.cat([*fields, item, interest], 1))


class CountingClient(Client):
    requests = 0

    def lookup(self, *args, **kwargs):
        self.requests += 1
        return super().lookup(*args, **kwargs)


def measure_din(client: CountingClient, local: Din) -> list[list[object]]:
    shapes = (CANDIDATES, FIELDS), (CANDIDATES,), (CANDIDATES, HISTORY)
    fields, candidate, history = batch = [torch.randint(WORKLOAD.rows, each) for each in shapes]
    served = offload(copy.deepcopy(local), client)
    tables = [*(f"fields.{at}.weight" for at in range(FIELDS)), "items.weight", "items.weight"]
    features = [Feature(f"f{at}", table, "jagged") for at, table in enumerate(tables)]
    lengths = np.repeat([1] * (FIELDS + 1) + [HISTORY], CANDIDATES)

    def by_hand(*_: Tensor) -> Tensor:
        ids = np.concatenate([fields.numpy().T, candidate.numpy(), history.numpy()], axis=None)
        *rows, item, seen = map(
            torch.from_numpy, client.lookup(features, Batch(ids, lengths)).values()
        )
        return local.score(rows, item, seen.view(CANDIDATES, HISTORY, DIM), history)

    forwards = {
        "local": local,
        "one lookup by hand": by_hand,
        "offloaded": served,
        "local, compiled": torch.compile(local, fullgraph=True),
        "offloaded, compiled": torch.compile(served, fullgraph=True),
    }
    requests = {}
    for name, forward in forwards.items():
        forward(*batch)
        before = client.requests
        torch.testing.assert_close(forward(*batch), local(*batch))
        requests[name] = client.requests - before
    timed = {name: lambda _, forward=forward: forward(*batch) for name, forward in forwards.items()}
    figures = take_turns(timed, calls=50)
    rows = []
    for name, figure in figures.items():
        times = figure.median / figures["local, compiled" if "compiled" in name else "local"].median
        met = requests[name] <= MAX_REQUESTS and times <= MAX_TIMES_LOCAL
        target = verdict(met) if name.startswith("offloaded") else ""
        rows.append([name, figure, requests[name], f"{times:.2f}", target])
    return rows


class Bags(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding_bags = nn.ModuleDict(
            {name: nn.EmbeddingBag(WORKLOAD.rows, WORKLOAD.dim, mode="sum") for name in NAMES}
        )

    def forward(self, matrices: tuple[Tensor, ...]) -> Tensor:
        pairs = zip(self.embedding_bags.values(), matrices, strict=True)
        return torch.cat([bag(own) for bag, own in pairs], 1)


def measure_bags(client: Client, rng: np.random.Generator) -> list[list[object]]:
    ids, lengths = map(torch.from_numpy, WORKLOAD.draw(rng))
    matrices = ids.view(len(NAMES), WORKLOAD.samples, -1).unbind()
    shape = WORKLOAD.rows, WORKLOAD.dim
    configs = [EmbeddingBagConfig(*shape, name) for name in NAMES]
    collection = offload(EmbeddingBagCollection(configs), client)
    bags = offload(Bags(), client)
    features = [Feature(name) for name in NAMES]
    whole = Batch(ids.numpy(), lengths.numpy())
    first = Batch(matrices[0].numpy().ravel(), whole.lengths[: WORKLOAD.samples])

    figures = take_turns(
        {
            "one table, SDK": lambda _: client.lookup(features[:1], first),
            "one `nn.EmbeddingBag`": lambda _: bags.embedding_bags[NAMES[0]](matrices[0]),
            "26 tables, SDK": lambda _: client.lookup(features, whole),
            "an `EmbeddingBagCollection` of 26": lambda _: collection(
                KeyedJaggedTensor(NAMES, ids, lengths=lengths)
            ),
            "26 of `nn.EmbeddingBag`": lambda _: bags(matrices),
        },
        calls=30,
    )
    return [[name, figure] for name, figure in figures.items()]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(WORKLOAD.rows, WORKLOAD.dim))
    din = Din().eval()
    tables = {name: Table(rows, format="uint8") for name in NAMES} | {
        f"{name}.weight": Table(layer.weight.detach())
        for name, layer in din.named_modules()
        if isinstance(layer, nn.Embedding)
    }
    with tempfile.TemporaryDirectory() as folder:
        publish(Path(folder, "store"), tables)
        with (
            serve(Path(folder, "store")) as server,
            CountingClient(server.address) as client,
            torch.inference_mode(),
        ):
            columns = ["us a forward", "requests", "times local", "target"]
            print_table(["27 of `nn.Embedding`", *columns], measure_din(client, din))
            print_table(["`rank`, in fp32", "us a call"], measure_bags(client, rng))


if __name__ == "__main__":
    main()
