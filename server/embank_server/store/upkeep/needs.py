"""Lists the files that it takes to read some versions."""

from embank_server.store.log.commits import StoredFile
from embank_server.store.reader import State


class Needs:
    """The commits and table files that it takes to read some versions."""

    def __init__(self) -> None:
        self.commits: set[int] = set()
        self.files: set[StoredFile] = set()
        self._lists: set[StoredFile] = set()
        self._newest: State | None = None
        self._added: dict[int, int] = {}  # By manifest, the last version that is in `commits`.

    def add(self, state: State) -> None:
        manifest = state.manifest
        lists = {file for each in state.erasures for file in each.files}
        self.files |= lists
        self._lists |= lists
        if self._newest is None or state.version > self._newest.version:
            self._newest = state
        if manifest.version not in self._added:
            self._added[manifest.version] = manifest.covers
            self.commits.add(manifest.version)
            self.files.update(manifest.files)
        added = self._added[manifest.version]
        self.commits.update(range(added + 1, state.version + 1))
        self._added[manifest.version] = max(added, state.version)

    @property
    def lasting_files(self) -> set[StoredFile]:
        """Without the older versions' lists of erased ids, since every version is read with the
        newest's. Only a reader that is under way needs those."""
        return (self.files - self._lists) | {*(self._newest.files if self._newest else ())}
