"""The tables of a model, and the check that a server has them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from embank.client import Client
from embank.errors import InvalidRequest, NotFound
from embank.features import Feature
from embank.replies import TableInfo

USUAL_FALLBACK_ID = -1


@dataclass(eq=False)
class ModelTable:
    """One table of one layer.

    Attributes:
        names: What a server may call it, without the prefix. The first that it has counts.
        weight_key: Its weight's key in the model's state dict.
        obstacle: Why a server cannot stand in for it, if that is so.
        tied_keys: All keys that the weight has there.
        goes_alone: It can be offloaded without the other tables of its layer.
        managed: It is behind managed collisions, so its ids are not row numbers.
        skips_unknown: Its managed collisions leave out the ids that they do not know.
        has_minus_one: They know -1 as an id, so that is not the row for unknown ids.
        source: Once it is offloaded, the `dim` and the arguments of a `Feature` that reads it.
    """

    names: list[str]
    weight_key: str
    rows: int
    dim: int
    obstacle: str | None = None
    tied_keys: list[str] = field(default_factory=list)
    goes_alone: bool = True
    managed: bool = False
    skips_unknown: bool = False
    has_minus_one: bool = False
    source: dict[str, Any] = field(default_factory=dict)


def find_source(
    table: ModelTable,
    client: Client,
    served: Mapping[str, TableInfo],
    prefix: str,
    fallback_id: int | None,
) -> dict[str, Any]:
    """What `table.source` is to be. Raises if no table among `served` fits."""
    names = [prefix + name for name in table.names]
    info = next((served[name] for name in names if name in served), None)
    if info is None:
        listed = ", ".join(map(repr, list(served)[:10])) + (", ..." if len(served) > 10 else "")
        raise NotFound(
            f"the server has no table {' or '.join(map(repr, names))} for {table.weight_key}; "
            f"it has {listed or 'none'}",
            reason="TABLE_NOT_FOUND",
            metadata={"table": names[0]},
        )
    needed = _describe(table.managed, table.rows, table.dim)
    if (found := _describe(info.keyed, info.rows, info.dim)) != needed:
        raise InvalidRequest(
            f"table {info.name!r} is {found}, but {table.weight_key} needs one that is {needed}"
        )
    source = {"table": info.name, "dim": info.dim}
    return source | _unknown_ids(table, client, info.name, fallback_id) if table.managed else source


def _describe(keyed: bool, rows: int, dim: int) -> str:
    return f"keyed with dim {dim}" if keyed else f"dense with {rows} rows of dim {dim}"


def _unknown_ids(
    table: ModelTable, client: Client, name: str, fallback_id: int | None
) -> dict[str, Any]:
    """The options of a `Feature` for the ids that the managed collisions never gave a row."""
    if table.skips_unknown:
        return {"missing": "skip"}
    if fallback_id is not None:
        if not _has_row(client, name, fallback_id):
            raise InvalidRequest(f"table {name!r} has no row under fallback_id {fallback_id}")
    elif not table.has_minus_one and _has_row(client, name, USUAL_FALLBACK_ID):
        fallback_id = USUAL_FALLBACK_ID
    else:
        warnings.warn(
            f"table {name!r} has no row for unknown ids, so they will raise NotFound; store one "
            f"under id {USUAL_FALLBACK_ID}, as `import --fallback-id` does, or pass fallback_id",
            stacklevel=4,
        )
        return {}
    return {"missing": "fallback", "fallback_id": fallback_id}


def _has_row(client: Client, name: str, id: int) -> bool:
    return not client.lookup([Feature(name, missing="zero")], {name: [[id]]}).missing_counts[name]
