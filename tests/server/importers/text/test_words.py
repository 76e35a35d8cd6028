"""word2vec and GloVe, as gensim and the original tool write them."""

from pathlib import Path

import numpy as np
import pytest
import xxhash
from gensim.models import KeyedVectors

PLAIN = [f"word{each}" for each in range(44)]


def saved(tokens, vectors, file="t.vec", **settings):
    model = KeyedVectors(vectors.shape[1])
    model.add_vectors(tokens, vectors[: len(tokens)])
    model.save_word2vec_format(file, **settings)
    return file


def as_the_c_tool_writes(tokens, vectors, binary):
    values = [row.tobytes() if binary else " ".join(map(str, row)).encode() for row in vectors]
    rows = (b"%b %b\n" % each for each in zip(tokens, values, strict=False))
    Path("t.bin").write_bytes(b"%d %d\n" % (len(tokens), vectors.shape[1]) + b"".join(rows))
    return "t.bin"


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "tokens",
    [
        ["route 66", "the"],
        ["the", "route 66", "new york 2 go", "web 2.0", "a  b"],
        [" ", "a"],
        ["a", " ", "\t", "\xa0", "\u3000"],
        [*PLAIN, " ", "route 66", "1 2", "."],
    ],
    ids=lambda tokens: str(tokens[-4:]),
)
def test_phrases_and_spaces_are_tokens(importer, vectors, tokens, header):
    file = saved(tokens, vectors, write_header=header)
    importer.one(file).assert_holds(vectors[: len(tokens)], tokens)


def test_under_a_header_all_tokens_may_be_phrases_or_quoted(importer, vectors):
    tokens = ["route 66", "apollo 13", '"rocky 2"']
    importer.one(saved(tokens, vectors)).assert_holds(vectors[:3], tokens)


def test_spaces_that_align_a_table_are_no_part_of_its_tokens(importer):
    for header in "", "2 2\n":
        Path("t.txt").write_text(f"{header}cat     0.5  0.25\n    a  -0.5  1.25\n")
        importer.one("t.txt").assert_holds([[0.5, 0.25], [-0.5, 1.25]], ["cat", "a"])


def test_a_phrase_is_told_from_a_row_with_a_value_too_many(importer):
    Path("t.txt").write_text("route 66 0.1 0.2\nthe 0.3 0.4\n")
    importer.one("t.txt").assert_holds([[0.1, 0.2], [0.3, 0.4]], ["route 66", "the"])
    Path("t.txt").write_text("a 0.5 0.6\nweb 2.5 0.1 0.2\nthe 0.3 0.4\n")
    error = importer.refuses("t.txt")
    assert "line 2 ends at column 4" in error and "--ids string" in error
    table = importer.one("t.txt", "--ids", "string")
    table.assert_holds([[0.5, 0.6], [0.1, 0.2], [0.3, 0.4]], ["a", "web 2.5", "the"])


@pytest.mark.parametrize("header", [True, False])
def test_no_extra_value_passes_for_part_of_a_token(importer, vectors, header):
    lines = Path(saved(PLAIN, vectors, write_header=header)).read_text().splitlines()
    for at in range(1, 20):
        Path("t.vec").write_text("\n".join([*lines[:at], f"{lines[at]} 0.5", *lines[at + 1 :]]))
        assert f"line {at + 1} ends at column 8" in importer.refuses("t.vec")


@pytest.mark.parametrize("binary", [True, False])
def test_a_token_cut_within_a_character_keeps_its_bytes(importer, vectors, binary):
    tokens = ["東京".encode()[:cut] for cut in (3, 4, 5, 6)] + ["café".encode()[:-1], b"a"]
    ids = [xxhash.xxh64_intdigest(each) for each in tokens]
    file = as_the_c_tool_writes(tokens, vectors, binary)
    assert "utf-8 if tokens were cut" in importer.refuses(file)
    importer.one(file, "--encoding", "utf-8").assert_holds(vectors[:6], ids)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("word", ["café", "naïve"])
def test_another_encoding_is_not_taken_for_cut_tokens(importer, vectors, binary, word):
    file = as_the_c_tool_writes([b"a", word.encode("cp1252")], vectors, binary)
    assert "--encoding" in importer.refuses(file)
    importer.one(file, "--encoding", "cp1252").assert_holds(vectors[:2], ["a", word])


@pytest.mark.parametrize(
    ("file", "binary"), [("t.bin", True), ("t.bin.gz", True), ("t.bin", False)]
)
def test_gensims_bin_files(importer, vectors, file, binary):
    tokens = [*PLAIN, '"Heroes"', " ", "東京", "7"]
    importer.output(saved(tokens, vectors, file, binary=binary))
    importer.tables()["t"].assert_holds(vectors[:48], tokens)


def test_binary_under_another_name(importer, vectors):
    file = saved(PLAIN, np.round(vectors), "t.txt", binary=True)
    assert "--file-type word2vec-binary" in importer.refuses(file)
    importer.one(file, "--file-type", "word2vec-binary").assert_holds(np.round(vectors[:44]), PLAIN)


def test_a_binary_file_that_is_cut_or_shifted_is_refused(importer, vectors):
    data = Path(saved(PLAIN, vectors, "t.bin", binary=True)).read_bytes()
    Path("t.bin").write_bytes(data[:-3])
    assert "t.bin is cut off in row 43 of 44" in importer.refuses("t.bin")
    Path("t.bin").write_bytes(data + b"more")
    assert "goes on after row 43" in importer.refuses("t.bin")
    for phrase in "new york", "route 66", "a b":
        saved(["a", phrase, "b"], vectors, "t.bin", binary=True)
        assert "t.bin, row " in importer.refuses("t.bin")
