import csv
import random
from pathlib import Path

import pandas as pd
import polars as pl
import pytest

TOKENS = ["the", '"hello', "of", 'world"', "x"]
PLAIN = [f"word{each}" for each in range(44)]


def unquoted(tokens, vectors, delimiter="\t", header=""):
    rows = zip(tokens, vectors, strict=False)
    text = "".join(delimiter.join([token, *map(str, row)]) + "\n" for token, row in rows)
    Path("t.tsv").write_text(header + text)
    return "t.tsv"


@pytest.mark.parametrize("header", ["", "word\ta\tb\tc\td\te\tf\n"])
@pytest.mark.parametrize(
    "tokens",
    [
        TOKENS,
        ['"Heroes"', "Heroes"],
        ['"', "a", '""', '"""', "b"],
        ['"a', "b", '"c'],
        [*PLAIN, *TOKENS, '"Heroes"'],
        [*PLAIN, '"Heroes"'],
        ['""""', *PLAIN, '5"'],
    ],
    ids=lambda tokens: str(tokens[-5:]),
)
def test_tokens_of_an_unquoted_tsv_stay_as_written(importer, vectors, tokens, header):
    file = unquoted(tokens, vectors, header=header)
    importer.one(file).assert_holds(vectors[: len(tokens)], tokens)


def test_stray_quotes_in_rows_that_leave_out_a_blank_last_cell(importer):
    rows = (f"{each}\t0.5\t1.5" + "\tseen" * (len(each) != 2) + "\n" for each in TOKENS)
    Path("t.tsv").write_text("word\te0\te1\tnote\n" + "".join(rows))
    importer.one("t.tsv").assert_holds([[0.5, 1.5]] * 5, TOKENS)


def test_stray_quotes_in_another_column_lose_no_rows(importer):
    rows = (f"{id}\t{title}\t0.5\t1.5\n" for id, title in enumerate(TOKENS))
    Path("t.tsv").write_text("id\ttitle\te0\te1\n" + "".join(rows))
    importer.one("t.tsv").assert_holds([[0.5, 1.5]] * 5, range(5))


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
@pytest.mark.parametrize("odd", [[*TOKENS, '"Heroes"'], ["a\tb", "c\nd", "e\tf\ng", *"hij"]])
def test_a_tsv_that_pandas_or_polars_quoted(importer, vectors, odd, quoting):
    tokens = [*PLAIN, *odd]
    frame = pd.DataFrame(vectors, pd.Index(tokens, name="word")).add_prefix("e")
    frame.to_csv("t.tsv", sep="\t", quoting=quoting)
    importer.one("t.tsv").assert_holds(vectors, tokens)
    style = {csv.QUOTE_MINIMAL: "necessary", csv.QUOTE_ALL: "always"}.get(quoting, "non_numeric")
    pl.from_pandas(frame.reset_index()).write_csv("t.tsv", separator="\t", quote_style=style)
    importer.one("t.tsv").assert_holds(vectors, tokens)


@pytest.mark.parametrize(
    ("written", "delimiter", "as_csv"),
    [
        (["a", '"Monsters, Inc."'], "\t", ["a", "Monsters, Inc."]),
        (["a", '"b"', '"c""d"'], "\t", ["a", "b", 'c"d']),
        (TOKENS, ",", None),
        (["a", '"b', "c", '"d'], ";", None),
    ],
)
def test_quotes_that_could_be_either_name_the_option(importer, vectors, written, delimiter, as_csv):
    file, rows = unquoted(written, vectors, delimiter), vectors[: len(written)]
    error = importer.refuses(file)
    assert "t.tsv, line 2" in error and "--quoting" in error
    importer.one(file, "--quoting", "none").assert_holds(rows, written)
    if as_csv:
        importer.one(file, "--quoting", "csv").assert_holds(rows, as_csv)


def test_random_tokens_that_pandas_wrote_come_back(importer, vectors):
    chance = random.Random(0)
    for _ in range(30):
        middles = ("".join(chance.choices('"\t\n,; a', k=chance.randint(0, 3))) for _ in range(6))
        tokens = [f"{a}{middle}{a}" for a, middle in zip('bcdef"', middles, strict=True)]
        pd.DataFrame(vectors[:6], tokens).to_csv("t.tsv", sep=chance.choice("\t,"))
        importer.one("t.tsv", "--ids", "string").assert_holds(vectors[:6], tokens)
