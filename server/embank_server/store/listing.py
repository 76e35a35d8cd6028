"""Looking into a store's past: its versions, and single rows."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import chain, groupby

import numpy as np
from numpy.typing import NDArray

from embank_kernels import cpu
from embank_kernels.formats import FP32
from embank_server.store.errors import Damaged, InvalidInput, VersionPruned
from embank_server.store.files import Record
from embank_server.store.log.changes import Change
from embank_server.store.log.clocks import USUAL_SKEW_S, read_stamps, times_by_uptime
from embank_server.store.log.commits import Header, Manifest, Metadata
from embank_server.store.log.history import DAY_S, read_copied, read_history
from embank_server.store.names import CALLER_KEY
from embank_server.store.reader import State, Store
from embank_server.store.tables.key_index import EMPTY
from embank_server.store.tables.partitions import split_ids

_NAMES_SHOWN = 5
_RUN_END_SHOWN = 5


def kept_versions(store: Store) -> Iterator[Record]:
    """Lists a damaged version too: this is where one looks for a version to roll back to."""
    for version in read_history(store.backend).versions(store.head()):
        try:
            yield describe(store.header(version))
        except Damaged:
            yield {
                "version": version,
                "time": "",
                "action": "damaged",
                "tables": [],
                "metadata": [],
            }
        except VersionPruned:  # While this ran.
            continue


def version_at(store: Store, unix_s: float) -> Header:
    """The newest kept version that was written by then. Times count in whole seconds, as shown."""
    headers = {}
    for version in reversed(read_history(store.backend).versions(store.head())):
        with suppress(Damaged, VersionPruned):
            headers[version] = store.header(version)
    stamps = read_stamps(store.backend, headers.values())
    walls = {version: stamp.wall for version, stamp in stamps.items()}
    stored = {version: stamp.stored for version, stamp in stamps.items()}

    def last_by(times: Mapping[int, float]) -> int:
        return max((version for version, time in times.items() if time // 1 <= unix_s), default=0)

    def refusal(problem: str) -> InvalidInput:
        return InvalidInput(f"{problem}; choose one by its number from `embank-server versions`")

    def later_than(found: int, times: Mapping[int, float]) -> int | None:
        """An earlier version whose time is clearly after that of `found`."""
        latest = max((each for each in times if each <= found), key=times.__getitem__)
        return latest if times[latest] > times[found] + USUAL_SKEW_S else None

    if not (found := last_by(walls)):
        raise refusal(f"the store keeps no version from {time_text(unix_s)} or before")
    if latest := later_than(found, walls):  # The storage's clock may still tell.
        if not (by_storage := last_by(stored)) or later_than(by_storage, stored):
            raise refusal(
                f"a clock was wrong: version {latest} has a later time than version {found}"
            )
        return headers[by_storage]
    copied = max(read_copied(store.backend), default=0)  # Those files have the time of the copy.
    for times in {v: stored[v] for v in stored if v > copied}, times_by_uptime(stamps):
        if found in times and (other := last_by(times)):
            skew_s = (times[found] - walls[found]) - (times[other] - walls[other])
            if abs(skew_s) > USUAL_SKEW_S:
                problem = f"by one, that was version {found}, and by another, {other}"
                raise refusal(f"the clocks disagree: {problem}")
    return headers[found]


def time_text(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def describe(header: Header) -> Record:
    record: Record = {"version": header.version, "time": time_text(header.time)}
    if header.dropped:
        record["dropped"] = header.dropped
    if erasure := header.erasure:
        record |= {name: value for name, value in asdict(erasure).items() if value is not None}
        notes = [header.metadata] if isinstance(header, Manifest) else header.metadata
        return record | _notes(notes)
    if isinstance(header, Manifest):
        record |= {"action": header.action, "tables": header.changed}
        if header.action == "alias":
            targets = {name: (header.aliases or {}).get(name) for name in header.changed}
            record |= {"tables": [], "aliases": targets}
        if header.restored is not None:
            record["to"] = header.restored
            if removed := {*header.changed} - {*header.tables, *(header.aliases or ())}:
                record["removed"] = sorted(removed)
        if header.action == "expire":
            record["after_s"] = header.tables[header.changed[0]].expire_after_s
        return record | _notes([header.metadata])
    return record | {
        "action": "expired" if header.expired else "upsert",
        "tables": list(header.sizes),
        "written": sum(size.written for size in header.sizes.values()),
        "deleted": sum(size.deleted for size in header.sizes.values()),
        **_notes(header.metadata),
    }


def _notes(metadata: list[Metadata]) -> Record:
    """Tells the callers, which a server has recorded, from what the writers said themselves."""
    callers = sorted({each[CALLER_KEY] for each in metadata if CALLER_KEY in each})
    own = [{key: value for key, value in each.items() if key != CALLER_KEY} for each in metadata]
    return ({"callers": callers} if callers else {}) | {"metadata": list(filter(None, own))}


def summary(record: Record) -> str:
    """Such as "upsert movies, users (200 written, 0 deleted) by ads step=7"."""
    words = [record["action"], _first_names(record["tables"])]
    for alias, target in record.get("aliases", {}).items():
        words.append(f"{alias} -> {target}" if target else f"{alias} (removed)")
    if "to" in record:
        words.append(f"(to version {record['to']})")
    if "removed" in record:
        words.append(f"(removed {_first_names(record['removed'])})")
    if "after_s" in record:
        words.append(f"({expiry_text(record['after_s'])})")
    if "written" in record:
        words.append(f"({record['written']:,} written, {record['deleted']:,} deleted)")
    if "glob" in record:
        counts = f"{_counted(record['ids'], 'id')} under {record['glob']}"
        rows = f", {_counted(record['rows'], 'row')}" if "rows" in record else ""
        words.append(f"({counts}{rows})")
    if "dropped" in record:
        words.append(f"({record['dropped']:,} dropped as erased)")
    if "callers" in record:
        words.append(f"by {', '.join(record['callers'])}")
    words += [f"{key}={value}" for each in record["metadata"] for key, value in each.items()]
    return " ".join(filter(None, words))


def expiry_text(after_s: float | None) -> str:
    if after_s is None:
        return "never"
    units_s = {"d": DAY_S, "h": 3600, "m": 60}
    unit = next((each for each, size_s in units_s.items() if after_s % size_s == 0), "s")
    return f"after {after_s / units_s.get(unit, 1):.12g}{unit}"


def _first_names(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def text_lines(records: Iterable[Record], everything: bool) -> Iterator[str]:
    yield f"{'version':>9}  {'time':<20}  change"
    for action, run in groupby(records, lambda record: record["action"]):
        lines = [f"{each['version']:>9}  {each['time']:<20}  {summary(each)}" for each in run]
        if action == "upsert" and not everything and (more := len(lines) - 2 * _RUN_END_SHOWN) > 1:
            lines[_RUN_END_SHOWN:-_RUN_END_SHOWN] = [f"{'...':>9}  {more:,} upserts; see --all"]
        yield from lines


def read_values(
    state: State, name: str, ids: NDArray[np.int64]
) -> list[NDArray[np.float32] | None]:
    """The dequantized row of each id, or None where the table has none."""
    entry = state.table(name)
    erased = state.erased_in_bases(name)
    rows: dict[int, NDArray[np.uint8]] = {}
    first: list[Change] = []
    for number, own in split_ids(ids, len(entry.partitions), entry.keyed).items():
        with state.store.needed_by(state.version):
            base = state.store.open_base(entry, number)
        places = zip(own.tolist(), base.find(own), strict=True)
        rows |= {id: base.rows[place] for id, place in places if place != EMPTY}
        first += base.removal(erased[number]), state.patch(name, number)
    for change in chain(first, (upsert.changes[name] for upsert in state.upserts([name]))):
        asked = np.isin(change.ids, ids)
        rows.update(zip(change.ids[asked].tolist(), change.rows[asked], strict=True))
        for id in np.intersect1d(change.deleted, ids).tolist():
            rows.pop(id, None)
    return [
        cpu.dequantize_rows(rows[id][None], entry.format, entry.dim, FP32)[0]
        if id in rows
        else None
        for id in ids.tolist()
    ]
