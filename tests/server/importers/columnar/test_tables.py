import os
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 20)


WRITERS = {
    "t.parquet": lambda table, path: pq.write_table(table, path, row_group_size=20),
    "t.feather": lambda table, path: pyarrow.feather.write_feather(table, path, chunksize=20),
    "t.arrow": write_stream,
}


def wide(vectors):
    return pd.DataFrame(vectors).add_prefix("emb_")


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize(
    "type", [pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 6)]
)
def test_a_list_column(importer, vectors, ids, file, type):
    table = pa.table({"vector": pa.array(vectors.tolist(), type), "movie": ids})
    WRITERS[file](table, file)
    importer.one(file).assert_holds(vectors, ids)


@pytest.mark.parametrize("write", ["write_parquet", "write_ipc", "write_ipc_stream"])
@pytest.mark.parametrize("kind", ["categorical", "enum", "string"])
def test_what_polars_writes(importer, vectors, write, kind):
    names = [f"a name that is too long to be inlined {each}" for each in range(50)]
    type = {"categorical": pl.Categorical, "enum": pl.Enum(names[::-1]), "string": pl.String}[kind]
    file = "t.parquet" if write == "write_parquet" else "t.arrow"
    getattr(pl.DataFrame({"item": pl.Series(names, dtype=type), "v": vectors}), write)(file)
    importer.one(file).assert_holds(vectors, names)


@pytest.mark.parametrize("file", WRITERS)
def test_uuid_ids_and_fixed_shape_tensors(importer, vectors, ids, file):
    uuids = [uuid.UUID(int=int(id) << 64 | 0xAB) for id in ids]
    columns = {"user": pa.array([each.bytes for each in uuids], pa.uuid())}
    for shape in (50, 6), (50, 1, 6):
        columns["v"] = pa.FixedShapeTensorArray.from_numpy_ndarray(vectors.reshape(shape))
        WRITERS[file](pa.table(columns), file)
        importer.one(file).assert_holds(vectors, list(map(str, uuids)))
    columns["v"] = pa.FixedShapeTensorArray.from_numpy_ndarray(vectors.reshape(50, 2, 3))
    WRITERS[file](pa.table(columns), file)
    assert "shape=[2,3]" in importer.refuses(file, "--vector-columns", "v")


def test_half_floats_stay_half_floats(importer, vectors):
    halves = vectors.astype(np.float16)
    pq.write_table(pa.table({"v": list(halves)}), "t.parquet")
    table = importer.one("t.parquet")
    table.assert_holds(halves)
    assert table.format == "fp16"


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_string_ids_are_hashed_unless_they_are_said_to_be_integers(importer, vectors, ids, dtype):
    frame = wide(vectors).assign(item=pd.Series(ids.astype(str), dtype=dtype))
    frame.to_parquet("t.parquet")
    importer.one("t.parquet").assert_holds(vectors, ids.astype(str).tolist())
    importer.one("t.parquet", "--ids", "integer").assert_holds(vectors, ids)


@pytest.mark.parametrize("type", [pa.uint64(), pa.decimal128(20)])
def test_ids_beyond_int64(importer, vectors, type):
    ids = [2**64 - 1 - each for each in range(50)]
    pq.write_table(pa.table({"id": pa.array(ids, type), "v": list(vectors)}), "t.parquet")
    importer.one("t.parquet").assert_holds(vectors, ids)


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(1, 51), pd.RangeIndex(10, 510, 10, name="movie"), np.arange(50) ** 2]
)
def test_a_pandas_index_is_the_ids_even_if_it_is_saved_as_a_range(importer, vectors, index):
    pd.DataFrame(vectors, index).to_parquet("t.parquet")
    importer.one("t.parquet").assert_holds(vectors, index)


def test_numbered_columns_go_by_their_numbers(importer, ids):
    vectors = np.random.default_rng(0).random((50, 12), np.float32)
    wide(vectors).sort_index(axis=1).assign(id=ids, title="x").to_parquet("t.parquet")
    importer.one("t.parquet").assert_holds(vectors, ids)


def test_unclear_columns_name_the_option(importer, vectors, ids):
    wide(vectors).assign(sku=ids, year=1999, bias=0.5).to_parquet("t.parquet")
    assert "--id-column with one of sku, year" in importer.refuses("t.parquet")
    assert "--vector-columns" in importer.refuses("t.parquet", "--id-column", "sku")
    for columns in ("emb_*", "emb_0:emb_5"):
        table = importer.one("t.parquet", "--id-column", "sku", "--vector-columns", columns)
        table.assert_holds(vectors, ids)

    pq.write_table(pa.table({"id": ids, "a": list(vectors), "b": list(-vectors)}), "t.parquet")
    assert "a, b hold vectors" in importer.refuses("t.parquet")
    importer.one("t.parquet", "--vector-columns", "b").assert_holds(-vectors, ids)


@pytest.mark.parametrize("name", ["id", "movie"])
def test_float_ids_are_neither_rounded_nor_dropped(importer, vectors, ids, name):
    pq.write_table(pa.table({name: ids.astype(float), "v": list(vectors)}), "t.parquet")
    assert name in importer.refuses("t.parquet")
    assert "floats lose digits" in importer.refuses("t.parquet", "--id-column", name)


def spark_folder(table):
    """As `DataFrameWriter.parquet` leaves it, with an empty part, markers and checksums."""
    Path("out/_temporary").mkdir(parents=True)
    for name in ("_SUCCESS", ".part-00000.snappy.parquet.crc", "_temporary/part-9.parquet"):
        Path("out", name).write_bytes(b"crc")
    for number, (start, rows) in enumerate([(0, 0), (0, 30), (30, 20)]):
        path = f"out/part-{number:05}.snappy.parquet"
        pq.write_table(table.slice(start, rows), path, flavor="spark", store_schema=False)
    return "out"


def test_a_folder_of_spark_ml_vectors(importer, vectors, ids):
    type = pa.struct(
        {
            "type": pa.int8(),
            "size": pa.int32(),
            "indices": pa.list_(pa.int32()),
            "values": pa.list_(pa.float64()),
        }
    )
    cells = [{"type": 1, "values": row} for row in vectors.tolist()]
    importer.output(spark_folder(pa.table({"id": ids, "features": pa.array(cells, type)})))
    importer.tables()["out"].assert_holds(vectors, ids)

    cells[7] = {"type": 0, "size": 9, "indices": range(3, 9), "values": vectors[7].tolist()}
    pq.write_table(pa.table({"id": ids, "features": pa.array(cells, type)}), "t.parquet")
    assert "row 7 is a sparse Spark vector" in importer.refuses("t.parquet")


@pytest.mark.parametrize(
    ("column", "cell", "problem"),
    [
        ("v", [1.0] * 5, "has a vector of 5 values, but the others have 6"),
        ("v", None, "has a vector of 0 values"),
        ("v", [1.0] * 5 + [None], "holds NaN, a null"),
        ("id", None, "has no id"),
        ("id", 4, "repeats the id 4 of out/part-00001.snappy.parquet, row 4"),
    ],
)
def test_a_bad_row_is_named_with_its_part(importer, vectors, column, cell, problem):
    columns = {"id": list(range(50)), "v": vectors.tolist()}
    columns[column][45] = cell
    error = importer.refuses(spark_folder(pa.table(columns)))
    assert f"out/part-00002.snappy.parquet, row 15 {problem}" in error


def test_parts_must_agree(importer, vectors, ids):
    folder = spark_folder(pa.table({"id": ids, "v": list(vectors)}))
    pq.write_table(pa.table({"id": ["7"], "v": list(vectors[:1])}), "out/part-00003.snappy.parquet")
    assert "part-00003.snappy.parquet: column id is string, unlike" in importer.refuses(folder)
    Path("out/_delta_log").mkdir()
    assert "Delta table" in importer.refuses(folder)


@pytest.mark.parametrize("file", WRITERS)
def test_cut_off_files_are_refused(importer, vectors, ids, file):
    WRITERS[file](pa.table({"id": ids, "v": list(vectors)}), file)
    os.truncate(file, Path(file).stat().st_size - 100)
    assert f"{file} is cut off" in importer.refuses(file)


def frame_of(vectors, index, **columns):
    return pd.DataFrame({**columns, "vector": list(vectors[:3])}, index)


@pytest.mark.parametrize(
    ("index", "column"),
    [
        (pd.Index([1, 2, 9], name="item"), "item"),
        (pd.RangeIndex(1, 4, name="item"), "item"),
        (pd.Index(["b", "a", "c"], name="item"), "item"),
        (pd.Index(["b", "a", "c"]), "__index_level_0__"),
    ],
)
def test_an_index_never_loses_to_a_column_that_looks_like_ids(importer, vectors, index, column):
    for rival in "image_id", "id":
        frame_of(vectors, index, **{rival: [3, 1, 2]}).to_parquet("t.parquet")
        assert f"one of {rival}, {column}," in importer.refuses("t.parquet")
    importer.one("t.parquet", "--id-column", column).assert_holds(vectors[:3], index)
    frame_of(vectors, index, year=[3, 1, 2]).to_parquet("t.parquet")
    assert f"the ids of t come from column {column}\n" in importer.output("t.parquet")
    importer.tables()["t"].assert_holds(vectors[:3], index)


def test_an_index_that_is_also_a_column_or_has_two_levels(importer, vectors):
    frame = frame_of(vectors, None, id=["b", "a", "c"], item=[1, 2, 9], image_id=[3, 1, 2])
    frame.set_index("id", drop=False).to_parquet("t.parquet")
    importer.one("t.parquet").assert_holds(vectors[:3], "bac")
    frame.drop(columns="id").set_index("item", drop=False).to_feather("t.feather")
    assert "one of item, image_id," in importer.refuses("t.feather")
    frame.drop(columns="id").set_index(["item", "image_id"]).to_parquet("t.parquet")
    assert "one of item, image_id," in importer.refuses("t.parquet")
