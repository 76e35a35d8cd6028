"""Reading all that a store's versions need, to name every file that is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from embank_server.store.errors import Damaged, VersionPruned
from embank_server.store.layout import Place
from embank_server.store.log.commits import ErasureList, StoredFile
from embank_server.store.log.history import History, read_history, read_retention
from embank_server.store.reader import Store
from embank_server.store.tables.files import read_tensors
from embank_server.store.upkeep.needs import Needs


class Verified(NamedTuple):
    versions: int
    files: int
    damage: list[Damaged]
    table_files: set[StoredFile]  # All that the versions need.


def verify(store: Store) -> Verified:
    """Takes no lock and writes nothing. If pruning gets in its way, it starts again."""
    while True:
        history = read_history(store.backend)
        verified = _verify(store, history)
        if not verified.damage or read_history(store.backend) == history:
            return verified


def _verify(store: Store, history: History) -> Verified:
    damage: dict[Place, Damaged] = {}

    @contextmanager
    def noting_damage() -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            damage[error.path] = error
        except VersionPruned as error:
            path = store.layout.commit(error.version)
            damage[path] = Damaged(path, "is missing")

    with noting_damage():
        read_retention(store.backend)
    # The listing finds commits beyond a gap even if the head's mark was left before it.
    versions = history.versions(max([store.head(), *store.backend.listed_versions()]))
    needs, newest = Needs(), list[ErasureList]()
    for version in versions:
        with noting_damage():
            needs.add(state := store.state_at(store.header(version)))
            newest = list(state.erasures)
    for version in needs.commits:
        with noting_damage():
            store.commit(version)
    lists = {file: each for each in newest for file in each.files}
    for file in (files := needs.lasting_files):
        with noting_damage():
            if file in lists:
                store.read_copy(lists[file], file)
            else:
                read_tensors(store.backend.map_original(file))
    found = [damage[path] for path in sorted(damage, key=str)]
    return Verified(len(versions), len(needs.commits) + len(files), found, files)
