"""The requests of a run, drawn for a server's own tables or replayed from a file."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from embank.errors import InvalidRequest
from embank.inputs.batches import Buffers, flatten
from embank.inputs.features import Feature, Missing, Output, Schema, schema_of
from embank.methods.table_calls import encode_lookup
from embank.results.replies import TableInfo

# Requests are made beforehand and sent round and round. With this many ids, their rows have left
# the server's CPU caches before they come again.
DRAWN_IDS = 2**23
MAX_DRAWN_REQUESTS = 2**15
MAX_REQUEST_IDS = 2**26
_SCATTERING_PRIME = np.uint64(2**31 - 1)


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """What the requests look like. Each has one feature for each table."""

    batch_size: int = 128
    bag_lengths: tuple[int, int] = (5, 5)  # The shortest and the longest.
    output: Output = "sum"
    max_length: int | None = None
    missing: Missing = "error"
    dtype: str = "fp16"
    zipf_exponent: float | None = None  # Ids are uniform without it.

    def schema(self, tables: Iterable[str]) -> Schema:
        return schema_of(
            [
                Feature(name, output=self.output, missing=self.missing, max_length=self.max_length)
                for name in tables
            ]
        )


def select_tables(tables: Mapping[str, TableInfo], globs: Sequence[str]) -> list[TableInfo]:
    """Those that have rows and match a glob; without globs, all that have rows."""
    filled = {name: table for name, table in tables.items() if table.rows}
    chosen: dict[str, TableInfo] = {}
    for glob in globs or ["*"]:
        named = [filled[glob]] if glob in filled else []  # A name may look like a glob.
        matches = named or [table for name, table in filled.items() if fnmatchcase(name, glob)]
        if not matches:
            raise InvalidRequest(f"the server has no table with rows that matches {glob!r}")
        chosen |= {table.name: table for table in matches}
    return list(chosen.values())


def draw_requests(tables: Sequence[TableInfo], traffic: Traffic, seed: int = 0) -> list[bytes]:
    """Serialized LookupRequests with valid ids. Keyed tables need their `sample_ids`."""
    shortest, longest = traffic.bag_lengths
    most_ids = len(tables) * traffic.batch_size * max(longest, 1)
    if most_ids > MAX_REQUEST_IDS:
        raise InvalidRequest(
            f"a request would have up to {most_ids:,} ids, and the most is {MAX_REQUEST_IDS:,}; "
            "use fewer tables, a smaller batch or shorter bags"
        )
    count = min(max(DRAWN_IDS // most_ids, 1), MAX_DRAWN_REQUESTS)
    rng = np.random.default_rng(seed)
    shape = count, len(tables), traffic.batch_size
    lengths = rng.integers(shortest, longest + 1, shape, np.int32)
    # Ids are drawn table by table, for all requests at once, and then put in the requests' order.
    sizes = lengths.sum(axis=2)
    starts = sizes.cumsum().reshape(sizes.shape) - sizes
    ids = np.empty(sizes.sum(), np.int64)
    for table, own_sizes, own_starts in zip(tables, sizes.T, starts.T, strict=True):
        shifts = np.repeat(own_starts - (own_sizes.cumsum() - own_sizes), own_sizes)
        places = shifts + np.arange(len(shifts))
        ids[places] = _draw_ids(rng, table, len(places), traffic.zipf_exponent)
    schema = traffic.schema(table.name for table in tables)
    return [
        encode_lookup(schema, Buffers(own_ids, own_lengths.reshape(-1), None), traffic.dtype)
        for own_ids, own_lengths in zip(np.split(ids, starts[1:, 0]), lengths, strict=True)
    ]


def _draw_ids(
    rng: np.random.Generator, table: TableInfo, count: int, exponent: float | None
) -> NDArray[np.int64]:
    known = len(table.sample_ids) if table.keyed else table.rows
    if exponent is None:
        picks = rng.integers(0, known, count)
    else:
        # A power law over [1, known + 1), by its inverse. Exponent 1 is a limit of the formula.
        power = 1 - exponent or 1e-9
        ranks = np.exp(np.log1p(rng.random(count) * np.expm1(power * np.log1p(known))) / power)
        # Popular rows are seldom neighbours in a real table.
        picks = (ranks.astype(np.uint64) * _SCATTERING_PRIME % np.uint64(known)).astype(np.int64)
    return table.sample_ids[picks] if table.keyed else picks


def replay_requests(path: Path, traffic: Traffic) -> list[bytes]:
    """From JSON Lines: each line maps the names of tables to their bags of ids."""
    requests = []
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                text = line.decode("utf-8-sig")
                if not text.strip():
                    continue
                inputs = json.loads(text)
                if not isinstance(inputs, dict):
                    raise ValueError('expected an object such as {"movies": [[1, 2], [3]]}')
                inputs = dict(sorted(inputs.items()))  # One order, one plan on the server.
                schema = traffic.schema(inputs)
                requests.append(encode_lookup(schema, flatten(schema, inputs, None), traffic.dtype))
            except (ValueError, RecursionError) as error:
                cause = (
                    f"not JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else error
                )
                raise InvalidRequest(f"{path}, line {number}: {cause}") from None
    if not requests:
        raise InvalidRequest(f"{path} has no requests")
    return requests
