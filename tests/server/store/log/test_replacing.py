"""What a table must have in common with the one that it replaces, and what it takes over."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from embank_server import StoreError, Table, publish, upsert
from embank_server.cli import main
from embank_server.store.log.publishing import tables_in
from tests.server.store.contents import contents, files, put, remove, vectors

IDS = [10, 20, 30]


def replace(store, table, name="keyed", **options):
    return publish(store.path, {name: table}, replace=True, **options)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (Table(np.ones((3, 5)), IDS), "dim 5 instead of 4"),
        (Table(vectors(1, 2, 3)), "dense ids instead of integer"),
        (Table(vectors(1, 2, 3), ["a", "b", "c"]), "string ids instead of integer"),
        (Table(vectors(1), [10]), "1 rows instead of 3"),
        (Table(vectors(0, -0.0, 0), IDS), "nothing but zeros"),
        (Table(vectors(0, 0, 0), IDS, "uint8", partitions=2), "nothing but zeros"),
        (Table(vectors(1, 2, 3), [1, 2, 3], partitions=2), "no id in common"),
    ],
)
def test_a_surprising_replacement_is_refused_unless_it_is_asked_for(store, table, words):
    before = files(store.path)
    with pytest.raises(StoreError, match=f"{words}.*--no-strict"):
        replace(store, table)
    assert files(store.path) == before
    assert replace(store, table, strict=False) == 2


def test_the_old_table_counts_with_its_upserts_and_deletes(store):
    put(store, "keyed", dict.fromkeys(range(100, 106), 1), delete={"keyed": [10]})
    with pytest.raises(StoreError, match="has 3 rows instead of 8,"):
        replace(store, Table(vectors(1, 2, 3), IDS))
    with pytest.raises(StoreError, match="has no id in common"):
        replace(store, Table(vectors(1, 2, 3, 4), [10, 2, 3, 4]))
    replace(store, Table(vectors(1, 2, 3, 4), [105, 2, 3, 4]))


def test_a_placeholder_or_a_damaged_table_can_be_replaced(store):
    publish(store.path, {"zeros": Table(vectors(0)), "empty": Table(vectors(), [])})
    replace(store, Table(vectors(0, 0)), "zeros")
    replace(store, Table(vectors(1), [1]), "empty")
    remove(store.layout.tables / store.state(1).table("keyed").base.name)
    replace(store, Table(vectors(1, 2, 3), IDS))
    assert contents(store)["keyed"] == {10: 1, 20: 2, 30: 3}


def test_an_import_is_held_against_the_table_that_overtook_it(store):
    def chunks():
        yield vectors(1)
        replace(store, Table(vectors(1, 2, 3), [1, 2, 3]), strict=False)
        yield vectors(2, 3)

    with pytest.raises(StoreError, match="no id in common"):
        replace(store, Table(chunks(), IDS))


@pytest.mark.backend("folder")
def test_format_and_partitions_stay_unless_others_are_named(place, tmp_path):
    def stored():
        entry = tables_in(place)["t"]
        return entry.format.name, len(entry.partitions)

    def load(*flags):
        command = ["import", str(place), str(tmp_path / "t.npy"), "--replace", *flags]
        assert CliRunner().invoke(main, command).exit_code == 0
        return stored()

    np.save(tmp_path / "t.npy", rows := vectors(1, 2, 3))
    assert load("--format", "uint8", "--partitions", "3") == load() == ("uint8", 3)
    publish(place, {"t": Table(rows, rounding="stochastic")}, replace=True)
    assert stored() == ("uint8", 3)
    publish(place, {"t": Table(rows, format="fp16", partitions=2)}, replace=True)
    assert stored() == load() == ("fp16", 2)
    assert load("--format", "fp32", "--partitions", "1", "--no-strict") == ("fp32", 1)


@pytest.mark.backend("folder")
@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["1,1,1,1", "2,2,2,2", "3,3,3,3"], "dim 3 instead of 2"),
        (["ann,1,1", "bo,2,2", "cy,3,3"], "string ids instead of integer"),
        (["1,1,1"], "1 rows instead of 3"),
        (["1,0,0", "2,0,0"], "nothing but zeros"),
        (["4,1,1", "5,2,2"], "no id in common"),
    ],
)
def test_the_import_command_is_strict_by_default(place, tmp_path, lines, words):
    def load(lines, *flags):
        names = ["id", *(f"v{n}" for n in range(lines[0].count(",")))]
        (file := tmp_path / "t.csv").write_text("\n".join([",".join(names), *lines, ""]))
        command = ["import", str(place), str(file), "--id-column", "id", *flags]
        return CliRunner().invoke(main, command)

    usual = ["1,1,1", "2,2,2", "3,3,3"]
    assert load(usual).exit_code == load(usual, "--replace", "--strict").exit_code == 0
    assert "only with --replace" in load(usual, "--no-strict").stderr
    assert "not to --dry-run" in load(usual, "--replace", "--strict", "--dry-run").stderr
    refused = load(lines, "--replace")
    assert refused.exit_code and words in refused.stderr
    assert "version 3" in load(lines, "--replace", "--no-strict").stdout


@pytest.mark.backend("folder")
@pytest.mark.parametrize(
    "row",
    [
        [[123456789, 0, 0, 0]],
        [[0.5, -123456789, 0, 0]],
        np.full((1, 4), 2**24 + 1, np.int32),
        np.full((1, 4), 2**63 - 1),
        np.full((1, 4), 2**64 - 1, np.uint64),
    ],
)
def test_an_integer_that_would_change_is_refused(store, row):
    with pytest.raises(StoreError, match=r"the integer -?\d+ in vectors would become"):
        publish(store.path, {"new": Table(row)})
    with pytest.raises(StoreError, match="would become"):
        upsert(store.path, {"keyed": ([10], row)})
    upsert(store.path, {"keyed": ([10, 20], [[2**40] * 4, [123456789.0] * 4])})
    assert contents(store)["keyed"] == {10: 2**40, 20: 123456792, 30: 30}


def test_an_import_refuses_such_an_integer_too(tmp_path):
    pd.DataFrame({"id": [1, 2], "a": [1, 123456789], "b": 0.5}).to_parquet(
        file := tmp_path / "t.parquet"
    )
    flags = "--id-column", "id", "--vector-columns", "[ab]"
    result = CliRunner().invoke(main, ["import", str(tmp_path / "store"), str(file), *flags])
    assert "has the integer 123456789, which fp32 would change" in result.stderr


@pytest.mark.parametrize("row", ["{},{},0.5", '{},"[{}, 1]"', "word{} {} 0.5"])
def test_text_is_held_to_that_as_well(tmp_path, row):
    def load(value):
        (file := tmp_path / "t.txt").write_text(f"{row.format(1, 0.5)}\n{row.format(2, value)}\n")
        arguments = "import", str(tmp_path / "store"), str(file), "--no-header", "--replace"
        return CliRunner().invoke(main, arguments)

    assert "line 2 has the integer -123456789, which fp32 would change" in load(-123456789).stderr
    assert [load(each).exit_code for each in (2**40, "123456789.0", "1.23456789e8")] == [0] * 3
