import os
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest


@pytest.mark.parametrize("file", ["t.csv.bz2", "t.csv.xz", "t.csv.zst", "t.csv.zip", "t.zip"])
def test_compressed_text(importer, vectors, ids, file):
    frame = pd.DataFrame(vectors, ids)
    if file.endswith(".zst"):
        with pa.output_stream(file) as stream:
            stream.write(frame.to_csv().encode())
    else:
        frame.to_csv(file)
    importer.output(file)
    importer.tables()["t"].assert_holds(vectors, ids)
    os.truncate(file, Path(file).stat().st_size - 30)
    assert f"{file} is cut off" in importer.refuses(file, "--replace")


def test_a_zip_holds_one_file(importer):
    with zipfile.ZipFile("glove.6B.zip", "w") as archive:
        archive.mkdir("glove")
        archive.writestr("glove/a.txt", "a 0.5\nb 1.5\n")
        archive.writestr("__MACOSX/glove/._a.txt", "\0")
    importer.output("glove.6B.zip")
    importer.tables()["glove.6B"].assert_holds([[0.5], [1.5]], "ab")
    with zipfile.ZipFile("glove.6B.zip", "a") as archive:
        archive.writestr("b.txt", "a 0.5\n")
    assert "holds glove/a.txt, b.txt; unpack the one" in importer.refuses("glove.6B.zip")
