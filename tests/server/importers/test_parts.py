"""Folders of parts. Dask, Spark and polars write those that are in order."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from harness.tools import tool

WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "feather": lambda frame, path: frame.reset_index(drop=True).to_feather(path),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
}


def wide(vectors):
    return pd.DataFrame(vectors).add_prefix("e")


def write_parts(frame, names, ending="parquet"):
    for name, rows in zip(names, np.array_split(range(len(frame)), len(names)), strict=True):
        (path := Path("out", f"{name}.{ending}")).parent.mkdir(parents=True, exist_ok=True)
        WRITERS[ending](frame.iloc[rows], path)
    return "out"


@pytest.mark.parametrize("ending", ["parquet", "csv"])
def test_dasks_parts_go_by_their_numbers(importer, vectors, ids, ending):
    frame = dd.from_pandas(wide(vectors), npartitions=12)
    if ending == "parquet":
        frame.to_parquet("out", write_index=False, compute_kwargs={"scheduler": "sync"})
    else:
        names = {"name_function": str, "compute_kwargs": {"scheduler": "sync"}}
        with warnings.catch_warnings(action="ignore"):  # That such names do not sort as text.
            frame.to_csv("out/part.*.csv", index=False, **names)
    assert Path(f"out/part.11.{ending}").exists()
    importer.one("out").assert_holds(vectors)
    np.save("keys.npy", ids)
    importer.one("out", "--keys", "keys.npy").assert_holds(vectors, ids)
    np.save("keys.npy", ids[:20])
    assert "out has 50 rows, but keys.npy has 20 keys" in importer.refuses(
        "out", "--keys", "keys.npy"
    )


def test_dasks_index_and_its_parts_without_rows(importer, vectors):
    frame = dd.from_pandas(wide(vectors).assign(movie=range(100, 150)), npartitions=5)
    frame = frame[frame.movie >= 120]
    frame.to_parquet("out", compute_kwargs={"scheduler": "sync"})
    importer.one("out", "--id-column", "movie").assert_holds(vectors[20:], range(120, 150))
    frame.to_csv("text/*.csv", index=False, compute_kwargs={"scheduler": "sync"})
    importer.one("text").assert_holds(vectors[20:], range(120, 150))


@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize(
    "names",
    [
        [f"chunk{at}" for at in range(1, 13)],
        [f"{at}/data" for at in range(11)],
        ["part-0-a7-c000", "part-0-a7-c001", "part-1-a7-c000"],
        ["train-00000-of-00002", "train-00001-of-00002"],
        ["vectors_2026"],
    ],
    ids=lambda names: names[0],
)
def test_parts_in_a_clear_order_give_a_dense_table(importer, vectors, names, ending):
    importer.one(write_parts(wide(vectors), names, ending)).assert_holds(vectors)


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["part.0", "part.1", "part.3"], "part.3.parquet does not directly follow part.1.parquet"),
        (["part.1", "part.2"], "a part before part.1.parquet is missing"),
        (["x2", "x3"], "a part before x2.parquet is missing"),
        (["x1", "x01"], "does not directly follow"),
        (["test", "train"], "unclear whether test.parquet or train.parquet comes first"),
        (["part-0-ab", "part-0-cd"], "unclear whether"),
        (["t-00000-of-00003", "t-00001-of-00003"], "there are 2 of 3 parts"),
        (["day=0/part-0", "day=1/part-0"], "regrouped by day"),
    ],
)
def test_an_unclear_order_matters_only_without_an_id_column(importer, vectors, ids, names, problem):
    np.save("keys.npy", ids)
    write_parts(wide(vectors), names)
    for flags in [], ["--ids", "none"], ["--keys", "keys.npy"]:
        assert problem in importer.refuses("out", *flags)
    table = importer.one(write_parts(wide(vectors).assign(id=ids), names))
    np.testing.assert_array_equal(table.values[np.argsort(table.ids)], vectors[np.argsort(ids)])


def test_ids_in_the_names_of_subfolders_are_not_overlooked(importer, vectors):
    frame = pd.DataFrame({"id": [7, 9], "year": [1999, 2001], "v": list(vectors[:2])})
    frame.to_parquet("out", partition_cols=["id"], index=False)
    assert "its ids may be id, which only the names" in importer.refuses("out")


def test_the_index_of_sliced_frames(importer, vectors):
    Path("out").mkdir()
    frame = wide(vectors)
    frame[:20].to_parquet("out/0.parquet")
    frame[20:].to_parquet("out/1.parquet")
    importer.one("out").assert_holds(vectors)
    frame[30:].to_parquet("out/1.parquet")
    kept = [*range(20), *range(30, 50)]
    importer.one("out").assert_holds(vectors[kept], kept)


@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize("at", [0, 1])
def test_a_part_without_rows_may_have_no_types(importer, vectors, ids, ending, at):
    frame = pd.DataFrame({"id": ids, "v": vectors.tolist()})
    write_parts(frame, [f"part.{each}" for each in range(3) if each != at], ending)
    WRITERS[ending](pd.DataFrame(columns=["id", "v"]), f"out/part.{at}.{ending}")
    importer.one("out").assert_holds(vectors, ids)


SPARK_JOB = """
from pyspark.ml.functions import array_to_vector
from pyspark.sql import SparkSession

settings = {
    "spark.ui.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "spark.local.dir": "spark",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xverify:none",
}
with SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as spark:
    numbers = spark.range(6, numPartitions=3).selectExpr("id * 7 id", "array(id / 4, 1d) v")
    numbers.select("id", array_to_vector("v")).write.parquet("keyed")
    numbers.select("v").write.option("maxRecordsPerFile", 1).parquet("dense")
"""


@pytest.mark.slow
def test_what_spark_writes(importer):
    tool("java")
    # Not in this process: Spark forks and closes every file, which can abort gRPC's threads.
    loopback = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"}
    subprocess.run([sys.executable, "-c", SPARK_JOB], env=os.environ | loopback, check=True)
    vectors = [[each / 4, 1] for each in range(6)]
    importer.one("keyed").assert_holds(vectors, range(0, 42, 7))
    importer.one("dense").assert_holds(vectors)
    next(Path("dense").glob("part-00001-*-c000.*")).unlink()
    assert "does not directly follow" in importer.refuses("dense")
