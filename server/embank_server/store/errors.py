"""What can go wrong with a store. A write that fails has changed nothing, unless it says so."""

import shlex
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from embank_server.store.layout import Place


class StoreError(Exception):
    """A store could not be read or changed as asked. Its subclasses name the kind of fault."""


class NoStore(StoreError):
    def __init__(self, path: "Place") -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"there is no store at {self.path}; `embank-server import` makes one"


class Replaced(StoreError):
    """The path no longer leads to the store that was opened there."""

    def __init__(self, path: "Place", sign: str) -> None:
        super().__init__(path, sign)
        self.path, self.sign = path, sign

    def __str__(self) -> str:
        return (
            f"the store at {self.path} was replaced while in use ({self.sign}), so nothing is "
            "written to it or loaded from it; put the former one back, or restart"
        )


class WriterClosed(StoreError):
    def __str__(self) -> str:
        return "the upsert writer is closed, as the server is stopping; nothing was written"


class InvalidInput(StoreError, ValueError):
    """The rows, ids, names or options that were passed in cannot be used."""


class DuplicateKey(InvalidInput):
    """Two rows, counted from 0, have the same id."""

    def __init__(self, table: str, id: int, first_row: int, second_row: int) -> None:
        super().__init__(table, id, first_row, second_row)
        self.table, self.id, self.first_row, self.second_row = table, id, first_row, second_row

    def __str__(self) -> str:
        return (
            f"table {self.table!r}: rows {self.first_row} and {self.second_row} both have id "
            f"{self.id}; ids must be distinct"
        )


class IsAlias(InvalidInput):
    """It does not name the real table, which the writer may have no right to know of."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name

    def __str__(self) -> str:
        return (
            f"{self.name!r} goes through an alias, which is only for reading, so nothing was "
            "written; name the real tables, as `embank tables` or `embank-server alias` shows them"
        )


class TableNotFound(StoreError):
    def __init__(self, table: str, version: int) -> None:
        super().__init__(table, version)
        self.table, self.version = table, version

    def __str__(self) -> str:
        return f"the store has no table {self.table!r} at version {self.version}"


class GenerationMismatch(StoreError):
    """The table was imported or rolled back since the writer last looked."""


class VersionTaken(StoreError):
    """Another writer has committed this version first. The transaction starts again."""


class DraftRemoved(StoreError):
    """Something deleted a draft before it got its name."""


class Unreachable(StoreError):
    """The bucket does not answer, or refuses us. That says nothing about what it holds."""


class OutcomeUnknown(StoreError):
    def __init__(self, path: "Place", cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return (
            f"{self.path} may or may not have been written ({self.cause}); look with "
            "`embank-server versions`, or write it again"
        )


class VersionPruned(StoreError):
    def __init__(self, version: int) -> None:
        super().__init__(version)
        self.version = version

    def __str__(self) -> str:
        return (
            f"version {self.version} has been pruned; `embank-server versions` lists those kept, "
            "and --at TIME finds one by its time"
        )


class Damaged(StoreError):
    """A file is missing, or is not what was written."""

    def __init__(self, path: "Place", problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        way_out = "put it back with `embank-server repair STORE --from BACKUP`"
        stem, _, suffix = self.path.name.partition(".")
        if suffix == "safetensors":
            way_out += ", or import the table again"
        elif suffix == "commit" and (before := int(stem) - 1):
            way_out += f", or give up what followed: `embank-server rollback STORE --to {before}`"
        return f"the store is damaged: {self.path} {self.problem}; {way_out}"


class DamagedList(Damaged):
    """A file of erased ids."""

    def __init__(self, path: "Place", problem: str, glob: str = "") -> None:
        super().__init__(path, problem)
        self.glob = glob

    def __str__(self) -> str:
        return (
            f"the store is damaged: {self.path}, a list of erased ids, {self.problem}; put it back "
            "with `embank-server repair STORE --from BACKUP`, or replace it with "
            f"`embank-server erase STORE {shlex.quote(self.glob)} --mend`"
        )


class LostList(Damaged):
    """Rows are asked for that a lost list of erased ids may have named."""

    def __str__(self) -> str:
        return (
            f"the store at {self.path} has lost {self.problem}, so it cannot show the rows that "
            "were written before; import those tables again, drop them, or give the ids to "
            "`embank-server erase --mend`"
        )


class OutOfSpace(StoreError):
    """The store's disk, or the writer's quota on it, is full."""
