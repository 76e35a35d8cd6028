"""Follows an alias that has moved since the router's map was made.

The router tells each shard which real table it takes a name for. A shard whose version says
otherwise refuses with ALIAS_MOVED, so no lookup reads a table whose rights were not checked.
"""

from embank_server.errors import Refusal, quoted
from embank_server.lookup.request import LoneRequest
from embank_server.router.shards.table_map import TableMap

_MOST_REPEATS = 16


def version_told(refusal: Refusal) -> int:
    """A version that has the aliases which the shard read, or 0 for any other refusal."""
    return int(str(refusal.metadata["version"])) if refusal.reason == "ALIAS_MOVED" else 0


class AliasMoves:
    """What the shards have told one lookup."""

    def __init__(self) -> None:
        self.version = 0  # The highest that was told.
        self._told: set[tuple[str, str]] = set()
        self._repeats = 0

    def follow(self, refusal: Refusal, tables: TableMap, request: LoneRequest) -> TableMap:
        """The map to try next. If shards send us back and forth, the one that lags is awaited."""
        name, alias, target = (str(refusal.metadata[key]) for key in ("table", "alias", "target"))
        self.version = max(self.version, version_told(refusal))
        if (told := (alias or name, target)) in self._told:
            self._repeats += 1
            if self._repeats > _MOST_REPEATS:
                raise Refusal(
                    "NOT_SERVING", f"the shards disagree on which table {quoted(name)} is"
                )
            if not request.version:
                request.min_version = max(request.min_version, self.version)
        self._told.add(told)
        return tables.realiased(name, {alias: target} if alias else {})
