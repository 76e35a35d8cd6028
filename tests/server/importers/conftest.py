from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from embank import hash_id
from embank_kernels import cpu
from embank_kernels.formats import FP32
from embank_server.cli import main
from embank_server.importers import source
from embank_server.importers.text import streams
from embank_server.store.reader import Store


@dataclass
class Stored:
    format: str
    ids: list[int] | None
    values: np.ndarray
    rows: np.ndarray

    def assert_holds(self, values, ids=None):
        if ids is not None:
            ids = [hash_id(id) if isinstance(id, str) else int(id) for id in ids]
            ids = [(id + 2**63) % 2**64 - 2**63 for id in ids]
        assert self.ids == ids
        np.testing.assert_array_equal(self.values, np.asarray(values, np.float32), strict=True)


@dataclass
class Importer:
    """Runs the real command, in this process, on one store."""

    store: Path

    def run(self, command, *arguments):
        arguments = [command, str(self.store), *map(str, arguments)]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    def output(self, file, *flags):
        result = self.run("import", file, *flags)
        assert result.exit_code == 0, result.output
        return result.output

    def one(self, file, *flags):
        self.run("drop", "table")  # A replacement would keep the last one's format.
        self.output(file, "--table", "table", *flags)
        return self.tables()["table"]

    def refuses(self, file, *flags):
        """The error, having checked that it is one line and that the store is as it was."""
        before = self._files()
        result = self.run("import", file, *flags)
        assert result.exit_code != 0, result.output
        assert result.stdout == "" and result.stderr.count("\n") == 1
        assert self._files() == before
        return result.stderr

    def tables(self):
        store = Store(self.store)
        state = store.state(store.head())
        return {name: _read(state.read_table(name)) for name in state.tables}

    def _files(self):
        """Without the lock and the format marker that even an empty store has."""
        found = (each for each in self.store.glob("*/**/*") if each.is_file())
        return {each: each.read_bytes() for each in found}


def _read(table):
    chunks = list(table.chunks)
    stride = table.format.stride(table.dim)
    rows = np.concatenate([np.empty((0, stride), np.uint8), *(chunk.rows for chunk in chunks)])
    ids = [id for chunk in chunks for id in chunk.keys.tolist()] if table.keyed else None
    values = cpu.dequantize_rows(rows, table.format, table.dim, FP32)
    return Stored(table.format.name, ids, values, rows)


@pytest.fixture
def importer(tmp_path, monkeypatch):
    """Files are named relative to a fresh folder. Blocks are tiny, so that every file has many."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(source, "_BLOCK_VALUES", 64)
    monkeypatch.setattr(streams, "_BLOCK_CHARACTERS", 1000)
    return Importer(tmp_path / "store")


@pytest.fixture
def vectors():
    return np.random.default_rng(0).standard_normal((50, 6), np.float32)


@pytest.fixture
def ids():
    """Odd numbers beyond 2**53, which no float holds."""
    return np.random.default_rng(1).integers(2**60, 2**63, 50) | 1
