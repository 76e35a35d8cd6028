"""How fast `embank-server import` is, and in how much memory.

    python -m benchmarks.importing [--quick] [--folder FOLDER]

The large files are timed as the whole command in a new process, from its start to its synced
commit. Memory is the peak of that process's own pages (RssAnon, read every 5 ms), which leaves out
the mapped file. The disk's speed is that of writing and syncing as many bytes as the store gets.
The other imports run the same command inside this process, as start-up would drown them.

Kernels are compiled beforehand and inputs are in the page cache. Contenders take turns, and the
last rows of each imported table are checked against the input. FOLDER needs 10 GB.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import safetensors.numpy
from click.testing import CliRunner

from benchmarks.measure import Figure, print_table, verdict
from embank import hash_id
from embank_kernels import cpu
from embank_kernels.formats import FP32, UINT8
from embank_server.cli import main as cli
from embank_server.store.reader import Store

ROUNDS = 5
CHECKED_ROWS = 100


@dataclass
class Import:
    """One command, the last rows that it must store, and what its runs took."""

    file: Path
    last_values: np.ndarray
    last_keys: np.ndarray | None = None
    flags: tuple[str, ...] = ()
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    stored_bytes: int = 0
    index_bytes: int = 0

    def run(self, new_process: bool) -> None:
        store = self.file.with_name("store")
        arguments = ["import", str(store), str(self.file), "--format", "uint8", *self.flags]
        start = time.perf_counter()
        status = (
            self._spawn(arguments) if new_process else CliRunner().invoke(cli, arguments).exit_code
        )
        self.seconds.append(time.perf_counter() - start)
        if status:
            raise SystemExit(f"importing {self.file.name} failed")
        if not self.stored_bytes:
            self._check(Store(store))
        shutil.rmtree(store)

    def _spawn(self, arguments: list[str]) -> int:
        command = [sys.executable, "-m", "embank_server", *arguments]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                if own := re.search(r"RssAnon:\s+(\d+) kB", status):
                    self.peak_bytes = max(self.peak_bytes, int(own[1]) * 1024)
                time.sleep(0.005)
        return process.returncode

    def _check(self, store: Store) -> None:
        (entry,) = store.state(store.head()).tables.values()
        base = store.open_base(entry)
        found = slice(-CHECKED_ROWS, None) if self.last_keys is None else base.find(self.last_keys)
        values = cpu.dequantize_rows(base.rows[found], UINT8, entry.dim, FP32)
        half_step = np.ptp(self.last_values, axis=1, keepdims=True) / 255 / 2
        if not (np.abs(values - self.last_values) <= half_step * 1.001).all():
            raise SystemExit(f"{self.file.name} was imported wrongly")
        self.stored_bytes = entry.base.size_bytes
        self.index_bytes = 0 if base.index is None else base.index.nbytes

    def megabytes_a_second(self) -> Figure:
        return Figure([self.file.stat().st_size / 1e6 / each for each in self.seconds])


def random_rows(rows: int, dim: int) -> np.ndarray:
    values = np.random.default_rng(0).random((rows, dim), np.float32)
    values -= 0.5
    return values


def take_turns(imports: list[Import], new_process: bool = False) -> None:
    os.sync()  # Or the first commit would wait for the input to reach the disk.
    for _ in range(ROUNDS):
        for each in imports:
            each.run(new_process)


def write_seconds(path: Path, size_bytes: int) -> float:
    block = os.urandom(4 << 20)
    start = time.perf_counter()
    with path.open("wb") as file:
        for _ in range(0, size_bytes, len(block)):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    path.unlink()
    return seconds


def large_files(folder: Path, scale: float) -> None:
    values = random_rows(int(7_812_500 * scale), 128)
    imports = [
        Import(folder / f"t.{e}", values[-CHECKED_ROWS:].copy()) for e in ("npy", "safetensors")
    ]
    np.save(imports[0].file, values)
    safetensors.numpy.save_file({"t": values}, imports[1].file)
    size = values.nbytes
    del values
    take_turns(imports, new_process=True)
    disk = size / 1e6 / write_seconds(folder / "probe", imports[0].stored_bytes)
    print(f"{size / 1e9:.1f} GB of fp32, dim 128, to uint8. The disk allows {disk:,.0f} MB/s.\n")
    print_table(
        ["file", "MB/s", "500 MB/s or the disk's speed", "memory, MB", "under 1 GB"],
        [
            [
                each.file.suffix,
                each.megabytes_a_second(),
                verdict(each.megabytes_a_second().median >= min(500, disk)),
                f"{each.peak_bytes / 1e6:,.0f}",
                verdict(each.peak_bytes < 1e9),
            ]
            for each in imports
        ],
    )


def keyed_rows(folder: Path, scale: float) -> None:
    counts = [int(millions * 1e6 * scale) for millions in (1, 3, 10)]
    values = random_rows(counts[-1], 32)
    keys = np.random.default_rng(1).integers(-(2**63), 2**63, counts[-1])
    imports = []
    for count in counts:
        file, key_file = folder / f"{count}.npy", folder / f"{count}.keys.npy"
        np.save(file, values[:count])
        np.save(key_file, keys[:count])
        last = slice(count - CHECKED_ROWS, count)
        imports.append(Import(file, values[last], keys[last], ("--keys", str(key_file))))
    take_turns(imports)
    print("Keyed fp32 rows of dim 32, to uint8.\n")
    sized = list(zip(counts, imports, strict=True))
    row_ns = [Figure([seconds / count * 1e9 for seconds in each.seconds]) for count, each in sized]
    print_table(
        ["rows", "seconds", "ns a row", "index, bytes a row", "at most 24"],
        [
            [
                f"{count:,}",
                f"{Figure(each.seconds):.2f}",
                ns,
                f"{each.index_bytes / count:.1f}",
                verdict(each.index_bytes <= 24 * count),
            ]
            for (count, each), ns in zip(sized, row_ns, strict=True)
        ],
    )
    growth = row_ns[-1].median / row_ns[0].median
    print(
        f"A row of the largest table takes {growth:.2f}x the time of a row of the smallest. "
        f"Linear, taken as at most 1.25x: {verdict(growth <= 1.25)}.\n"
    )


def write_other_files(folder: Path, scale: float) -> Iterator[Import]:
    values = random_rows(int(200_000 * scale), 64)
    ids = np.arange(len(values)) * 7919
    words = [f"word{each}" for each in ids]
    last = values[-CHECKED_ROWS:]
    columns = {f"e{number}": column for number, column in enumerate(values.T)}

    vectors = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
    pyarrow.parquet.write_table(pa.table({"id": ids, "vector": vectors}), folder / "t.parquet")
    yield Import(folder / "t.parquet", last, ids[-CHECKED_ROWS:])

    pyarrow.csv.write_csv(pa.table({"id": ids, **columns}), folder / "t.csv")
    yield Import(folder / "t.csv", last, ids[-CHECKED_ROWS:])

    glove = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ", quoting_style="none")
    pyarrow.csv.write_csv(pa.table({"word": words, **columns}), folder / "glove.txt", glove)
    last_keys = np.array([hash_id(word) for word in words[-CHECKED_ROWS:]])
    yield Import(folder / "glove.txt", last, last_keys)

    # One token in a thousand has a quote, which costs a pass to see how the file is quoted.
    tokens = [word + '"' * (at % 1000 == 1) for at, word in enumerate(words[:-CHECKED_ROWS])]
    with (folder / "glove.txt").open() as lines, (folder / "unquoted.tsv").open("w") as file:
        for token, line in zip(tokens + words[-CHECKED_ROWS:], lines, strict=True):
            file.write(token + line[line.index(" ") :].replace(" ", "\t"))
    yield Import(folder / "unquoted.tsv", last, last_keys)

    entries = (
        b"%b %b" % (word.encode(), row.tobytes()) for word, row in zip(words, values, strict=True)
    )
    (folder / "word2vec.bin").write_bytes(b"%d %d\n" % values.shape + b"".join(entries))
    yield Import(folder / "word2vec.bin", last, last_keys)


def other_files(folder: Path, scale: float) -> None:
    imports = list(write_other_files(folder, scale))
    take_turns(imports)
    print("Other files of dim 64, to uint8. They have no target.\n")
    print_table(
        ["file", "MB", "MB/s"],
        [
            [e.file.name, f"{e.file.stat().st_size / 1e6:,.0f}", e.megabytes_a_second()]
            for e in imports
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Times `embank-server import`.")
    parser.add_argument("--quick", action="store_true", help="rehearse with small files")
    parser.add_argument("--folder", help="where the files go; it should be on a disk")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        file, keys = Path(folder, "warm.npy"), Path(folder, "keys.npy")
        values, ids = random_rows(CHECKED_ROWS, 8), np.arange(CHECKED_ROWS)
        np.save(file, values)
        np.save(keys, ids)
        Import(file, values, ids, ("--keys", str(keys))).run(new_process=False)
    for section in (large_files, keyed_rows, other_files):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            section(Path(folder), 0.02 if arguments.quick else 1)


if __name__ == "__main__":
    main()
