"""A commit's form on disk: a JSON record, and for an upsert a payload of ids and rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, fields, is_dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from embank.names.aliases import is_prefix
from embank_kernels.formats import FORMATS
from embank_server.store.files import Record
from embank_server.store.layout import TABLE_FILE_NAME
from embank_server.store.log.changes import Change
from embank_server.store.log.commits import (
    MAX_PARTITIONS,
    ChangeSize,
    Erasure,
    ErasureList,
    Header,
    Manifest,
    Partition,
    StoredFile,
    TableEntry,
    Tick,
    UpsertHeader,
)

T = TypeVar("T")

_JSON_TYPES = {int: (int,), float: (int, float), str: (str,), bool: (bool,)}


def to_record(header: Header) -> Record:
    record = {field.name: getattr(header, field.name) for field in fields(header)}
    record["erasures"] = lists_to(header.erasures)
    record["erasure"] = header.erasure and asdict(header.erasure)
    if isinstance(header, UpsertHeader):
        sizes = {name: size._asdict() for name, size in header.sizes.items()}
        return {"action": "upsert", **record, "sizes": sizes}
    tables = [{**asdict(each), "format": each.format.name} for each in header.tables.values()]
    return {**record, "tables": tables}


def from_record(record: Record) -> Header:
    """Reads every format. A field that an older one lacks gets its default."""
    erasures = {"erasures": lists_from(record), "erasure": _erasure_from(record)}
    for own in (record.get("offsets") or {}).values():
        if any(type(offset) is not int or not 0 <= offset < 2**64 for offset in own.values()):
            raise ValueError("a source has an impossible offset")
    if record["action"] == "upsert":
        sizes = {name: _build(ChangeSize, size) for name, size in record["sizes"].items()}
        if not 0 <= record["manifest_version"] < record["version"]:
            raise ValueError(f"manifest_version is {record['manifest_version']}")
        header = _build(UpsertHeader, record, sizes=sizes, **erasures)
        for named in header.erasures_version, header.offsets_version:
            if named and not header.manifest_version < named <= header.version:
                raise ValueError(f"it rests on version {named}")
        return header
    tables = {table["name"]: _entry_from(table, record["version"]) for table in record["tables"]}
    for alias, target in (record.get("aliases") or {}).items():
        if not (alias.encode() and target.encode() and is_prefix(alias) == is_prefix(target)):
            raise ValueError(f"alias {alias!r} has an impossible name or target")
    return _build(Manifest, record, tables=tables, **erasures)


def _erasure_from(commit: Record) -> Erasure | None:
    if commit.get("glob"):  # Format 2.
        return _build(Erasure, commit | {"tables": commit["changed"]})
    return _build(Erasure, commit["erasure"]) if commit.get("erasure") else None


def lists_to(lists: Sequence[ErasureList]) -> list[Record]:
    return [vars(each) | {"files": list(map(vars, each.files))} for each in lists]


def lists_from(commit: Record) -> tuple[ErasureList, ...]:
    return tuple(_list_from(each, commit) for each in commit.get("erasures", ()))


def _list_from(record: Record, commit: Record) -> ErasureList:
    if "file" in record:  # Format 2.
        written = {"written": record["version"], "time": 0.0}
        record = record | written | {"files": [record["file"]], "inline": ()}
    files = tuple(_build(StoredFile, each) for each in record["files"])
    entry = _build(ErasureList, record, files=files, inline=tuple(map(tuple, record["inline"])))
    if not (
        0 < entry.version <= entry.written <= commit["version"]
        and all(TABLE_FILE_NAME.fullmatch(file.name) for file in files)
        and (not entry.inline or np.array(entry.inline, np.int64).shape == (4, entry.ids))
    ):
        raise ValueError(f"an erasure with {entry.glob!r} has an impossible version, file or id")
    return entry


def _partition_from(record: Record) -> Partition:
    patch = None if record["patch"] is None else _build(StoredFile, record["patch"])
    base = _build(StoredFile, record["base"])
    return _build(Partition, {"only_zeroed": True} | record, base=base, patch=patch)


def _expiry_from(table: Record) -> Record:
    ticks = tuple(
        _build(Tick, dict(zip(Tick._fields, each, strict=True))) for each in table.get("ticks", ())
    )
    numbers, after_s = [each.number for each in ticks], table.get("expire_after_s")
    if not (
        numbers == sorted({each for each in numbers if 0 <= each < 2**32})
        and all(math.isfinite(each.wall + each.uptime_s + (each.stored or 0)) for each in ticks)
        and (after_s is None or (table["keyed"] and ticks and after_s > 0))
    ):
        raise ValueError(f"table {table['name']!r} has impossible ticks or expiry")
    return {"ticks": ticks}


def _entry_from(record: Record, version: int) -> TableEntry:
    # Formats 1 and 2 have the fields of an only partition in the table's own record.
    partitions = tuple(map(_partition_from, record.get("partitions", [record])))
    decoded = {"format": FORMATS[record["format"]], "partitions": partitions}
    decoded |= _expiry_from(record)
    entry, count = _build(TableEntry, record | decoded), len(partitions)
    is_dealt = entry.keyed or all(
        each.rows == (entry.rows - number + count - 1) // count
        for number, each in enumerate(partitions)
    )
    if not (0 < count <= MAX_PARTITIONS and is_dealt):
        raise ValueError(f"table {entry.name!r} has impossible partitions")
    if not (
        entry.name.encode()
        and 0 < entry.dim < 2**32
        and 0 <= entry.generation <= version
        and 0 <= entry.covers <= version
        and all(max(each.base_swept, each.patch_swept) <= version for each in partitions)
        and all(TABLE_FILE_NAME.fullmatch(file.name) for file in entry.files)
    ):
        raise ValueError(f"table {entry.name!r} has an impossible name, dim, version or file name")
    return entry


def _build(kind: type[T], record: Record, **decoded: Any) -> T:
    defaults = {f.name: f.default for f in fields(kind)} if is_dataclass(kind) else {}
    record = {name: value for name, value in defaults.items() if value is not MISSING} | record
    for name, declared in kind.__annotations__.items():
        if declared in _JSON_TYPES and type(record[name]) not in _JSON_TYPES[declared]:
            raise TypeError(f"{name} is {record[name]!r}")
    return kind(**{name: record[name] for name in kind.__annotations__} | decoded)


def to_payload(changes: Mapping[str, Change]) -> tuple[dict[str, ChangeSize], list[NDArray[Any]]]:
    sizes = {
        name: ChangeSize(len(change.ids), len(change.deleted), change.rows.shape[1])
        for name, change in changes.items()
    }
    return sizes, [part for change in changes.values() for part in change]


def from_payload(sizes: Mapping[str, ChangeSize], payload: bytes) -> dict[str, Change]:
    """The arrays are views of `payload`."""
    changes = {}
    offset = 0
    for name, (written, deleted, stride) in sizes.items():
        if min(written, deleted, stride) < 0:  # NumPy would take it for "all the rest".
            raise ValueError(f"table {name!r} has a negative size")
        ids = np.frombuffer(payload, np.int64, written, offset)
        rows = np.frombuffer(payload, np.uint8, written * stride, offset + ids.nbytes)
        gone = np.frombuffer(payload, np.int64, deleted, offset + ids.nbytes + rows.nbytes)
        changes[name] = Change(ids, rows.reshape(written, stride), gone)
        offset += changes[name].size_bytes
    if offset != len(payload):
        raise ValueError(f"the changes take {offset} of the {len(payload)} bytes")
    return changes
