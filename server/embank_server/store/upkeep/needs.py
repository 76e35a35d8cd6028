"""Lists the files that it takes to read some versions."""

from embank_server.store.log.commits import StoredFile
from embank_server.store.reader import State


class Needs:
    """The commits and table files that it takes to read some versions."""

    def __init__(self) -> None:
        self.commits: set[int] = set()
        self.files: set[StoredFile] = set()
        self._added: dict[int, int] = {}  # By manifest, the last version that is in `commits`.

    def add(self, state: State) -> None:
        manifest = state.manifest
        if manifest.version not in self._added:
            self._added[manifest.version] = manifest.covers
            self.commits.add(manifest.version)
            self.files.update(manifest.files)
        added = self._added[manifest.version]
        self.commits.update(range(added + 1, state.version + 1))
        self._added[manifest.version] = max(added, state.version)
