import numpy as np
import pytest

from embank_server.store.tables.key_index import EMPTY, _find, build_index, find_rows, keys_by_row

COUNT = 50_000
STEPS = np.arange(COUNT)


def home_slot(key, capacity):
    """The hash as docs/store-format.md states it."""
    mixed = (key + capacity * 0x9E3779B97F4A7C15) % 2**64
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
    return (mixed ^ mixed >> 31) * capacity >> 64


def mean_probes(index):
    slots = enumerate(index.tolist())
    size = len(index)
    return 1 + np.mean([(at - home_slot(key, size)) % size for at, (key, row) in slots if row >= 0])


@pytest.mark.parametrize("count", [0, 1, 2, 3, 17, 1000])
def test_every_key_is_found_and_no_other(count):
    extremes = [-1, 0, -(2**63), 2**63 - 1]
    keys = np.array([*extremes, *range(5, 10_000, 7)][: count + 100])
    index = build_index("t", np.array_split(keys[:count], 3))
    assert find_rows(index, keys).tolist() == [*range(count), *[EMPTY] * 100]
    assert keys_by_row(index, count).tolist() == keys[:count].tolist()
    assert index.nbytes <= max(24 * count, 32)


@pytest.mark.parametrize(
    "keys",
    [STEPS, STEPS << 32, STEPS << 47, -STEPS, STEPS * (COUNT * 3 // 2), STEPS * (2**32 + 1)],
    ids=["serial", "times 2^32", "top bits", "negative", "times capacity", "repeated halves"],
)
def test_patterned_ids_probe_like_random_ones(keys):
    assert mean_probes(build_index("t", [keys])) < 2.15  # Knuth: 2 at a load of two thirds.


def test_the_first_keys_of_one_index_spread_over_another():
    index = build_index("t", [STEPS])
    keys = index[index[:, 1] != EMPTY, 0][: COUNT // 2]
    assert mean_probes(build_index("t", [keys])) < 2.15


def test_each_kernel_compiles_once():
    index = build_index("t", [STEPS[:4]])
    unaligned = np.frombuffer(b"x" + STEPS[:4].tobytes(), np.int64, offset=1)
    for ids in (STEPS[:4], unaligned, STEPS[:4].repeat(2)[::2]):
        assert find_rows(index, ids).tolist() == [0, 1, 2, 3]
    assert len(_find.signatures) == 1
