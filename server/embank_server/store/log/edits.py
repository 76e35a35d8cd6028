"""One caller's upsert: checked against a version of the store, and quantized for it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank.inputs.ids import ids_of_one_kind
from embank_server.store.errors import GenerationMismatch, InvalidInput
from embank_server.store.id_kinds import check_erasures_reach, check_id_kind, is_blank
from embank_server.store.log.changes import Change
from embank_server.store.log.commits import TableEntry
from embank_server.store.reader import State
from embank_server.store.tables.arrays import as_matrix, encode_rows, naming_table


class Edit(NamedTuple):
    """The changes to one table, in any form that `arrays` takes."""

    ids: Any = None
    vectors: Any = None
    deleted: Any = None
    if_generation: int | None = None


def encode_edits(edits: Mapping[str, Edit], state: State) -> dict[str, Change]:
    """The changes may still repeat an id."""
    for name, edit in edits.items():
        check_generation(state, name, edit.if_generation)
    return {name: _encode(edit, state, state.table(name)) for name, edit in edits.items()}


def first_kinds(edits: Mapping[str, Edit], state: State) -> dict[str, bool]:
    """For each blank table that sound `edits` write to, whether its ids are strings."""
    kinds = {}
    for name, edit in edits.items():
        if (entry := state.table(name)).has_string_ids is None and edit.ids is not None:
            ids, strings = ids_of_one_kind(edit.ids)
            if len(ids) and is_blank(state, entry):
                check_erasures_reach(state, name, strings)
                kinds[name] = strings
    return kinds


def check_generation(state: State, name: str, expected: int | None) -> None:
    """The table must exist, and have this generation if one is expected."""
    generation = state.table(name).generation
    if expected not in (None, generation):
        raise GenerationMismatch(
            f"table {name!r} has generation {generation}, not {expected!r}: it has "
            "been imported or rolled back since; nothing was written"
        )


def drop_erased(
    changes: Mapping[str, Change], state: State
) -> tuple[dict[str, Change], dict[str, int]]:
    """The changes without the rows of erased ids, and for each table how many those were."""
    kept, dropped = dict(changes), {}
    for name, (ids, rows, deleted) in changes.items() if state.erasures else ():
        if (banned := state.erased(name).bans(ids)).any():
            kept[name] = Change(ids[~banned], rows[~banned], deleted)
            dropped[name] = int(banned.sum())
    return kept, dropped


def _encode(edit: Edit, state: State, entry: TableEntry) -> Change:
    def keys(given: Any) -> NDArray[np.int64]:
        with naming_table(name):
            ids, strings = ids_of_one_kind(() if given is None else given)
        check_id_kind(state, entry, ids, strings)
        return ids

    name = entry.name
    ids, deleted = keys(edit.ids), keys(edit.deleted)
    if not entry.keyed:
        _check_dense(entry, ids, deleted)
    if len(deleted) and len(both := np.intersect1d(ids, deleted)):
        raise InvalidInput(f"table {name!r}: id {both[0]} is both written and deleted")

    no_vectors = edit.vectors is None or (isinstance(edit.vectors, list) and not edit.vectors)
    vectors = np.empty((0, entry.dim)) if no_vectors else as_matrix(name, edit.vectors)
    if tuple(vectors.shape) != (len(ids), entry.dim):
        raise InvalidInput(
            f"table {name!r} has dim {entry.dim}, so {len(ids)} ids need vectors of shape "
            f"[{len(ids)}, {entry.dim}], not {list(vectors.shape)}"
        )
    return Change(ids, encode_rows(name, vectors, entry.format), deleted)


def _check_dense(entry: TableEntry, ids: NDArray[np.int64], deleted: NDArray[np.int64]) -> None:
    if len(deleted):
        raise InvalidInput(
            f"table {entry.name!r} is dense, so id {deleted[0]} cannot be deleted; write zeros "
            "instead, or import the table with keys"
        )
    if len(outside := ids[(ids < 0) | (ids >= entry.rows)]):
        raise InvalidInput(
            f"table {entry.name!r} is dense and has {entry.rows} rows, so it cannot take id "
            f"{outside[0]}; only a table imported with keys can grow"
        )
