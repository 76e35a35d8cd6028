import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

TOKENS = ["the", '"hello', "of", 'world"', "x"]


def keyed(importer, vectors, file, tokens, *flags):
    np.save("t.npy", vectors[: len(tokens)])
    importer.one("t.npy", "--keys", file, *flags).assert_holds(vectors[: len(tokens)], tokens)


@pytest.mark.parametrize("tokens", [TOKENS, ["a", '"Heroes"', "b"], [*TOKENS, '"Heroes"', '"']])
def test_unquoted_tsv_keys_stay_as_written(importer, vectors, tokens):
    text = "".join(f"{each}\n" for each in tokens)
    Path("keys.tsv").write_text(text)
    keyed(importer, vectors, "keys.tsv", tokens)
    Path("keys.tsv.gz").write_bytes(gzip.compress(f"word\n{text}".encode()))
    keyed(importer, vectors, "keys.tsv.gz", tokens, "--header")


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("tokens", [[*TOKENS, '"Heroes"', "a\tb"], ["a", "b\nc", "d"]])
def test_tsv_keys_that_pandas_quoted(importer, vectors, tokens, quoting):
    pd.Series(tokens).to_csv("keys.tsv", sep="\t", header=False, index=False, quoting=quoting)
    keyed(importer, vectors, "keys.tsv", tokens)


@pytest.mark.parametrize("file", ["vocab.txt", "vocab.csv", "vocab.tsv"])
def test_unicodes_spaces_and_line_ends_are_tokens(importer, vectors, file):
    tokens = ["a", "\u2028", "\u2029", "\x85", "\xa0", "\u3000", "\x1c", "b\u2028c"]
    Path(file).write_text("\n".join(tokens) + "\n \n")
    keyed(importer, vectors, file, tokens)


def test_a_line_of_spaces_is_a_token_if_the_ids_are_said_to_be_strings(importer, vectors):
    Path("vocab.txt").write_text("a\n \nb\n\n")
    keyed(importer, vectors, "vocab.txt", ["a", " ", "b"], "--ids", "string")


def test_the_projectors_pair_of_files(importer, vectors):
    np.savetxt("vectors.tsv", vectors[:5], delimiter="\t")
    Path("metadata.tsv").write_text("\n".join(TOKENS))
    importer.one("vectors.tsv", "--keys", "metadata.tsv").assert_holds(vectors[:5], TOKENS)


def test_a_column_of_ids_is_no_dimension_under_keys(importer, vectors, ids):
    np.save("keys.npy", ids)
    pd.DataFrame(vectors, range(100, 150)).to_csv("t.csv", header=False)
    assert "column 1 may hold ids" in importer.refuses("t.csv", "--keys", "keys.npy")
    table = importer.one("t.csv", "--keys", "keys.npy", "--vector-columns", "2:7")
    table.assert_holds(vectors, ids)


@pytest.mark.parametrize(
    ("saved", "tokens"),
    [
        ({"Ġb": 1, " ": 2, "7": 3, '"a"': 0}, ['"a"', "Ġb", " ", "7"]),
        ({1: "b", 0: "a"}, "ab"),
        (["b", "a"], "ba"),
        ({2**64 - 1: 1, 7: 0}, [7, 2**64 - 1]),
        ([2**63 + 1, 5], [2**63 + 1, 5]),
    ],
)
def test_a_vocab_json_gives_each_token_its_row(importer, vectors, saved, tokens):
    Path("vocab.json").write_text(json.dumps(saved))
    keyed(importer, vectors, "vocab.json", tokens)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"a": 1, "b": 2, "c": 3}', "does not clearly give one id to each row from 0 to 2"),
        ('{"a": 0, "b": 1, "c": 1}', "see the entry 'c': 1"),
        ('{"a": 0, "b": -1, "c": 2}', "see the entry 'b': -1"),
        ('{"a": 0, "b": 1.5, "c": 2}', "see the entry 'b': 1.5"),
        ('{"a": 0.0, "b": 1.0, "c": 2.0}', "see the entry 'a': 0.0"),
        ('{"a": 0, "b": "1", "c": 2}', "see the entry 'b': '1'"),
        ('{"a": 0, "b": true, "c": null}', "see the entry 'b': True"),
        ('{"0": "a", "7": "b", "2": "c"}', "see the entry '7': 'b'"),
        ('{"0": 1, "1": 2, "2": 0}', "either side of its entries could be the rows"),
        ('{"model": {"vocab": {}}}', "holds neither"),
        ("[1.0, 2.0, 3.0]", "may have lost digits"),
        ('["a", "\\ud800", "c"]', "not UTF-8"),
        ('{"a": 0, ', "is not valid JSON"),
    ],
)
def test_a_vocab_json_that_is_no_map_of_rows(importer, vectors, text, problem):
    np.save("t.npy", vectors[:3])
    Path("vocab.json").write_text(text)
    assert problem in importer.refuses("t.npy", "--keys", "vocab.json")
