"""For the release to run: writes a store with every kind of commit, and prints what it holds."""

import json
import sys

import numpy as np

from embank_kernels.formats import FORMATS
from embank_server import Table, publish, upsert
from embank_server.store.listing import read_values
from embank_server.store.reader import Store

IDS = np.array([0, 1, 2, 7, -1, 2**40])


def write(path):
    # Only the release has these modules.
    from embank_server.store.compaction import compact, compact_locked
    from embank_server.store.publishing import drop
    from embank_server.store.rollback import rollback

    rows = np.random.default_rng(0).standard_normal((9, 5))
    tables = {name: Table(rows[:3], format=name) for name in FORMATS}
    publish(path, tables | {"keyed": Table(rows[:3], IDS[3:], "uint8")}, metadata={"run": "1"})
    store = Store(path)
    upsert(path, {"keyed": ([0], rows[3:4]), "uint4": ([1], rows[4:5])})
    compact(store)
    upsert(path, {"keyed": ([1], rows[5:6])}, delete={"keyed": [7]})
    compact_locked(store, largest_patch=np.inf)
    drop(store, ["fp16"])
    rollback(store, 2, ["fp16"])
    upsert(path, {"keyed": ([2], rows[6:7]), "fp32": ([0], rows[7:8])})


def read(path):
    """For each version and table, the row of each of IDS."""
    store = Store(path)
    return [
        {
            name: [row if row is None else row.tolist() for row in read_values(state, name, IDS)]
            for name in state.tables
        }
        for state in map(store.state, range(1, store.head() + 1))
    ]


if __name__ == "__main__":
    write(sys.argv[1])
    print(json.dumps(read(sys.argv[1])))
