"""Copying a store that is in use, with every version that it keeps, to a folder or a bucket."""

import io
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from embank_server.store.backends.backend import Backend
from embank_server.store.backends.opening import open_backend
from embank_server.store.errors import Damaged, InvalidInput, VersionPruned
from embank_server.store.files import MISMATCH, checksum, naming_full_disk, read_record
from embank_server.store.layout import COMMIT_NAME, FORMAT, Identity, Place, StorePath
from embank_server.store.log.commits import StoredFile
from embank_server.store.log.history import (
    History,
    read_copied,
    read_history,
    read_retention,
    write_copied,
    write_history,
)
from embank_server.store.parallel import in_parallel
from embank_server.store.reader import Store
from embank_server.store.tables.files import copy_table_file
from embank_server.store.tables.mappings import MappedFile
from embank_server.store.upkeep.needs import Needs


class Copied(NamedTuple):
    version: int
    files: int
    size_bytes: int
    left_out: int  # Old versions that need a damaged file.


def copy(source: Store, path: StorePath) -> Copied:
    """Makes a copy, finishes one, or brings one up to date. It only reads `source`.

    A new copy gets its identity last, so nothing opens it before it is whole. An earlier copy keeps
    its versions, and the source's erasures then apply to those too. Nothing is deleted.
    """
    target = open_backend(path)
    if target.layout.root == source.path:
        raise InvalidInput(f"{source.path} cannot be copied onto itself")
    sizes: list[int] = []
    with naming_full_disk(target.layout.root), target.founding(), target.maintenance_lock():
        _check_is_earlier_copy(source, target)
        own = _whole_versions(target)
        damaged: set[Place] = set()
        while True:
            history, head = read_history(source.backend), source.head()
            versions = _sound_versions(source, kept := history.versions(head), damaged)
            try:
                _copy_files(source, target, versions, own, sizes)
                break
            except (Damaged, VersionPruned) as error:
                if read_history(source.backend) != history:  # Pruning got in the way.
                    continue
                if not isinstance(error, Damaged) or error.path in damaged:
                    raise
                damaged.add(error.path)
        source.lineage.witness(head)
        _finish(source, target, _history_of({*versions, *own}), head)
        Store(target).refresh_spares(head)
    return Copied(head, len(sizes), sum(sizes), len(kept) - len(versions))


def _sound_versions(source: Store, versions: list[int], damaged: set[Place]) -> list[int]:
    """The newest, and the others that need none of the `damaged` files."""
    if not damaged:
        return versions
    names = {place.name for place in damaged}
    commits = [int(name[:16]) for name in names if COMMIT_NAME.fullmatch(name)]
    has_sound_files: dict[int, bool] = {}  # By manifest.
    sound = []
    for version in versions[:-1]:
        with suppress(Damaged, VersionPruned):
            manifest = source.state_at(source.header(version)).manifest
            if manifest.version not in has_sound_files:
                has_sound_files[manifest.version] = names.isdisjoint(f.name for f in manifest.files)
            is_hit = any(manifest.covers < each <= version for each in commits)
            if has_sound_files[manifest.version] and not is_hit:
                sound.append(version)
    return [*sound, *versions[-1:]]


def _check_is_earlier_copy(source: Store, target: Backend[Any]) -> None:
    ids, versions = set(), target.listed_versions()
    with suppress(Damaged):  # A copy that was cut short has no identity.
        if target.exists():
            ids.add(target.read_identity().id)
    if versions:
        with target.open(place := target.layout.commit(versions[-1])) as file:
            ids.add(read_record(file, place).get("store", ""))
    if ids - {source.id}:
        raise InvalidInput(
            f"{target.layout.root} is another store; copy to a new place, or take tables across "
            "with `embank-server restore`"
        )
    shared = max({*versions} & {*source.backend.listed_versions()}, default=0)
    differs = shared and source.backend.seal(shared) not in (target.seal(shared), b"")
    if differs or target.newest_version() > source.head():
        raise InvalidInput(
            f"{target.layout.root} has commits that {source.path} has not, which would be lost; "
            "copy to a new place"
        )
    # Once the source has pruned a version, only the mark shows where the target's came from.
    newest = max(versions, default=0)
    if newest > max([0, *read_copied(target)]) and source.backend.seal(newest) != target.seal(
        newest
    ):
        raise InvalidInput(
            f"version {newest} of {target.layout.root} did not come by `copy`, and {source.path} "
            "no longer has one to compare it with, so it might be lost; copy to a new place"
        )


def _whole_versions(target: Backend[Any]) -> list[int]:
    """Those that it keeps, less what a copy that was cut short has added."""
    if target.size(target.layout.identity) is None:
        return []
    copied = read_copied(target)
    head = copied[0] if len(copied) > 1 else target.newest_version()
    return read_history(target).versions(head)


def _history_of(versions: set[int]) -> History:
    oldest = max(versions, default=1)
    while oldest - 1 in versions:
        oldest -= 1
    return History(oldest, tuple(sorted(each for each in versions if each < oldest)))


def _copy_files(
    source: Store, target: Backend[Any], versions: list[int], own: list[int], sizes: list[int]
) -> None:
    """Checks each on the way, and leaves out those that are there already."""
    needs = Needs()
    for version in versions:
        needs.add(source.state_at(source.header(version)))

    def copy_table(file: StoredFile) -> None:
        if target.size(target.layout.tables / file.name) != file.size_bytes:
            drafted = copy_table_file(_map_any_copy(source, file, needs.files), draft)
            target.put_table_file(drafted, file.name)
            sizes.append(file.size_bytes)

    def copy_commit(version: int) -> None:
        content = _checked_bytes(source, version)
        target.replace(target.layout.commit(version), content)
        sizes.append(len(content))

    with target.draft_folder() as draft:
        in_parallel(copy_table, needs.lasting_files, width=2)
    write_copied(target, {max(own, default=0), max(versions, default=0)})
    in_parallel(copy_commit, sorted(needs.commits - {*target.listed_versions()}))


def _map_any_copy(source: Store, file: StoredFile, among: Iterable[StoredFile]) -> MappedFile:
    """A list of erased ids is in two equal files, so that damage to one stops nothing."""
    try:
        return source.backend.map_original(file)
    except Damaged:
        for twin in (each for each in among if each.checksum == file.checksum and each != file):
            with suppress(Damaged):
                return source.backend.map_original(twin)
        raise


def _checked_bytes(source: Store, version: int) -> bytes:
    place = source.layout.commit(version)
    try:
        file = io.BytesIO(source.backend.read(place))
    except FileNotFoundError:
        raise Damaged(place, "is missing") from None
    expected = read_record(file, place).get("payload_checksum")
    if expected not in (None, checksum(file.read())):
        raise Damaged(place, MISMATCH)
    return file.getvalue()


def _finish(source: Store, target: Backend[Any], history: History, head: int) -> None:
    layout = target.layout
    if target.size(layout.retention) is None:  # Or it has settings of its own.
        read_retention(source.backend)
        with suppress(FileNotFoundError):
            target.replace(layout.retention, source.backend.read(source.layout.retention))
    with target.commit_lock():
        target.mark(head)
        write_history(target, history.following(read_history(target)))
        target.replace(layout.identity, Identity(FORMAT, source.id).encode())
        write_copied(target, {head})
        if target.newest_version() > head:
            raise InvalidInput(f"{layout.root} was written to during the copy; copy to a new place")
