import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from embank_kernels import reference
from embank_kernels.formats import FORMATS
from embank_server import upsert
from embank_server.importers import comparison
from embank_server.store.reader import Store


def figures(output, first_word):
    """The relative RMS, the worst row's error and number, and the cosine of one line."""
    (line,) = (each for each in output.splitlines() if each.startswith(f"{first_word} "))
    found = re.search(r"([\d.]+)% +([\d.]+)% \(row (\d+)\) +([\d.]+)$", line)
    return [float(each) for each in found.groups()]


def expected_figures(given, stored):
    given, stored = given.astype(float), stored.astype(float)
    lengths = np.linalg.norm(given, axis=1)
    errors = np.linalg.norm(stored - given, axis=1)
    cosines = (given * stored).sum(1) / lengths / np.linalg.norm(stored, axis=1)
    rms = 100 * np.linalg.norm(errors) / np.linalg.norm(lengths)
    worst = errors / lengths
    places = [(rms, 1e-3), (100 * worst.max(), 1e-3), (worst.argmax(), 0), (cosines.mean(), 1e-6)]
    return [pytest.approx(value, abs=last_digit) for value, last_digit in places]


@pytest.mark.parametrize("format", FORMATS)
def test_rows_are_those_of_the_reference(importer, vectors, format):
    np.save("t.npy", vectors)
    expected = reference.quantize_rows(torch.from_numpy(vectors), format)
    np.testing.assert_array_equal(importer.one("t.npy", "--format", format).rows, expected)


def test_stochastic_rounding_does_not_depend_on_the_blocks(importer, vectors):
    np.save("t.npy", vectors)
    table = importer.one("t.npy", "--format", "uint4", "--rounding", "stochastic", "--seed", 2**63)
    expected = reference.quantize_rows(torch.from_numpy(vectors), "uint4", 2**63)
    np.testing.assert_array_equal(table.rows, expected)


@pytest.mark.parametrize("scale", [1, 1e30, 1e-30])
def test_the_summary_tells_what_was_saved_and_lost(importer, scale):
    vectors = np.random.default_rng(0).standard_normal((100, 64), np.float32) * scale
    np.save("movies.npy", vectors)
    output = importer.output("movies.npy", "--format", "uint4")
    assert re.search(r"movies +100 +64 +dense +uint4 +4.0 kB +21.6 kB \(84%\)", output)
    stored = importer.tables()["movies"].values
    assert figures(output, "movies") == expected_figures(vectors, stored)


def test_rows_of_zeros_and_tables_without_rows_are_exact(importer):
    for rows in (0, 3):
        np.save("t.npy", np.zeros((rows, 4)))
        assert "exact" in importer.output("t.npy", "--format", "uint8", "--replace")
        importer.tables()["t"].assert_holds(np.zeros((rows, 4)))


@pytest.mark.parametrize(("file", "step"), [("t.npy", 5), ("t.csv", 8)])
def test_a_dry_run_compares_all_formats_on_a_spread_sample(
    importer, vectors, monkeypatch, file, step
):
    monkeypatch.setattr(comparison, "_SAMPLE_VALUES", 60)
    vectors[40] *= 1e6
    np.save("t.npy", vectors)
    np.savetxt("t.csv", vectors, delimiter=",")
    output = importer.output(file, "--dry-run")
    assert not importer.store.exists()
    sample = torch.from_numpy(vectors[::step])
    assert f"50 rows of dim 6, fp32, dense ids; errors of a sample of {len(sample)} rows" in output
    assert re.search("fp32 .* exact", output) and re.search("fp16 .* out of range", output)
    for format in ("bf16", "fp8_e4m3", "fp8_e5m2", "uint8", "uint4"):
        stored = reference.dequantize_rows(reference.quantize_rows(sample, format), format, 6)
        rms, worst, row, cosine = figures(output, format)
        assert [rms, worst, row / step, cosine] == expected_figures(sample.numpy(), stored.numpy())
    error = importer.refuses(file, "--format", "fp16")
    assert re.search("(row 40|line 41) holds a value beyond the range of fp16", error)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tensor", "w"], "--tensor does not apply to npy files"),
        (["--id-column", "id"], "--id-column does not apply"),
        (["--dim", 6], "--dim does not apply"),
        (["--no-header"], "--no-header does not apply"),
        (["--ids", "string"], "--ids does not apply"),
        (["--layout", "fused-8bit"], "--layout is for packed uint8 rows"),
        (["--rounding", "stochastic"], "--rounding does not apply"),
        (["--format", "fp16", "--rounding", "stochastic"], "not fp16"),
        (["--format", "uint8", "--seed", 1], "only to stochastic"),
        (["--allow-pickle"], "--allow-pickle applies only"),
    ],
)
def test_an_option_that_does_not_apply_is_an_error(importer, vectors, flags, message):
    np.save("t.npy", vectors)
    assert message in importer.refuses("t.npy", *flags)


def test_names_types_and_overwriting(importer, vectors):
    assert "t.npy does not exist" in importer.refuses("t.npy")
    with Path("t.data").open("wb") as file:
        np.save(file, vectors)
    assert "--file-type" in importer.refuses("t.data")
    flags = "--file-type", "npy", "--table", "../[bold]\x1b"
    assert "../[bold]\\x1b " in importer.output("t.data", *flags)
    assert "--replace" in importer.refuses("t.data", *flags)
    assert "version 2" in importer.output("t.data", *flags, "--replace")


LIST = """
[[import]]
file = "movies.npy"
keys = "ids.npy"
format = "fp16"

[[import]]
file = "words.csv"
table = "tags"
id-column = 1
header = false
"""


def test_a_list_of_files_is_one_commit_or_none(importer, vectors, ids):
    folder = Path("model")
    folder.mkdir()
    np.save(folder / "movies.npy", vectors)
    np.save(folder / "ids.npy", ids)
    (folder / "all.toml").write_text(LIST, encoding="utf-8-sig", newline="\r\n")
    (folder / "words.csv").write_text("a,0,1\nb,0.5,nan\n")
    assert "words.csv, line 2" in importer.refuses("model/all.toml")
    assert "--format does not apply" in importer.refuses("model/all.toml", "--format", "uint8")

    (folder / "words.csv").write_text("a,0,1\nb,0.5,2.0\n")
    output = importer.output("model/all.toml", "--prefix", "tue/", "--metadata", "run=7")
    assert "version 1: imported 2 tables" in output
    importer.tables()["tue/movies"].assert_holds(vectors.astype(np.float16), ids)
    importer.tables()["tue/tags"].assert_holds([[0, 1], [0.5, 2]], "ab")
    assert Store(importer.store).commit(1).metadata == {"run": "7"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[import]\n", "line 1"),
        ("", "needs an [[import]] section"),
        ('format = "uint8"\n[[import]]\nfile = "t.npy"', "format is not in an [[import]]"),
        ('[[import]]\ntable = "t"', "[[import]] 1: file is missing"),
        ('[[import]]\nfile = "t.npy"\nfromat = "uint8"', "fromat is not one of"),
        ('[[import]]\nfile = "t.npy"\nformat = "int3"', "'int3' is not one of"),
        ('[[import]]\nfile = "t.npy"\nallow-pickle = true', "allow-pickle is not one of"),
        ('[[import]]\nfile = "t.npy"\ndim = 1.5', "dim takes"),
        ('[[import]]\nfile = "~no such user/t.npy"', "no known home folder"),
        ('[[import]]\nfile = "t.npy"\n' * 2, "two tables the name t"),
    ],
)
def test_a_faulty_list_is_refused(importer, vectors, text, message):
    np.save("t.npy", vectors)
    Path("all.toml").write_text(text)
    assert message in importer.refuses("all.toml")


@pytest.mark.parametrize("format", ["uint8", "bf16"])
@pytest.mark.parametrize("keyed", [True, False])
def test_export_writes_what_lookups_would_give(importer, vectors, ids, format, keyed):
    np.savez("t.npz", w=vectors, ids=ids)
    flags = ["--keys-tensor", "ids"] if keyed else ["--ids", "none"]
    first = importer.one("t.npz", "--format", format, *flags)
    changes = {"table": ([ids[3] if keyed else 3], np.ones((1, 6)))}
    upsert(importer.store, changes, delete={"table": ids[:2]} if keyed else None)
    table = importer.tables()["table"]
    for file in ("out.safetensors", "out.parquet"):
        assert importer.run("export", "table", file).exit_code == 0
        assert "--replace" in importer.run("export", "table", file).stderr

    tensors = safetensors.torch.load_file("out.safetensors")
    table.assert_holds(tensors["vectors"].float(), tensors.get("ids"))
    assert tensors["vectors"].dtype == (torch.bfloat16 if format == "bf16" else torch.float32)
    frame = pd.read_parquet("out.parquet")
    np.testing.assert_array_equal(np.stack(frame["vector"]), table.values)
    assert frame["id"].tolist() == (table.ids or list(range(50)))

    importer.run("export", "table", "out.parquet", "--version", 1, "--replace")
    importer.one("out.parquet").assert_holds(first.values, first.ids or range(50))


def test_a_failed_export_leaves_no_file(importer, vectors):
    np.save("t.npy", vectors)
    importer.output("t.npy")
    assert "no table 'nope'" in importer.run("export", "nope", "out.parquet").stderr
    assert ".safetensors or .parquet" in importer.run("export", "t", "out.csv").stderr
    assert {each.name for each in Path().iterdir()} == {"store", "t.npy"}


def test_no_damage_ends_in_a_traceback(importer, vectors):
    small = vectors[:4, :3].copy()
    frame = pd.DataFrame(small, ["a", '"b', "c d", "é"])
    saved = {"w": torch.from_numpy(small), "other": np.arange(9)}
    Path("in").mkdir()
    torch.save(saved, "in/t.pt", pickle_protocol=4, _use_new_zipfile_serialization=False)
    np.savez_compressed("in/t.npz", small)
    frame.to_parquet("in/t.parquet")
    frame.to_csv("in/t.tsv", sep="\t")
    Path("in/t.vec").write_text("2 2\nroute 66 0.1 0.2\n  0.3 0.4\n")
    Path("in/t.bin").write_bytes(b"1 3\na " + small[0].tobytes())
    chance = np.random.default_rng(0)
    for original in sorted(Path("in").iterdir()):
        for _ in range(25):
            data = bytearray(original.read_bytes())
            data[chance.integers(len(data))] = chance.integers(256)
            Path(original.name).write_bytes(data)
            result = importer.run("import", original.name, "--dry-run")
            assert result.exit_code == 0 or original.name in result.stderr


def test_a_terminal_gets_a_progress_bar_and_npy_needs_no_torch_or_pyarrow(importer, vectors):
    np.save("t.npy", vectors)
    script = (
        "import atexit, sys; from embank_server.cli import main;"
        "atexit.register(lambda: print({'torch', 'pyarrow'} & set(sys.modules))); main()"
    )
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "wb") as stderr:
        command = [sys.executable, "-c", script, "import", "store", "t.npy", "--table", "[/b]"]
        environment = os.environ | {"TERM": "xterm"}
        output = subprocess.check_output(command, stderr=stderr, env=environment, text=True)
        assert re.search(rb"\[/b\].*100%", shown.read(1 << 16))
    assert output.endswith("set()\n")


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_the_column_that_gave_the_ids_is_named(importer, flags):
    Path("t.csv").write_text("movie_id,e0,e1\n7,0.5,1.5\n")
    assert "the ids of t come from column movie_id\n" in importer.output("t.csv", *flags)


def test_a_table_is_named_after_a_link_and_not_after_its_target(importer, vectors):
    np.save("5f3a.npy", vectors)
    Path("c1d2").mkdir()
    Path("c1d2/part-0.csv").write_text("id,e0,e1\n7,0.5,1.5\n")
    for link, target in ("movies.npy", "5f3a.npy"), ("users", "c1d2"):
        Path(link).symlink_to(target)
        importer.output(link)
    assert set(importer.tables()) == {"movies", "users"}
