"""A server's follower in the test's thread, so that a test can commit between two of its reads."""

import ctypes
from itertools import count

import numpy as np

from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.following.follower import Follower
from embank_server.engine.following.loader import Loader
from embank_server.engine.tables import addressing
from embank_server.engine.tables.versions import Versions
from embank_server.store.reader import Store
from embank_server.store.tables.mappings import FileWatch


class Following:
    def __init__(self, path, meanwhile=None, after_looks=0):
        """`meanwhile` runs while it starts: just after that look for the newest version, from 0."""
        store, watch, looks = Store(path), FileWatch(), count()
        newest_version, self._meanwhile = store.backend.newest_version, meanwhile

        def look():
            version = newest_version()
            if next(looks) == after_looks:
                self._interfere()
            return version

        store.backend.newest_version, self.versions = look, Versions(None)
        self.follower = Follower(store, watch, Loader(CpuDevice(), [], None), self.versions, False)
        self.follower.load_head()
        self._interfere()

    def _interfere(self):
        meanwhile, self._meanwhile = self._meanwhile, None
        if meanwhile:
            meanwhile()

    def contents(self, ids_of):
        self.follower._follow()
        assert self.versions.obstacle is None
        return rows_in(self.versions.newest, ids_of)


def rows_in(snapshot, ids_of):
    """{table: {id: number}} of these ids, as the kernels find them."""
    found = {}
    for name, ids in ids_of.items():
        descriptor = snapshot.tables[name].descriptor()
        addresses = addressing.find_ids(descriptor, snapshot.version, np.array(ids))
        pairs = zip(ids, addresses.tolist(), strict=True)
        found[name] = {id: ctypes.c_float.from_address(at).value for id, at in pairs if at != -1}
    return found
