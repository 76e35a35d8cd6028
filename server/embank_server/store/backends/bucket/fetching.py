"""Bringing files from a bucket to the local disk, for `import` to read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from embank_server.store.backends.bucket.cache import default_folder, scratch_folder
from embank_server.store.backends.bucket.s3 import S3, Entry
from embank_server.store.errors import InvalidInput
from embank_server.store.layout import Url
from embank_server.store.parallel import in_parallel


@contextmanager
def fetched(url: Url) -> Iterator[Path]:
    """A copy, under the same name, of an object or else of all the objects below a prefix."""
    s3 = S3(url.bucket)
    with scratch_folder(default_folder()) as folder:
        top = folder / url.bucket / url.key
        own = s3.entry(url) if url.key else None
        below = [] if own and own.size_bytes else s3.entries(url)
        folders = {parent for each in below for parent in (top / each.name).parents}
        wanted = {
            top / each.name: url / each.name
            for each in below
            if top / each.name not in folders and not _is_marker(s3, url, each)
        }
        if not wanted and not own:
            raise InvalidInput(f"{url} does not exist, or has no file in it")

        def fetch(path: Path) -> None:
            if ".." in path.relative_to(folder).parts:
                raise InvalidInput(f"{wanted[path]} has a `..` in its name")
            path.parent.mkdir(parents=True, exist_ok=True)
            s3.download(wanted[path], path)

        wanted = wanted or {top: url}
        in_parallel(fetch, wanted, width=2)
        yield top


def _is_marker(s3: S3, prefix: Url, entry: Entry) -> bool:
    """S3's console and Hadoop stand an empty object in for a folder: `NAME/` or `NAME_$folder$`.

    obstore lists the first without its slash, so only a look at `NAME` tells it from a file.
    """
    if entry.size_bytes:
        return False
    return entry.name.endswith("_$folder$") or s3.entry(prefix / entry.name) is None
