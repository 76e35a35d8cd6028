"""The hit rate of the hot-row cache's policy on Zipf ids. It needs no GPU, and times nothing.

One table of `rank` has room for a tenth of its rows. A round samples ids and rebuilds the cache;
then the hot set moves to other rows. Hit rates are exact, from each id's probability.
"""

import numpy as np

from benchmarks.measure import print_table
from benchmarks.workloads import RANK, ZIPF_EXPONENT
from embank_server.engine.devices.cuda import hot_rows


def simulate(rows: int, rounds: int, samples: int) -> tuple[float, list[float], list[float]]:
    """The best hit rate possible, and that after each round, before and after the shift."""
    rng, room = np.random.default_rng(0), rows // 10
    odds = np.arange(1, rows + 1) ** -ZIPF_EXPONENT
    odds /= odds.sum()
    counts: dict[str, hot_rows.Counts] = {}
    rates = []
    for shifted in rng.permutation(odds), rng.permutation(odds):
        for _ in range(rounds):
            sample = hot_rows.sample_of(rng.choice(rows, samples, p=shifted), row_bytes=1)
            counts = hot_rows.recounted(counts, {"table": sample}, room)
            rates.append(shifted[hot_rows.hottest(counts, room)["table"].ids].sum())
    return odds[:room].sum(), rates[:rounds], rates[rounds:]


if __name__ == "__main__":
    best, before, after = simulate(RANK.rows, rounds=16, samples=1 << 18)
    print(f"The best possible is {best:.1%}.\n")
    print_table(
        ["ids sampled", "from an empty cache", "since a shift"],
        [(f"{n << 18:,}", f"{before[n - 1]:.1%}", f"{after[n - 1]:.1%}") for n in (1, 2, 4, 8, 16)],
    )
