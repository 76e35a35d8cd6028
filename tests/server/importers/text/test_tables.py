import csv
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

WORDS = ["NA", "null", "naïve", "東京", "1990", *(f"word{each}" for each in range(45))]


def written(text, name="t.csv"):
    Path(name).write_bytes(text.encode())
    return name


def word_lines(words, vectors):
    return [
        f"{word} {' '.join(map(str, row))} \n" for word, row in zip(words, vectors, strict=True)
    ]


@pytest.mark.parametrize("strings", [False, True])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sep": "\t"},
        {"sep": " "},
        {"sep": "|"},
        {"sep": ";", "decimal": ","},
        {"sep": "\t", "decimal": ","},
        {"decimal": ","},
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"lineterminator": "\r"},
        {"quoting": csv.QUOTE_ALL},
    ],
    ids=str,
)
def test_a_frame_as_pandas_saves_it(importer, vectors, ids, strings, header, settings):
    index = pd.Index(WORDS if strings else ids, name="id")
    pd.DataFrame(vectors, index).to_csv("t.csv", header=header, **settings)
    importer.one("t.csv").assert_holds(vectors, index)


def test_pandas_unnamed_index(importer, vectors, ids):
    pd.DataFrame(vectors, ids).to_csv("t.csv")
    importer.one("t.csv").assert_holds(vectors, ids)
    pd.DataFrame(vectors).assign(movieId=ids).to_csv("t.csv")
    importer.one("t.csv").assert_holds(vectors, ids)
    pd.DataFrame(vectors, ids).assign(title=WORDS).to_csv("t.csv")
    assert "--id-column with one of unnamed, title" in importer.refuses("t.csv")
    importer.one("t.csv", "--id-column", "unnamed").assert_holds(vectors, ids)


def test_numbers_alone_are_a_dense_table(importer, vectors):
    pd.DataFrame(vectors).to_csv("t.csv.gz", index=False)
    np.savetxt("t.txt", vectors)
    importer.one("t.csv.gz").assert_holds(vectors)
    importer.one("t.txt").assert_holds(vectors)


@pytest.mark.parametrize("sep", ",;\t")
@pytest.mark.parametrize(
    "spell",
    [
        np.ndarray.tolist,
        list,
        lambda row: np.array2string(row, max_line_width=40, floatmode="unique"),
        lambda row: ",".join(map(str, row)),
        lambda row: " ".join(map(str, row)),
        lambda row: "{" + ",".join(map(str, row)) + "}",
    ],
    ids=["list", "numpy scalars", "wrapped array", "commas", "spaces", "postgres"],
)
def test_a_vector_in_one_cell(importer, vectors, sep, spell):
    words = [f'{word}, "the"\nend' for word in WORDS]
    frame = pd.DataFrame({"title": words, "embedding": [spell(row) for row in vectors]})
    frame.to_csv("t.csv", index=False, sep=sep)
    importer.one("t.csv").assert_holds(vectors, words)


@pytest.mark.parametrize(
    "text",
    [
        "Movie vectors\n\nid,x,y\n7,0.5,-1\n9,2,2.5e-1",
        "Movie vectors,,\nExported,2026,\n,,\nid,x,y\n7,0.5,-1\n,,\n9,2,0.25\n,,\n",
        "\ufeffsep=;\r\nid;x;y\r\n7;0,5;-1\r\n\r\n9;2;2,5E-01\r\n\r\n",
        "id, x, y\n 7 , +.5, -1.\n   \n9, 2, 0.25 \n",
        "id,x,y\n7,0.5,-1,\n9,2,0.25,\n",
        ",id,x,y,,\n,7,0.5,-1,,\n,9,2,0.25,,\n",
        'vector,movie\n"[0.5, -1]",7\n"[2, 0.25]",9\n',
        'movieId,title,v\n7,Apollo 13,"[0.5, -1]"\n9,1917,"[2, 0.25]"\n',
        "Exported,today\nid,0,1\n7,0.5,-1\n9,2,0.25\n",
        "id,x,y\n7,0.5,-1\n9,2,0.25" + "\n" * 3000 + ",,\n" * 1000,
        "id,1,0\n7,-1,0.5\n9,0.25,2\n",
        "x,y,id\n0.5,-1,7\n2,0.25,9\n",
        "# Movie vectors\n7,0.5,-1\n9,2,0.25\n",
        '"V1","V2"\n"7",0.5,-1\n"9",2,0.25\n',
        "id,e0,e1,note\n7,0.5,-1,\n9,2,0.25,\n",
        "id,title,e0,e1\n7,Up,0.5,-1\n9,,2,0.25\n",
    ],
    ids=lambda text: text[:30],
)
def test_a_table_as_people_and_spreadsheets_save_it(importer, text):
    importer.one(written(text)).assert_holds([[0.5, -1], [2, 0.25]], [7, 9])


@pytest.mark.parametrize(
    ("text", "option", "flags", "values", "ids"),
    [
        ("a,0,1\nb,0.5,2.0\n", "--no-header", ["--no-header"], [[0, 1], [0.5, 2]], "ab"),
        ("a,0,1\nb,0.5,2.0\n", "--header", ["--header"], [[0.5, 2]], "b"),
        ("2 1\n7 0.5\n9 2\n", "--header", ["--header"], [[0.5], [2]], [7, 9]),
        ("7;1,500\n9;2,250\n", "--decimal", ["--decimal", ","], [[1.5], [2.25]], [7, 9]),
        ("007,0.5\n9,2\n", "--ids string", ["--ids", "string"], [[0.5], [2]], ["007", "9"]),
        ("007,0.5\n9,2\n", "--ids integer", ["--ids", "integer"], [[0.5], [2]], [7, 9]),
        ("7,0.5\n9,2\npad,1\n", "--ids", ["--ids", "string"], [[0.5], [2], [1]], ["7", "9", "pad"]),
        ("a ,0.5\nb,2\n", "--ids string", ["--ids", "string"], [[0.5], [2]], ["a ", "b"]),
        ("7.0,0.5\n9.0,2\n", "--ids none", ["--ids", "none"], [[7, 0.5], [9, 2]], None),
        ("Words\na,0.5\nb,2\n", "--skip-lines", ["--skip-lines", 1], [[0.5], [2]], "ab"),
        (
            "0,7,0.5\n5,9,2\n",
            "--vector-columns",
            ["--id-column", 2, "--vector-columns", 3],
            [[0.5], [2]],
            [7, 9],
        ),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(
    importer, text, option, flags, values, ids
):
    assert option in importer.refuses(written(text))
    importer.one("t.csv", *flags).assert_holds(values, ids)


@pytest.mark.parametrize("delimiter", ",\t")
def test_numbers_in_string_ids_are_no_values(importer, delimiter):
    file = written("Apollo 13,0.5,-1\nRocky 2,2,0.25\n".replace(",", delimiter))
    importer.one(file).assert_holds([[0.5, -1], [2, 0.25]], ["Apollo 13", "Rocky 2"])


def test_one_bad_id_does_not_make_the_ids_a_dimension(importer):
    assert "line 2 has the id '8.5'" in importer.refuses(written("7,0.5\n8.5,0.5\n9,0.5\n"))


def test_a_file_of_several_blocks_and_threads(importer, monkeypatch):
    monkeypatch.undo()
    file = importer.store.with_name("t.csv")
    vectors = np.random.default_rng(0).integers(-999, 999, (30_000, 20)) / 128
    rows = (f'{id},"{row}"'.replace(" ", "\n", 1) for id, row in enumerate(vectors.tolist()))
    file.write_text("\n".join(rows))
    importer.one(file).assert_holds(vectors, range(30_000))


def test_ids_at_the_ends_of_64_bits(importer):
    ids = [-(2**63), 2**63 + 1, 2**64 - 1, 0]
    file = written("".join(f"{id},0.5\n" for id in ids))
    importer.one(file).assert_holds([[0.5]] * 4, ids)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_named_by_the_user(importer, encoding):
    Path("t.tsv").write_bytes("é\t0.5\r\nb\t2\r\n".encode(encoding))
    assert "--encoding" in importer.refuses("t.tsv")
    importer.one("t.tsv", "--encoding", encoding).assert_holds([[0.5], [2]], "éb")


@pytest.mark.parametrize("at", [0, 1, 44])
@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("99,0.5", "ends at column 2, but the table has 7 columns"),
        ("99,1,1,1,1,1,1,1", "ends at column 8"),
        ("99,1,1,,1,1,1", "has an empty cell"),
        ("99,1,1,oops,1,1,1", "has the value 'oops'"),
        ("99,1,1,nan,1,1,1", "holds NaN"),
        ("99,1,1,1e39,1,1,1", "holds NaN, a null, infinity or a value beyond fp32"),
        (",1,1,1,1,1,1", "has no id"),
        ("1.23457E+17,1,1,1,1,1,1", "has the id '1.23457E+17', which is not a plain integer"),
        (f"{2**64},1,1,1,1,1,1", f"has the id '{2**64}', beyond 64 bits"),
    ],
)
def test_a_bad_row_is_named_by_its_line(importer, vectors, at, row, problem):
    lines = pd.DataFrame(vectors, range(100, 150)).to_csv(header=False).splitlines()
    lines[at] = row
    file = written("Title\n\nid,a,b,c,d,e,f\n" + "\n\n".join(lines))
    assert f"t.csv, line {4 + 2 * at} {problem}" in importer.refuses(file)


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ('"[1, 2, 3]"', "has a vector of 3 values, but the others have 2"),
        ('"[1, 2', "has a vector with an unmatched bracket"),
        ('"[1 ...]"', "has a vector that was shortened"),
    ],
)
def test_a_bad_vector_is_named_by_its_line(importer, cell, problem):
    file = written(f'id,v\n1,"[1\n 2]"\n2,"[3, 4]"\n3,{cell}')
    assert f"t.csv, line 5 {problem}" in importer.refuses(file)


@pytest.mark.parametrize("row", ["9,2,0.25,1", ",9,2,0.25"])
def test_a_value_beyond_the_columns_is_not_dropped(importer, row):
    rows = "".join(f"{id},0.5,-1.5,\n" for id in range(100, 300))
    assert "t.csv, line 201 " in importer.refuses(written(rows + row))


def test_decimal_marks_do_not_mix(importer):
    error = importer.refuses(written("7;0,5;0,25\n9;0,5;1.250\n"))
    assert "line 2 has the value '1.250'" in error


def test_a_folder_of_parts(importer, vectors, ids):
    Path("out").mkdir()
    for empty in ("_SUCCESS", "part-00000.csv"):
        Path("out", empty).touch()
    frame = pd.DataFrame(vectors, pd.Index(ids, name="id")).add_prefix("f")
    frame[:30].to_csv("out/part-00001.csv")
    frame[30:].to_csv("out/part-00002.csv")
    importer.one("out").assert_holds(vectors, ids)

    frame[3:4].to_csv("out/part-00003.csv")
    error = importer.refuses("out")
    assert f"part-00003.csv, line 2 repeats the id {ids[3]} of out/part-00001.csv, line 5" in error
    frame[3:4].to_csv("out/part-00003.csv", header=False)
    assert "part-00003.csv does not start with the header" in importer.refuses("out")


@pytest.mark.parametrize("first_line", ["", "50 6\n"])
def test_glove_and_word2vec(importer, vectors, first_line):
    words = [",", '"', "a\xa0b", "\x85", "#", ";", ". . .", *WORDS[:43]]
    file = written(first_line + "".join(word_lines(words, vectors)), "words.txt")
    importer.output(file)
    importer.tables()["words"].assert_holds(vectors, words)


def test_a_cut_off_word2vec_file_is_refused(importer, vectors):
    text = "50 6\n" + "".join(word_lines(WORDS, vectors))
    assert "line 51 ends at column" in importer.refuses(written(text[:-30], "t.vec"))
    whole_lines = "".join(text.splitlines(keepends=True)[:-1])
    assert "announces 50 rows in its first line, but has 49" in importer.refuses(
        written(whole_lines, "t.vec")
    )
    Path("t.vec.gz").write_bytes(gzip.compress(text.encode())[:-20])
    assert "t.vec.gz is cut off" in importer.refuses("t.vec.gz")


@pytest.mark.parametrize("text", ["", "\n\n", "id,x,y\n", "just words\n"])
def test_a_file_without_rows_is_refused(importer, text):
    assert "t.csv" in importer.refuses(written(text))


def test_a_blank_column_is_named_as_the_cause(importer):
    error = importer.refuses(written("word\tvector\n\t[0.5, 1]\n\t[1.5, 2]\n", "t.tsv"))
    assert "column word is empty" in error
    error = importer.refuses(written("id,emb_0,emb_1,emb_2\n7,0.5,1.5,\n9,2.5,3.5,\n", "t.csv"))
    assert "line 2 ends at column 3" in error and "the rest of the line is blank" in error
