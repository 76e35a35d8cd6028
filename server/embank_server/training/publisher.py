"""The class that a training job publishes its model's tables with."""

import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from embank import Client
from embank.inputs.ids import as_ids
from embank_kernels.formats import row_format
from embank_server.importers.source import listing
from embank_server.store.api import upsert
from embank_server.store.errors import InvalidInput, StoreError
from embank_server.store.layout import StorePath
from embank_server.store.log.publishing import publish_tables, tables_in
from embank_server.store.names import matches
from embank_server.store.tables.table import Table
from embank_server.training.flushing import Flusher
from embank_server.training.ranks import Ranks
from embank_server.training.resuming import rows_to_write, stored_tables
from embank_server.training.sharded_tables import ShardedTables, answer
from embank_server.training.survey import Survey

T = TypeVar("T")
Metadata = Mapping[str, str] | None

# A server holds writers back while it compacts. That should slow a trainer down, not stop it.
_WRITE_TIMEOUT_S = 600.0


class StaleRowsWarning(UserWarning):
    """A table past `max_scanned_bytes` was changed through `.data`, which a flush may miss."""


class Publisher:
    """Keeps a store's tables equal to those of a model in training.

    Make it, and call its methods, on every rank and from the thread that trains. A method returns
    the same version, or raises the same error, on all ranks. Only rank 0 writes.

    Args:
        model: A torch module with embeddings, plain or in DistributedModelParallel.
        store: The store, or a `Client` if it is out of reach; then `resume` replaces `publish`.
        format: Of the published rows, as for `Table`.
        prefix: Put before the name of each table. The other arguments name tables without it.
        tables: The names or globs of the tables to publish. All by default.
        keys: By name, the tables to store under ids of your own: a list or array with an id, or
            None, for each row; a dict from ids to rows; or a function that returns one of those.
            Every write reads them again. Rows without an id are not stored. For an EmbeddingBag,
            the id `padding_idx` must belong to the padding row or to none.
        partitions: By name, the tables to store in partitions, and how many.
        fallback_id: The id under which to publish the row that an MCHManagedCollisionModule gives
            to unknown ids.
        client: Flushes go through it, and only whole tables go straight to the store.
        group: A gloo group of the ranks that hold the model. All ranks by default.
        max_commit_bytes: A flush with more than this of ids and fp32 values is several versions.
        max_scanned_bytes: Fused TorchRec shards above this size, with a sparse optimizer, are
            watched by a hook, which misses writes through `.data`. By default all are scanned.
    """

    def __init__(
        self,
        model: nn.Module,
        store: StorePath | Client,
        *,
        format: str | None = None,
        prefix: str = "",
        tables: Sequence[str] | None = None,
        keys: Mapping[str, Any] | None = None,
        partitions: Mapping[str, int] | None = None,
        fallback_id: int | None = None,
        client: Client | None = None,
        group: dist.ProcessGroup | None = None,
        max_commit_bytes: int = 64 << 20,
        max_scanned_bytes: int | None = None,
    ) -> None:
        self._store, self._format, self._prefix = store, format, prefix
        self._partitions = partitions or {}
        # Known to rank 0 only: each table's generation, and its layout when it got that.
        self._generations: dict[str, int] = {}
        self._layouts: dict[str, Hashable] = {}
        self._ranks = Ranks(group)
        globs = [tables] if isinstance(tables, str) else tables
        by_table = {"keys": keys, "partitions": partitions}

        def start(_: None) -> None:
            if isinstance(store, Client) and (format or partitions or client):
                raise InvalidInput(
                    "with a Client for the store, format, partitions and client do not apply"
                )
            if not isinstance(client, Client | None):
                raise InvalidInput(f"client must be an embank.Client, not {type(client).__name__}")
            for argument, value in by_table.items():
                if not isinstance(value, Mapping | None):
                    raise InvalidInput(f"{argument} must be a dict by table name")
            if type(max_commit_bytes) is not int or max_commit_bytes < 1:
                raise InvalidInput(f"max_commit_bytes is {max_commit_bytes!r}; give 1 or more")
            if not isinstance(max_scanned_bytes, int | None):
                raise InvalidInput(f"max_scanned_bytes is {max_scanned_bytes!r}; give an integer")
            if format is not None:
                row_format(format)
            id = None if fallback_id is None else int(as_ids([fallback_id], "fallback_id")[0])
            wanted, own_keys = partial(_matches, globs), {} if keys is None else keys
            self._survey = Survey(model, wanted, own_keys, id, max_scanned_bytes)
            self._flusher = Flusher(_upsert_of(client or store), prefix, max_commit_bytes)

        with ExitStack() as on_failure:
            on_failure.callback(self._ranks.close)
            self._ranks.run(partial(self._ranks.ask_all, None), start)
            self._unhook = weakref.finalize(self, self._survey.close)
            on_failure.callback(self._unhook)
            self._run(lambda found: _check_choice(found, globs, by_table, fallback_id))
            on_failure.pop_all()

    def publish(
        self, *, metadata: Metadata = None, replace: bool = False, strict: bool = True
    ) -> int:
        """Writes the whole tables as one version, and returns it.

        Without `replace`, it overwrites only tables that are still this publisher's. Taking over
        other tables is checked as in `embank_server.publish`, unless `strict` is false.
        """
        return self._run(partial(self._publish, metadata, replace, strict))

    def resume(self) -> int:
        """Takes over tables that equal the model already, such as an import of its checkpoint.

        It compares every row, and refuses other values. Returns their newest generation.
        """
        return self._run(self._resume)

    def flush(self, *, metadata: Metadata = None) -> int:
        """Makes the stored tables equal to the model's, and returns the version that has it all.

        It writes the rows that have changed and deletes the ids that have gone. If it fails, the
        next flush carries those too. It is refused once someone else has replaced a table.

        If a table was added or resized, it writes all tables whole. Of a flush that takes several
        versions, the last has `metadata`, and the others have flush=unfinished.
        """
        version, missed = self._run(partial(self._flush, metadata))
        for name in missed:
            message = (
                f"table {self._prefix + name!r} was changed through `.data` or the like, so this "
                "flush wrote all of it. It is past max_scanned_bytes, and such a change to only "
                "a few rows can go unnoticed; write under torch.no_grad() without `.data`"
            )
            warnings.warn(message, StaleRowsWarning, stacklevel=2)
        return version

    def close(self) -> None:
        """Frees what it keeps of the model, and takes any hooks off. It does not flush."""
        self._unhook()
        self._ranks.close()

    def _run(self, operation: Callable[[ShardedTables], T]) -> T:
        if not self._unhook.alive:
            raise StoreError("the publisher is closed")
        return self._ranks.run(
            lambda: operation(ShardedTables(self._ranks)), partial(answer, self._survey)
        )

    def _publish(
        self, metadata: Metadata, replace: bool, strict: bool, tables: ShardedTables
    ) -> int:
        if isinstance(self._store, Client):
            raise InvalidInput(
                "whole tables cannot go through a client; give the Publisher the store, or import "
                "a checkpoint and call resume()"
            )
        tables.refresh()
        whole = {
            self._prefix + name: Table(
                *tables.whole(name), self._format, partitions=self._partitions.get(name)
            )
            for name in tables.shapes
        }
        own, stored = self._own(tables), tables_in(self._store)
        taken = [n for n in whole if n in stored and stored[n].generation != own.get(n)]
        if replace:
            own = {name: own[name] for name in own if name in stored and name not in taken}
        elif new := [name for name in taken if name not in own]:
            raise InvalidInput(
                f"table {new[0]!r} exists already; take it over with publish(replace=True), or "
                "choose another prefix"
            )
        # Its own tables may shrink, change their dim or be all zeros: they only follow the model.
        strict = strict and bool(taken)
        version = publish_tables(self._store, whole, metadata, replace or bool(own), strict, own)
        self._take(tables, dict.fromkeys(whole, version))
        tables.mark_served({})
        return version

    def _resume(self, tables: ShardedTables) -> int:
        tables.refresh()
        generations, unequal = {}, {}
        stored = stored_tables(self._store, [self._prefix + name for name in tables.shapes])
        for name, table in zip(tables.shapes, stored, strict=True):
            generations[table.name] = table.generation
            unequal[name] = rows_to_write(tables, name, table)
        self._take(tables, generations)
        tables.mark_served(but_for=unequal)
        return max(generations.values())

    def _flush(self, metadata: Metadata, tables: ShardedTables) -> tuple[int, list[str]]:
        if not self._generations:
            raise InvalidInput("call publish() or resume() before the first flush()")
        reshaped = [n for n in tables.shapes if tables.layout(n) != self._layouts.get(n)]
        if reshaped and isinstance(self._store, Client):
            raise InvalidInput(
                f"table {self._prefix + reshaped[0]!r} is new or has changed its shape, and whole "
                "tables cannot go through a client; import a checkpoint and call resume(). A table "
                "with `keys` can grow through a client"
            )
        if reshaped:
            return self._publish(metadata, False, False, tables), []
        missed = tables.refresh()
        version = self._flusher.flush(tables, self._own(tables), metadata)
        tables.mark_served({})
        return version, missed

    def _own(self, tables: ShardedTables) -> dict[str, int]:
        """The generations that it has written or resumed, of the tables that the model has now."""
        names = (self._prefix + name for name in tables.shapes)
        return {name: self._generations[name] for name in names if name in self._generations}

    def _take(self, tables: ShardedTables, generations: Mapping[str, int]) -> None:
        self._generations |= generations
        self._layouts = {name: tables.layout(name) for name in tables.shapes}


def _upsert_of(writer: StorePath | Client) -> Callable[..., int]:
    if isinstance(writer, Client):
        return partial(writer.upsert, timeout_s=max(writer._timeout_s, _WRITE_TIMEOUT_S))
    return partial(upsert, writer)


def _matches(globs: Sequence[str] | None, name: str) -> bool:
    return globs is None or any(matches(name, glob) for glob in globs)


def _check_choice(
    tables: ShardedTables,
    globs: Sequence[str] | None,
    by_table: Mapping[str, Mapping[str, Any] | None],
    fallback_id: int | None,
) -> None:
    for glob in globs or ():
        if not any(_matches([glob], name) for name in tables.shapes):
            raise InvalidInput(f"no table of the model matches {glob!r}")
    if not tables.shapes:
        raise InvalidInput("the model has no embedding tables to publish")
    for argument, values in by_table.items():
        for name in sorted((values or {}).keys() - tables.shapes.keys(), key=str):
            raise InvalidInput(
                f"{argument} names {name!r}, which is not one of the tables to publish: "
                f"{listing(tables.shapes)}"
            )
    if fallback_id is not None and not any(each.extent.has_fallback_row for each in tables.places):
        raise InvalidInput("fallback_id applies only to tables with an MCHManagedCollisionModule")
