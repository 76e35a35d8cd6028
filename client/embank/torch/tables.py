"""The tables of a model, and the check that a server has them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from embank.errors import InvalidRequest, NotFound
from embank.inputs.features import Missing
from embank.results.replies import TableInfo
from embank.torch.connections import Connection

USUAL_FALLBACK_ID = -1


@dataclass(eq=False)
class ModelTable:
    """One table of one layer.

    Attributes:
        names: What a server may call it, without the prefix. The first that it has counts.
        weight_key: Its weight's key in the model's state dict.
        obstacle: Why a server cannot stand in for it, if that is so.
        weight_reader: A subclass whose forward seems to compute with the weight.
        tied_keys: All keys that the weight has there.
        goes_alone: It can be offloaded without the other tables of its layer.
        pooled: Its layer pools bags, so it can leave an id out.
        padding_idx: What its bags leave out. `pads_with_zeros` tells of that row.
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
    weight_reader: str | None = None
    tied_keys: list[str] = field(default_factory=list)
    goes_alone: bool = True
    pooled: bool = False
    padding_idx: int | None = None
    pads_with_zeros: bool = False
    managed: bool = False
    skips_unknown: bool = False
    has_minus_one: bool = False
    source: dict[str, Any] = field(default_factory=dict)


def find_served(
    table: ModelTable, connection: Connection, served: Mapping[str, TableInfo], prefix: str
) -> str:
    """The name of the table among `served` that stands in for this one. Raises if none fits.

    It is never an alias, so the model stays with the rows that its dense weights were trained with.
    """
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
    others = [name for name in names if name in served and served[name].keyed != info.keyed]
    if others and len(table.tied_keys) > 1:
        raise InvalidRequest(
            f"{table.weight_key} could read table {info.name!r} or {others[0]!r}, and only one of "
            "them is keyed; give tied layers the same keys, or publish only one of their tables"
        )
    needed = _describe(table.managed or info.keyed, table.rows, table.dim)
    if (found := _describe(info.keyed, info.rows, info.dim)) != needed:
        raise InvalidRequest(
            f"table {info.name!r} is {found}, but {table.weight_key} needs one that is {needed}"
        )
    if info.keyed and table.padding_idx is not None and table.pads_with_zeros:
        row = connection.row(info.name, table.padding_idx)
        if row is not None and row.any():
            raise InvalidRequest(
                f"{table.weight_key} would leave id {table.padding_idx} out of its bags as its "
                f"padding_idx, but in keyed table {info.name!r} that id has a row of its own"
            )
    return info.name


def _describe(keyed: bool, rows: int, dim: int) -> str:
    return f"keyed with dim {dim}" if keyed else f"dense with {rows} rows of dim {dim}"


def unknown_ids(
    table: ModelTable,
    connection: Connection,
    name: str,
    missing: Missing | None,
    fallback_id: int | None,
) -> dict[str, Any]:
    """The options of a `Feature` for the ids that table `name` lacks.

    Without `missing`, they are an error, or what the table's managed collisions made of them.
    """
    if missing is None and table.skips_unknown:
        missing = "skip"
    if missing == "skip" and not table.pooled:
        raise InvalidRequest(
            f"missing='skip' is for bags, and {table.weight_key} gives a row for each id; "
            "choose for each table, as in missing={'tags*': 'skip', '*': 'zero'}"
        )
    if missing != "fallback" and (missing or not table.managed):
        return {"missing": missing or "error"}
    if fallback_id is not None:
        if connection.row(name, fallback_id) is None:
            raise InvalidRequest(f"table {name!r} has no row under fallback_id {fallback_id}")
    elif (
        table.managed
        and not table.has_minus_one
        and connection.row(name, USUAL_FALLBACK_ID) is not None
    ):
        fallback_id = USUAL_FALLBACK_ID
    elif missing:
        raise InvalidRequest(f"missing='fallback' needs fallback_id, an id of table {name!r}")
    else:
        warnings.warn(
            f"table {name!r} has no row for unknown ids, so they will raise NotFound; store one "
            f"under id {USUAL_FALLBACK_ID}, as `import --fallback-id` does, or pass missing=",
            stacklevel=3,
        )
        return {}
    return {"missing": "fallback", "fallback_id": fallback_id}
