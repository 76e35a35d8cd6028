"""The class that a training job publishes its model's tables with."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from embank import Client
from embank.ids import as_ids
from embank_kernels.formats import row_format
from embank_server.store.api import upsert
from embank_server.store.errors import InvalidInput, StoreError
from embank_server.store.layout import StorePath
from embank_server.store.log.publishing import publish_rows
from embank_server.store.names import matches
from embank_server.store.reader import Store
from embank_server.store.tables.table import Table, to_source
from embank_server.training.ranks import Ranks
from embank_server.training.sharded_tables import Place, ShardedTables
from embank_server.training.slots import SortedSlots
from embank_server.training.tracking import Tracker

T = TypeVar("T")


class StaleRowsWarning(UserWarning):
    """Rows have changed without being looked up, so flushes leave them out of date."""


class Publisher:
    """Keeps a store's tables equal to those of a model in training.

    Make it, and call its methods, on every rank and from the thread that trains. A method returns
    the same version, or raises the same error, on all ranks. Only rank 0 writes.

    Args:
        model: A torch module with embeddings, plain or in DistributedModelParallel.
        store: The store, or a `Client` if it is out of reach; then `resume` replaces `publish`.
        format: Of the published rows, as for `Table`.
        prefix: Put before the name of each table.
        tables: The names or globs, without the prefix, of the tables to publish. All by default.
        partitions: By name, without the prefix, the tables to store in partitions, and how many.
        fallback_id: The id under which to publish the row that an MCHManagedCollisionModule gives
            to unknown ids.
        client: Flushes go through it, and only whole tables go straight to the store.
        group: A gloo group of the ranks that hold the model. All ranks by default.
    """

    def __init__(
        self,
        model: nn.Module,
        store: StorePath | Client,
        *,
        format: str | None = None,
        prefix: str = "",
        tables: Sequence[str] | None = None,
        partitions: Mapping[str, int] | None = None,
        fallback_id: int | None = None,
        client: Client | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._store, self._format, self._prefix = store, format, prefix
        self._partitions = partitions or {}
        writer = client or store
        self._upsert: Callable[..., int] = (
            writer.upsert if isinstance(writer, Client) else partial(upsert, writer)
        )
        self._generations: dict[str, int] = {}  # Known to rank 0 only.
        self._ranks = Ranks(group)
        globs = [tables] if isinstance(tables, str) else tables

        def track(undo: ExitStack) -> list[Place]:
            if isinstance(store, Client) and (format or partitions or client):
                raise InvalidInput(
                    "with a Client for the store, format, partitions and client do not apply"
                )
            if not isinstance(client, Client | None):
                raise InvalidInput(f"client must be an embank.Client, not {type(client).__name__}")
            if not isinstance(partitions, Mapping | None):
                raise InvalidInput("partitions must be a dict from table names to numbers")
            if format is not None:
                row_format(format)
            id = None if fallback_id is None else int(as_ids([fallback_id], "fallback_id")[0])
            self._tracker = Tracker(model, partial(_matches, globs), id, undo)
            rank = self._ranks.rank
            return [
                Place(rank, index, shard.extent, type(shard.slots) if shard.slots else None)
                for index, shard in enumerate(self._tracker.shards)
            ]

        def survey() -> None:
            found = self._ranks.ask(dict.fromkeys(range(self._ranks.size)))
            self._tables = ShardedTables(self._ranks, chain(*found.values()))
            _check_choice(self._tables, globs, self._partitions, fallback_id)

        with ExitStack() as on_failure:
            on_failure.callback(self._ranks.close)
            hooks = on_failure.enter_context(ExitStack())
            self._ranks.run(survey, lambda _: track(hooks))
            on_failure.pop_all()
        self._unhook = weakref.finalize(self, hooks.close)

    def publish(self, *, metadata: Mapping[str, str] | None = None, replace: bool = False) -> int:
        """Writes the whole tables as one version, and returns it.

        Without `replace`, it overwrites only tables that are still this publisher's.
        """
        return self._run(partial(self._publish, metadata, replace))

    def resume(self) -> int:
        """Takes over tables that equal the model already, such as an import of its checkpoint.

        Their shapes are checked, but not their values. Returns their newest generation.
        """
        return self._run(self._resume)

    def flush(self, *, metadata: Mapping[str, str] | None = None) -> int:
        """Writes the rows trained since the last write, and deletes evicted ids, as one version.

        Returns that version. If it fails, the next flush carries its rows. It is refused once a
        table has been imported or rolled back by someone else.
        """
        version, stale = self._run(partial(self._flush, metadata))
        for name in stale:
            message = (
                f"rows of table {name!r} have changed without being looked up, so flush() leaves "
                "them out of date. Momentum, weight decay, Adam on dense gradients, tied weights "
                "and loading a checkpoint do that; use SGD, Adagrad or a sparse or fused "
                "optimizer, or call publish()"
            )
            warnings.warn(message, StaleRowsWarning, stacklevel=2)
        return version

    def close(self) -> None:
        """Takes the hooks off the model. It does not flush."""
        self._unhook()
        self._ranks.close()

    def _run(self, operation: Callable[[], T]) -> T:
        if not self._unhook.alive:
            raise StoreError("the publisher is closed")

        def lead() -> T:
            self._tables.prepare()
            return operation()

        return self._ranks.run(lead, lambda request: request[0](self._tracker, *request[1:]))

    def _publish(self, metadata: Mapping[str, str] | None, replace: bool) -> int:
        if isinstance(self._store, Client):
            raise InvalidInput(
                "whole tables cannot go through a client; give the Publisher the store, or import "
                "a checkpoint and call resume()"
            )
        tables = {}
        for name in self._tables.shapes:
            chunks, keys = self._tables.whole(name)
            table = Table(chunks, keys, self._format, partitions=self._partitions.get(name, 1))
            tables[self._prefix + name] = to_source(self._prefix + name, table)
        own = {} if replace else self._generations
        version = publish_rows(
            self._store, tables, metadata, replace or bool(own), if_generation=own
        )
        self._generations = dict.fromkeys(tables, version)
        self._tables.mark_served(whole=True)
        return version

    def _resume(self) -> int:
        stored, generations = self._stored_tables(), {}
        for short_name, shape in self._tables.shapes.items():
            name = self._prefix + short_name
            if name not in stored:
                raise InvalidInput(f"there is no table {name!r} to resume; call publish()")
            if (theirs := _describe(stored[name])) != (ours := _describe(shape)):
                raise InvalidInput(f"table {name!r} is {theirs}, but the model's is {ours}")
            generations[name] = stored[name].generation
        self._generations = generations
        self._tables.mark_served(whole=True)
        return max(self._generations.values())

    def _flush(self, metadata: Mapping[str, str] | None) -> tuple[int, list[str]]:
        if not self._generations:
            raise InvalidInput("call publish() or resume() before the first flush()")
        changes = self._tables.changes()
        values = self._tables.read({name: each.rows for name, each in changes.items()})
        written, deleted = {}, {}
        for name, each in changes.items():
            keyed = self._tables.shapes[name].keyed
            written[self._prefix + name] = each.ids if keyed else each.rows, values[name]
            if len(each.evicted):
                deleted[self._prefix + name] = each.evicted
        version = self._upsert(
            written, delete=deleted, if_generation=self._generations, metadata=metadata
        )
        self._tables.mark_served(whole=False)
        return version, [self._prefix + name for name, each in changes.items() if len(each.moved)]

    def _stored_tables(self) -> Mapping[str, Any]:
        if isinstance(self._store, Client):
            return self._store.tables()
        store = Store(self._store)
        return store.state(store.head()).tables


def _matches(globs: Sequence[str] | None, name: str) -> bool:
    return globs is None or any(matches(name, glob) for glob in globs)


def _check_choice(
    tables: ShardedTables,
    globs: Sequence[str] | None,
    partitioned: Iterable[str],
    fallback_id: int | None,
) -> None:
    for glob in globs or ():
        if not any(_matches([glob], name) for name in tables.shapes):
            raise InvalidInput(f"no table of the model matches {glob!r}")
    for name in partitioned:
        if name not in tables.shapes:
            raise InvalidInput(f"partitions names {name!r}, which is not a table to publish")
    if not tables.shapes:
        raise InvalidInput("the model has no embedding tables to publish")
    if fallback_id is not None and all(each.slots is not SortedSlots for each in tables.places):
        raise InvalidInput("fallback_id applies only to tables with an MCHManagedCollisionModule")


def _describe(table: Any) -> str:
    kind = "keyed" if table.keyed else f"dense with {table.rows} rows"
    return f"{kind}, of dim {table.dim}"
