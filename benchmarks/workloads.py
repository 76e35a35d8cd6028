"""The workloads that every benchmark shares. Each has one feature per table."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ZIPF_EXPONENT = 1.05


@dataclass(frozen=True)
class Workload:
    name: str
    tables: int
    rows: int
    dim: int
    samples: int
    shortest_bag: int
    longest_bag: int
    output: str  # "sum", or "padded" to the longest bag.
    dtype: str
    keyed: bool = False

    def draw(
        self, rng: np.random.Generator, zipf: bool = False
    ) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """The feature-major ids and lengths of one request."""
        bags = self.tables * self.samples
        lengths = rng.integers(self.shortest_bag, self.longest_bag + 1, bags, np.int32)
        count = int(lengths.sum())
        if not zipf:
            return rng.integers(0, self.rows, count), lengths
        # The inverse of the power law's distribution, cut off at the table's end. The prime
        # scatters the popular rows over the table.
        power = 1 - ZIPF_EXPONENT
        ranks = (1 + rng.random(count) * ((self.rows + 1) ** power - 1)) ** (1 / power)
        return ranks.astype(np.int64) * 2_654_435_761 % self.rows, lengths


SINGLE = Workload("single", 26, 200_000, 64, 1, 1, 1, "sum", "fp16")
RANK = Workload("rank", 26, 200_000, 64, 128, 5, 5, "sum", "fp16")
HISTORY = Workload("history", 4, 1_000_000, 64, 16, 0, 200, "padded", "fp16")
BULK = Workload("bulk", 8, 1_000_000, 128, 1024, 40, 40, "sum", "fp32")
# Many rows read and few bytes returned, so that a light client can fill several cores.
LONG = Workload("long", 8, 200_000, 64, 32, 200, 200, "sum", "fp16", keyed=True)
