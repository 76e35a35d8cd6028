"""Tables small enough to write down: fp32 rows that repeat one number."""

import os

import numpy as np
from click.testing import CliRunner

from embank_server import upsert
from embank_server.cli import main
from embank_server.store.backends.bucket.s3 import S3
from embank_server.store.layout import Url
from embank_server.store.upkeep.compaction import compact_locked

DIM = 4
FIRST = {"dense": {0: 0, 1: 1, 2: 2}, "keyed": {10: 10, 20: 20, 30: 30}}


def vectors(*numbers):
    return np.repeat(np.array(numbers, np.float32)[:, None], DIM, axis=1)


def put(store, table, rows, **options):
    return upsert(store.path, {table: (list(rows), vectors(*rows.values()))}, **options)


def run(command, store, *arguments, **options):
    return CliRunner().invoke(main, [command, str(store.path), *map(str, arguments)], **options)


def compact_to_patches(store):
    with store.backend.maintenance_lock():
        return compact_locked(store, largest_patch=np.inf)


def encoded(store, name, version=None):
    """The ids and the stored bytes of a table."""
    source = store.state(store.head() if version is None else version).read_table(name)
    chunks = list(source.chunks)
    no_rows = np.empty((0, source.format.stride(source.dim)), np.uint8)
    rows = np.concatenate([no_rows, *(chunk.rows for chunk in chunks)])
    assert len(rows) == source.rows
    if source.keyed:
        return [id for chunk in chunks for id in chunk.keys.tolist()], rows
    assert not rows[source.erased].any()
    ids = np.setdiff1d(np.arange(len(rows)), source.erased)
    return ids.tolist(), rows[ids]


def contents(store, version=None):
    """{table: {id: number}}"""
    version = store.head() if version is None else version
    tables = {}
    for name in store.state(version).tables:
        ids, rows = encoded(store, name, version)
        values = rows.view(np.float32)
        assert (values == values[:, :1]).all()
        tables[name] = dict(zip(ids, values[:, 0].tolist(), strict=True))
        assert len(tables[name]) == len(ids)
    return tables


def files(folder):
    """The bytes of every file that has any."""
    if isinstance(folder, Url):
        s3 = S3(folder.bucket)
        names = [each.name for each in s3.entries(folder) if each.size_bytes]
        return {name: s3.read(folder / name)[0] for name in names}
    paths = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def overwrite(path, data):
    """In place, as root's `cp` would. Table files are read-only to anyone else."""
    if isinstance(path, Url):
        return S3(path.bucket).write(path, data)
    if not os.access(path, os.W_OK):
        path.chmod(0o644)
    return path.write_bytes(data)


def remove(path):
    return S3(path.bucket).delete([path]) if isinstance(path, Url) else path.unlink()
