"""`embank-server diff`, against the same figures from NumPy."""

import json
import tracemalloc

import numpy as np
import pytest

from embank_server import Table, alias, erase, publish, upsert
from embank_server.store import diff
from embank_server.store.reader import Store
from tests.server.store.contents import compact_to_patches, run, vectors


def records(store, *arguments, status=0):
    result = run("diff", store, *arguments, "--json")
    assert result.exit_code == status, result.output
    return list(map(json.loads, result.stdout.splitlines()))


@pytest.mark.parametrize("keyed", [(False, False), (True, True), (False, True)])
@pytest.mark.parametrize("partitions", [(1, 1), (3, 2)])
def test_the_figures_are_those_of_the_rows_as_they_are_read(
    tmp_path, monkeypatch, keyed, partitions
):
    monkeypatch.setattr(diff, "_MOST_BLOCK_ROWS", 16)
    rng, path, model = np.random.default_rng(0), tmp_path / "store", {}
    for name, count, is_keyed, parts in zip(
        ("old", "new"), (100, 90), keyed, partitions, strict=True
    ):
        ids = rng.permutation(np.arange(-20, 130))[:count] if is_keyed else np.arange(count)
        values = rng.standard_normal((count, 5), np.float32)
        publish(path, {name: Table(values, keys=ids if is_keyed else None, partitions=parts)})
        rows = model[name] = dict(zip(ids.tolist(), values, strict=True))
        for written, deleted in (ids[:30], ids[30:35]), (np.r_[ids[20:32], 89], ids[:3]):
            compact_to_patches(Store(path))
            fresh = rng.standard_normal((len(written), 5), np.float32)
            deleted = np.setdiff1d(deleted, written) if is_keyed else deleted[:0]
            upsert(path, {name: (written, fresh)}, delete={name: deleted})
            rows.update(zip(written.tolist(), fresh, strict=True))
            for id in deleted.tolist():
                del rows[id]
        erase(path, name, [gone := int(ids[50])])
        del rows[gone]

    [found] = records(Store(path), "old", "new")
    for name, rows in model.items():
        norms = np.linalg.norm(list(rows.values()), axis=1)
        figures = [found[name][key] for key in ("rows", "mean_norm", "max_norm")]
        assert figures == pytest.approx([len(rows), norms.mean(), norms.max()])
    common = sorted(model["old"].keys() & model["new"].keys())
    old, new = (np.array([rows[id] for id in common], np.float64) for rows in model.values())
    distances = np.linalg.norm(new - old, axis=1)
    cosines = (old * new).sum(axis=1) / np.linalg.norm(old, axis=1) / np.linalg.norm(new, axis=1)
    assert (found["common_ids"], found["overlap"]) == (len(common), len(common) / len(model["old"]))
    assert found["moved"] == pytest.approx(
        {
            "rows": len(common),
            "changed_rows": len(common),
            "mean_cosine": cosines.mean(),
            "mean_distance": distances.mean(),
            "max_distance": distances.max(),
            "farthest_id": common[distances.argmax()],
        }
    )


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    path = tmp_path_factory.mktemp("diff") / "store"
    tables = {
        "mon/gone": Table(vectors(1)),
        "mon/items": Table(vectors(0, 1, 1, 2), keys=[1, 2, 3, 4]),
        "tue/items": Table(vectors(0, 4, -1, 5), keys=[1, 2, 3, 5], format="fp16"),
        "tue/young": Table(vectors(1)),
        "narrow": Table(np.ones((1, 2)), keys=[2]),
        "empty": Table(np.empty((0, 4)), keys=[]),
        "huge": Table(vectors(3e38, -3e38)),
        "eguh": Table(vectors(-3e38, 3e38)),
    }
    publish(path, tables)
    alias(path, "live/", "mon/")
    return Store(path)


def test_prefixes_pair_their_tables_up(days):
    result = run("diff", days, "live/", "tue/", "--min-overlap", 0.75)
    assert result.exit_code == 1
    assert result.output.splitlines() == [
        "mon/gone -> (no table)",
        "  old     1 rows, dim 4, fp32, dense ids; norms: mean 2, max 2",
        "  FAILED  overlap 0 is below 0.75",
        "mon/items -> tue/items",
        "  old     4 rows, dim 4, fp32, integer ids; norms: mean 2, max 4; 1 rows of zeros",
        "  new     4 rows, dim 4, fp16, integer ids; norms: mean 5, max 10; 1 rows of zeros",
        "  ids     overlap 0.75: 3 in both, 1 only old, 1 only new",
        "  moved   2 rows; mean cosine 0.3333; distances: mean 3.333, max 6 (id 2)",
        "(no table) -> tue/young",
        "  new     1 rows, dim 4, fp32, dense ids; norms: mean 2, max 2",
    ]


@pytest.mark.parametrize(
    ("old", "new", "flags", "failure"),
    [
        ("mon/items", "tue/items", "--min-overlap .75 --min-cosine .3 --max-norm-ratio 2.5", None),
        ("mon/items", "tue/items", "--min-overlap .76", "overlap 0.75 is below 0.76"),
        ("mon/items", "tue/items", "--min-cosine .4", "mean cosine 0.333333 is below 0.4"),
        ("mon/items", "tue/items", "--max-norm-ratio 2", "mean norms differ 2.5 times, over 2"),
        ("tue/items", "mon/items", "--max-norm-ratio 2", "mean norms differ 2.5 times, over 2"),
        ("mon/items", "live/items", "--min-overlap 1 --min-cosine 1 --max-norm-ratio 1", None),
        ("mon/items", "narrow", "--min-cosine -1", "there are no rows to take a cosine of"),
        ("mon/items", "empty", "--max-norm-ratio 9", "mean norms differ inf times, over 9"),
        ("empty", "mon/items", "--min-overlap 1 --min-cosine 1", None),
        ("huge", "eguh", "--min-cosine 0", "mean cosine -1 is below 0"),
    ],
)
def test_thresholds_set_the_exit_status(days, old, new, flags, failure):
    [found] = records(days, old, new, *flags.split(), status=int(bool(failure)))
    assert found["failures"] == ([failure] if failure else [])


STRICTEST = "--min-overlap", 1, "--min-cosine", 1, "--max-norm-ratio", 1


def test_the_order_and_the_rounding_of_sums_miss_no_threshold(tmp_path):
    rows, keys = np.random.default_rng(0).standard_normal((999, 3), np.float32), np.arange(999)
    tables = {str(parts): Table(rows, keys, partitions=parts) for parts in range(1, 7)}
    publish(tmp_path / "s", tables | {"ones": Table(np.ones((3, 2))), "twos": Table([[2, 2]] * 3)})
    for name in tables:
        records(Store(tmp_path / "s"), "1", name, *STRICTEST)
    records(Store(tmp_path / "s"), "ones", "twos", "--min-cosine", 1)


def test_a_table_that_has_gone_or_lost_all_rows_misses_every_threshold(tmp_path):
    empty, zeros = Table(np.empty((0, 4)), keys=[]), Table(vectors(0), keys=[1])
    publish(tmp_path / "s", {"mon/gone": empty, "mon/zeros": zeros, "tue/zeros": empty})
    found = records(Store(tmp_path / "s"), "mon/", "tue/", *STRICTEST, status=1)
    assert [len(each["failures"]) for each in found] == [3, 3]


def test_a_narrow_miss_is_told_from_its_threshold():
    side = diff.Side("items", "fp32", 4, "dense", rows=10**7, mean_norm=1.0)
    failures = diff.Thresholds(min_overlap=1).failures(
        diff.Difference(side, side, overlap=1 - 1e-7)
    )
    assert failures == ["overlap 0.9999999 is below 1"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("mon/ wed/", "no table's name starts with 'wed/'"),
        ("mon tue", "end a prefix with '/'"),
        ("mon/ narrow", "only one ends in '/'"),
        ("mon/ tue/ --min-overlap nan", "not a finite number"),
        ("mon/ tue/ --min-overlap 95", "not in the range"),
    ],
)
def test_bad_arguments_are_named(days, arguments, cause):
    result = run("diff", days, *arguments.split())
    assert result.exit_code
    assert cause in result.output


def test_memory_does_not_grow_with_the_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(diff, "_MOST_BLOCK_ROWS", 2048)
    peaks = {}
    for rows in 10, 5_000, 200_000:  # The first loads the kernels.
        table = Table(np.ones((rows, 4), np.float32), keys=np.arange(rows))
        publish(path := tmp_path / str(rows), {"old": table, "new": table})
        state = Store(path).state(1)
        tracemalloc.start()
        [found] = diff.differences(state, "old", "new")
        peaks[rows] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert found.common_ids == rows
    assert peaks[200_000] < 1.5 * peaks[5_000]
