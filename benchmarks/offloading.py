"""What an offloaded layer adds to a call of the SDK: `python -m benchmarks.offloading`.

One caller runs forwards under inference_mode against a real server, by turns with the SDK's own
lookup of the same ids from a `Batch`. The tables are small, as their size changes nothing in the
client.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from benchmarks.measure import print_table, take_turns
from benchmarks.workloads import RANK
from embank import Batch, Client, Feature
from embank.torch import offload, one_version
from embank_server import Table, publish
from tests.support.servers import serve

WORKLOAD = replace(RANK, rows=1000)
NAMES = [f"table{number}" for number in range(WORKLOAD.tables)]


def measure(client: Client, rng: np.random.Generator) -> list[list[object]]:
    ids, lengths = map(torch.from_numpy, WORKLOAD.draw(rng))
    matrices = ids.view(len(NAMES), WORKLOAD.samples, -1).unbind()
    shape = WORKLOAD.rows, WORKLOAD.dim
    configs = [EmbeddingBagConfig(*shape, name) for name in NAMES]
    collection = offload(EmbeddingBagCollection(configs), client)
    bags = nn.ModuleDict({name: nn.EmbeddingBag(*shape, mode="sum") for name in NAMES})
    offload(nn.ModuleDict({"embedding_bags": bags}), client)
    features = [Feature(name) for name in NAMES]
    whole = Batch(ids.numpy(), lengths.numpy())
    first = Batch(matrices[0].numpy().ravel(), whole.lengths[: WORKLOAD.samples])

    def every_bag(_: int) -> None:
        with one_version():
            torch.cat([bag(own) for bag, own in zip(bags.values(), matrices, strict=True)], 1)

    with torch.inference_mode():
        figures = take_turns(
            {
                "one table, SDK": lambda _: client.lookup(features[:1], first),
                "one `nn.EmbeddingBag`": lambda _: bags[NAMES[0]](matrices[0]),
                "26 tables, SDK": lambda _: client.lookup(features, whole),
                "an `EmbeddingBagCollection` of 26": lambda _: collection(
                    KeyedJaggedTensor(NAMES, ids, lengths=lengths)
                ),
                "26 of `nn.EmbeddingBag`": every_bag,
            },
            calls=30,
        )
    return [[name, figure] for name, figure in figures.items()]


def main() -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(WORKLOAD.rows, WORKLOAD.dim))
    with tempfile.TemporaryDirectory() as folder:
        publish(Path(folder, "store"), {name: Table(rows, format="uint8") for name in NAMES})
        with serve(Path(folder, "store")) as server, Client(server.address) as client:
            print_table(["`rank`, in fp32", "us a call"], measure(client, rng))


if __name__ == "__main__":
    main()
