"""A workload's tables in a store. A baseline runs this too, so it uses only public names."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.serving.tables import chunks
from benchmarks.workloads import Workload
from embank_server import Table, publish

KeyOf = Callable[[NDArray[np.int64]], NDArray[np.int64]]  # From row numbers to ids.


def table_name(table: int) -> str:
    return f"table{table}"


def publish_tables(
    store: Path,
    workload: Workload,
    keyed: bool = False,
    key_of: KeyOf = np.asarray,
    partitions: int = 1,
) -> None:
    keys = key_of(np.arange(workload.rows)) if keyed or workload.keyed else None

    def table(number: int) -> Table:
        values = (rows.values() for _, rows in chunks(workload, number))
        return Table(values, keys=keys, format="uint8", partitions=partitions)

    publish(store, {table_name(number): table(number) for number in range(workload.tables)})
