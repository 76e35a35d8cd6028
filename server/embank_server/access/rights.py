"""What one caller may do with tables, and what it may learn of them."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

from embank.names.aliases import resolve
from embank_server.access.globs import covers
from embank_server.engine.tables.catalog import Catalog
from embank_server.errors import Refusal, quoted, table_not_found
from embank_server.store.names import check_glob, matches


class Rights:
    """The tables that one caller may read and write. Immutable.

    Every decision rests on a table's real name alone, not on whether the table exists.
    """

    def __init__(self, name: str | None, read: Sequence[str], write: Sequence[str]) -> None:
        self.name, self.read, self.write = name, read, write
        self.reads_all, self.writes_all = "*" in read, "*" in write
        self._catalogs: WeakKeyDictionary[Catalog, Catalog] = WeakKeyDictionary()

    def may_read(self, table: str) -> bool:
        return self.reads_all or any(matches(table, glob) for glob in self.read)

    def visible(self, catalog: Catalog) -> Catalog:
        """The catalog less the tables that the caller may not read, as if those did not exist.

        It is the same object for as long as these rights last, so it can key cached plans.
        """
        if self.reads_all:
            return catalog
        if (found := self._catalogs.get(catalog)) is None:
            found = self._catalogs[catalog] = catalog.only(self.may_read)
        return found

    def check_upsert(self, tables: Iterable[str]) -> None:
        self._check_is_writer()
        for table in tables:
            if not self._may_write(table):
                message = f"caller {self.name!r} may not write a table named {quoted(table)}"
                raise Refusal("WRITE_DENIED", message)

    def check_erasure(self, glob: str) -> None:
        """Raises unless the caller may write every table that the glob can match.

        An erasure also binds tables that are yet to come, and one named like the glob itself.
        """
        self._check_is_writer()
        check_glob(glob)
        if not (self._may_write(glob) and any(covers(own, glob) for own in self.write)):
            raise Refusal(
                "WRITE_DENIED",
                f"the glob {quoted(glob)} can match tables that caller {self.name!r} may not "
                "write; it must lie within one of the caller's `write` globs",
            )

    def censored(self, refusal: Refusal) -> Refusal:
        """The failure as this caller may see it.

        Some causes come from the store as a whole, and may name or measure any table.
        """
        if self.reads_all:
            return refusal
        details = dict(refusal.metadata)
        match refusal.reason:
            case "VERSION_NOT_REACHED":
                message = f"the version was not reached in time; the newest is {details['version']}"
            case "OUT_OF_SPACE" if "limit" not in details:
                message = "the server is out of memory or disk space"
            case "STORE_DAMAGED":
                message = "the store is damaged; the server's log has the details"
            case "ALIAS_MOVED":
                name, alias, target = (str(details[key]) for key in ("table", "alias", "target"))
                is_known = self.may_read(resolve({alias: target} if alias else {}, name))
                return refusal if is_known else table_not_found(name, str(details["feature"]))
            case _:
                return refusal
        if (table := details.pop("table", None)) is not None and self.may_read(str(table)):
            message += f"; table {quoted(str(table))} cannot be loaded"
            details["table"] = table
        return Refusal(refusal.reason, message, **details)

    def _check_is_writer(self) -> None:
        if not self.write:
            raise Refusal("WRITE_DENIED", "this token may only read")

    def _may_write(self, table: str) -> bool:
        return self.writes_all or any(matches(table, glob) for glob in self.write)


@lru_cache(64)  # The same object again, so that what is cached for it serves again.
class ListedRights(Rights):
    """Of a caller whom only the shards know: it may read the tables that they list for it."""

    def __init__(self, tables: frozenset[str]) -> None:
        super().__init__(None, [], [])
        self._tables = tables

    def may_read(self, table: str) -> bool:
        return table in self._tables


UNLIMITED = Rights(None, ["*"], ["*"])  # Of calls that need no token.
