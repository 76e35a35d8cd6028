"""The shards' lists of tables, merged into the one that a single server would give."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from embank.names.aliases import named_by
from embank.protobuf.wire import encode_tensor
from embank.v1.table_pb2 import ListTablesResponse, TableInfo
from embank_server.errors import Refusal, quoted
from embank_server.store.tables.partitions import share_of


def place_of(listing: ListTablesResponse) -> tuple[int, int]:
    """The I and the N of the server's --partition."""
    return listing.share.index, listing.share.count or 1


def merged_tables(
    listings: Sequence[ListTablesResponse], is_wanted: Callable[[str], bool], sample_ids: int
) -> list[TableInfo]:
    """Raises a Refusal if a table lacks a share."""
    found: dict[str, list[tuple[tuple[int, int], TableInfo]]] = defaultdict(list)
    for listing in listings:
        for table in listing.tables:
            found[table.name].append((place_of(listing), table))
    return [_whole_table(found[name], sample_ids) for name in sorted(found) if is_wanted(name)]


def merged_aliases(
    listings: Sequence[ListTablesResponse], tables: Sequence[TableInfo]
) -> dict[str, str]:
    """Those that name one of the tables. Where the shards differ, the lowest version counts."""
    names, aliases = {table.name for table in tables}, dict[str, str]()
    for listing in sorted(listings, key=lambda each: -each.version):
        aliases.update(listing.aliases)
    return {alias: target for alias, target in aliases.items() if named_by(target, names)}


def _whole_table(found: Sequence[tuple[tuple[int, int], TableInfo]], sample_ids: int) -> TableInfo:
    """While a cluster is resharded, there are two sets of shares. Either will do."""
    first = found[0][1]
    if not first.partitions:
        return first
    sets: dict[int, dict[int, TableInfo]] = defaultdict(dict)
    for (index, count), table in found:
        sets[count].setdefault(index, table)
    for count, shares in sorted(sets.items()):
        absent = [
            at
            for at in range(count)
            if at not in shares and share_of(first.partitions, (at, count))
        ]
        if not absent:
            return _sum(list(shares.values()), sample_ids)
    lacking = f"no shard serves --partition {absent[0]}/{count}"
    raise Refusal("NOT_SERVING", f"table {quoted(first.name)} lacks a share: {lacking}")


def _sum(shares: Sequence[TableInfo], sample_ids: int) -> TableInfo:
    whole = TableInfo()
    whole.CopyFrom(shares[0])
    whole.rows = sum(each.rows for each in shares)
    whole.size_bytes = sum(each.size_bytes for each in shares)
    if whole.keyed and sample_ids:
        samples = [np.frombuffer(each.sample_ids.data, np.int64) for each in shares]
        turns = np.concatenate([np.arange(len(each)) for each in samples])
        in_turn = np.concatenate(samples)[np.argsort(turns, kind="stable")]
        whole.sample_ids.CopyFrom(encode_tensor(in_turn[:sample_ids]))
    return whole
