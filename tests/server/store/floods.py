"""Back-pressure at a small scale, for the tests of random histories."""

from contextlib import contextmanager

import pytest

from embank_server.store import api
from embank_server.store.upkeep import compaction, pacing
from embank_server.store.upkeep.maintenance import Maintenance

ROW_BYTES = 24  # Of a row of `contents.vectors`, with its id.


@contextmanager
def outrunning_compaction(store, fold):
    """One row makes a compaction due, and `fold` makes it only once this process's writer waits.

    Yields a check that upserts of one row have not piled up.
    """
    heads = []

    def start(*_, idle):
        heads.append(store.head())
        if heads[-3:] == heads[-1:] * 3:
            fold()

    def check():
        assert store.header(store.head()).backlog_bytes <= most_bytes

    most_bytes = max(store.header(store.head()).backlog_bytes, pacing.SLOW * ROW_BYTES) + ROW_BYTES
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Maintenance, "start", start)
        patch.setattr(compaction, "BACKLOG_BYTES", ROW_BYTES)
        patch.setattr(compaction, "SHARE_OF_BASE", 0)
        patch.setattr(pacing, "RENEW_S", 0)
        # A pacer of its own, which neither inherits a pause nor leaves one behind.
        maintenance = Maintenance(store.backend, give_way=False)
        patch.setattr(api, "_maintenance_of", lambda path: maintenance)
        yield check
