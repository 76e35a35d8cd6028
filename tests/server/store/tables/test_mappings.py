"""More table files than a process may map."""

from pathlib import Path

import numpy as np
import pytest

from embank_server import Table, publish
from embank_server.store.errors import Damaged
from embank_server.store.reader import Store
from embank_server.store.tables import mappings
from tests.server.store.contents import contents, overwrite, vectors

MAPS = Path("/proc/self/maps")


@pytest.mark.skipif(not MAPS.exists(), reason="the limit is Linux's")
def test_files_past_the_limit_are_read_and_checked_and_take_few_mappings(tmp_path, monkeypatch):
    publish(tmp_path, {"t": Table(vectors(*range(200)), partitions=200)})
    store, before = Store(tmp_path, mappings.FileWatch()), MAPS.read_text().count("\n")
    entry, limit = store.state(1).table("t"), 4 * (len(mappings._MAPPED) + 10)
    monkeypatch.setattr(mappings, "_max_mappings", lambda: limit)
    bases = [store.open_base(entry, number) for number in range(200)]
    assert MAPS.read_text().count("\n") - before < 60
    assert bases[0].file.is_mapped and not bases[-1].file.is_mapped
    assert contents(store) == {"t": {id: id for id in range(200)}}

    overwrite(path := bases[-1].file.path, bytes(path.stat().st_size))
    assert (bases[-1].rows.view(np.float32) == 199).all() and not bases[-1].rows.flags.writeable
    with pytest.raises(Damaged, match="checksum"):
        store.open_base(entry, 199)


@pytest.mark.slow
def test_a_process_holds_the_files_of_17_tables_of_4096_partitions(tmp_path):
    publish(tmp_path, {"t": Table(vectors(7))})
    store = Store(tmp_path)
    base = store.state(1).table("t").base
    held = [store.backend.map_file(base) for _ in range(17 * 4096)]
    assert (held[0].data == held[-1].data).all()
