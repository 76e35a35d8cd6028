"""Which columns of a Parquet, Arrow or text table are its ids and its values.

A column is taken without being named only where nothing else could be meant.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from embank_server.importers.options import ImportOptions
from embank_server.importers.parts import partition_columns
from embank_server.importers.source import listing
from embank_server.store.errors import InvalidInput

Kind = Literal["vector", "float", "integer", "string", "other"]

ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|key|word|token))|.*[a-z]I[dD]")
_PANDAS_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__|__null_dask_index__")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})", re.ASCII)


@dataclass(frozen=True)
class Column:
    position: int
    name: str  # In a file without a header, the position counted from 1.
    kind: Kind
    is_named_index: bool = False  # Of a pandas frame.

    def __str__(self) -> str:
        return self.name or "unnamed"


@dataclass(frozen=True)
class Choice:
    """The columns to read. `values` is one vector column, or a column for each dimension."""

    id: Column | None
    values: Sequence[Column]


def choose_columns(columns: Sequence[Column], named: bool, options: ImportOptions) -> Choice:
    values = _evident_values(columns, named, options)
    if options.ids == "none":
        options.refuse(["id_column"], "a table with --ids none")
        id = None
    elif options.keys is not None:
        options.refuse(["id_column"], "a table with --keys")
        id = None
        _refuse_ids_among_values(columns, values, options)
    elif options.id_column is not None:
        id = _find(columns, options.id_column, options)
    else:
        id = _evident_id(columns, values, named, options)
        _refuse_ids_in_folder_names(id, options)

    if options.vector_columns is None and not (values and values[0].kind == "vector"):
        values = _dimensions([each for each in columns if each != id], values, options)
    elif id in values:
        raise InvalidInput(f"{options.file}: column {id} cannot hold both the ids and values")
    return Choice(id, values)


def _refuse_ids_among_values(
    columns: Sequence[Column], values: Sequence[Column], options: ImportOptions
) -> None:
    """With --keys, a column of ids must not become a dimension."""
    for column in [] if values else columns:
        if not _is_index(column) and (column.kind == "integer" or ID_NAME.fullmatch(column.name)):
            raise InvalidInput(
                f"{options.file}: column {column} may hold ids; drop --keys, or name the values "
                "with --vector-columns"
            )


def _refuse_ids_in_folder_names(id: Column | None, options: ImportOptions) -> None:
    names = list(filter(ID_NAME.fullmatch, partition_columns(options.file)))
    if names and not (id and ID_NAME.fullmatch(id.name)):
        raise InvalidInput(
            f"{options.file}: its ids may be {names[0]}, which only the names of its subfolders "
            "hold; save it without partitioning by that column, or pass --id-column"
        )


def _is_index(column: Column) -> bool:
    """Whether it is pandas' index. In text that comes first; a later nameless column is not."""
    in_place = not column.position or column.name.startswith("__")
    return in_place and bool(_PANDAS_INDEX.fullmatch(column.name))


def _evident_values(columns: Sequence[Column], named: bool, options: ImportOptions) -> list[Column]:
    if options.vector_columns is not None:
        chosen = _match(columns, options.vector_columns, options)
        if len(chosen) > 1 and any(each.kind == "vector" for each in chosen):
            raise InvalidInput(
                f"{options.file}: --vector-columns takes one column of vectors or several of "
                f"numbers, but it selects {_names(chosen)}"
            )
        return chosen
    vectors = [each for each in columns if each.kind == "vector"]
    if len(vectors) > 1:
        raise InvalidInput(
            f"{options.file}: columns {_names(vectors)} hold vectors; choose with --vector-columns"
        )
    return vectors or (_numbered_family(columns) if named else [])


def _numbered_family(columns: Sequence[Column]) -> list[Column]:
    """The largest set of columns such as emb_0, emb_1, ..., in the order of their numbers."""
    families = defaultdict(list)
    for column in columns:
        if match := _NUMBERED.fullmatch(column.name):
            families[match[1]].append((int(match[2]), column.position, column))
    largest = max(families.values(), key=len, default=[])
    return [column for *_, column in sorted(largest)] if len(largest) > 1 else []


def _evident_id(
    columns: Sequence[Column], values: Sequence[Column], named: bool, options: ImportOptions
) -> Column | None:
    taken = set(values)
    others = [each for each in columns if each not in taken]
    if index := _index_as_id(others, options):
        return index
    if len(called_id := [each for each in others if each.name.lower() == "id"]) == 1:
        return called_id[0]
    first = columns[0]
    possible = [each for each in others if each.kind in ("integer", "string")]
    labelled = [each for each in possible if not _PANDAS_INDEX.fullmatch(each.name)]
    if labelled and [each for each in labelled if ID_NAME.fullmatch(each.name)] == labelled[:1]:
        return labelled[0]
    if not named and not values and first in possible:
        return first
    if len(possible) == 1 and (values or first in possible or possible[0].kind == "string"):
        return possible[0]
    called_so = any(ID_NAME.fullmatch(each.name) or each.name.startswith("__") for each in others)
    only_values = not others or not (values or called_so)
    if (
        not possible
        and only_values
        and (first.kind in ("float", "vector") or options.vector_columns)
    ):
        options.refuse(["ids"], "a table without an id column")
        return None
    unusable = [each for each in others if each.kind == "other" and ID_NAME.fullmatch(each.name)]
    if unusable and not possible:
        raise InvalidInput(
            f"{options.file}: column {unusable[0]} is empty or holds neither integers nor strings; "
            "mend its ids, or pass --ids none to number the rows from 0"
        )
    raise _unclear_ids(possible or others or columns, options)


def _index_as_id(columns: Sequence[Column], options: ImportOptions) -> Column | None:
    """A frame's index, if it was chosen on purpose: it has a name, or holds strings. Nameless
    integers are often what filtering has left. It never loses to a column without a question."""
    indexes = [
        each
        for each in columns
        if each.is_named_index and each.kind != "other" and not _is_index(each)
    ] or [each for each in columns if _is_index(each) and each.kind == "string"]
    if not indexes:
        return None
    called_id = [each for each in indexes if each.name.lower() == "id"]
    rivals = [each for each in columns if each in indexes or ID_NAME.fullmatch(each.name)]
    if len(called_id or rivals) > 1:
        raise _unclear_ids(rivals, options)
    [index] = called_id or indexes
    return None if index.kind == "float" else index


def _unclear_ids(columns: Sequence[Column], options: ImportOptions) -> InvalidInput:
    return InvalidInput(
        f"{options.file}: it is unclear which column holds the ids; pass --id-column with one of "
        f"{_names(columns)}, or --ids none to number the rows from 0"
    )


def _dimensions(
    columns: Sequence[Column], family: Sequence[Column], options: ImportOptions
) -> list[Column]:
    """All of `columns` that could be dimensions, unless some look unlike the rest."""
    columns = [each for each in columns if not _is_index(each)]
    if family:
        present, members = set(columns), set(family)
        chosen = [each for each in family if each in present]
        odd = [c for c in columns if c not in members and c.kind in ("float", "integer")]
    else:
        chosen = list(columns)
        odd = [each for each in columns if each.kind in ("string", "other")]
        if options.ids != "none" and any(each.kind == "float" for each in columns):
            odd += [each for each in (columns[0], columns[-1]) if each.kind == "integer"]
    if not any(each.kind in ("float", "integer") for each in chosen):
        raise InvalidInput(f"{options.file} has no column of numbers or of vectors")
    if odd:
        raise InvalidInput(
            f"{options.file}: it is unclear whether column {odd[0]} is part of the vectors; "
            "pass --vector-columns with a glob or FIRST:LAST"
        )
    return chosen


def _match(columns: Sequence[Column], pattern: str, options: ImportOptions) -> list[Column]:
    if any(each.name == pattern for each in columns):
        return [_find(columns, pattern, options)]
    if ":" in pattern:
        first, last = (_find(columns, name, options) for name in pattern.split(":", 1))
        chosen = [each for each in columns if first.position <= each.position <= last.position]
    else:
        chosen = [each for each in columns if fnmatchcase(each.name, pattern)]
        if len(family := _numbered_family(chosen)) == len(chosen):
            chosen = family
    if not chosen:
        raise InvalidInput(
            f"{options.file}: nothing matches --vector-columns {pattern}; "
            f"the columns are {_names(columns)}"
        )
    return chosen


def _find(columns: Sequence[Column], name: str, options: ImportOptions) -> Column:
    found = [each for each in columns if str(each) == name]
    if len(found) != 1:
        raise InvalidInput(
            f"{options.file} has {len(found) or 'no'} columns called {name}; "
            f"the columns are {_names(columns)}"
        )
    return found[0]


def _names(columns: Sequence[Column]) -> str:
    return listing(map(str, columns))
